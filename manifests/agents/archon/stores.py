"""The provider sessions that Archon's rows name, and the files that hold them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from manifests.agents.archon.rows import Rows, WorkflowRun
from manifests.agents.claude_code.provider import CLAUDE
from manifests.agents.codex.provider import CODEX
from manifests.agents.codex.rollout import Name, read_rollout
from manifests.agents.codex.threads import newest_first
from manifests.agents.kit.detection import head_of
from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.provider import Provider
from manifests.agents.pi.provider import PI
from manifests.base.findings import Finding, finding
from manifests.contract.agent import Attachment
from manifests.contract.view import RunView
from manifests.model.manifest import Entry
from manifests.model.paths import is_plain_relative, split_root

PROVIDERS = {provider.name: provider for provider in (PI, CLAUDE, CODEX)}
# Where Archon puts Codex's home for a run with a user's own credentials.
CODEX_HOME = "/codex-home/"


class Handle(NamedTuple):
    """A provider session that a row refers to.

    `required`: another node resumes it. `optional`: Archon would replace it with a fresh one.
    `unused`: nothing will resume it.
    """

    kind: Literal["required", "optional", "unused"]
    provider: str
    session: str
    cwd: str
    owner: str  # for messages
    node: str = ""
    run: WorkflowRun | None = None  # the unfinished run that would use it

    def finding(self, code: str, problem: str, path: str | None, **more: Any) -> Finding:
        """Only a required session can block a run, so a finding about any other is a warning."""
        more.setdefault("severity", None if self.kind == "required" else "warns")
        message = f"{self.provider} session {self.session} of {self.owner} {problem}"
        return (self.run.finding if self.run else finding)(code, message, path, **more)


def handles(rows: Rows) -> list[Handle]:
    """Every session that the rows refer to, starting with those of unfinished runs."""
    found = [*_of_nodes(rows), *_of_paused_loops(rows), *_persisted(rows), *_of_chats(rows)]
    usable = (h for h in found if h.session.strip() and not (h.run and h.run.is_in_container))
    return sorted(usable, key=lambda handle: handle.run is None)


def _of_nodes(rows: Rows) -> Iterator[Handle]:
    columns = "workflow_run_id node_id provider provider_session_id"
    for name, node, provider, session in rows.texts("workflow_run_node_sessions", columns):
        if (run := rows.runs.get(name)) is not None:
            handle = Handle("unused", provider, session, run.working_path, f"node {node}", node)
            yield handle if run.is_finished else handle._replace(kind="required", run=run)


def _of_paused_loops(rows: Rows) -> Iterator[Handle]:
    for run in rows.unfinished:
        approval = as_dict(run.metadata.get("approval"))
        node, session = as_text(approval.get("nodeId")), as_text(approval.get("sessionId"))
        if session and node not in rows.progress(run).completed:
            started_on = rows.progress(run).providers.get(node, "")
            provider = as_text(approval.get("sessionProvider")) or started_on
            handle = Handle(
                "optional", provider, session, run.working_path, f"loop {node}", node, run
            )
            if provider:
                yield handle
            else:  # take the file from whichever provider has it
                yield from (handle._replace(kind="unused", provider=name) for name in PROVIDERS)


def _persisted(rows: Rows) -> Iterator[Handle]:
    columns = "workflow_name node_id scope_key provider provider_session_id last_run_id"
    for row in rows.texts("workflow_node_sessions", columns):
        workflow, node, scope, provider, session, last = row
        users = (
            run
            for run in rows.unfinished
            if run.id == last or (run.workflow, run.conversation) == (workflow, scope)
        )
        cwd = rows.runs[last].working_path if last in rows.runs else rows.conversations.get(scope)
        owner = f"node {node} of {workflow} (persist_session)"
        yield Handle("optional", provider, session, cwd or "", owner, node, next(users, None))


def _of_chats(rows: Rows) -> Iterator[Handle]:
    columns = "conversation_id ai_assistant_type assistant_session_id active"
    for *names, active in rows.select("sessions", columns):
        chat, provider, session = map(as_text, names)
        cwd = rows.conversations.get(chat, "")
        yield Handle("optional" if active else "unused", provider, session, cwd, f"chat {chat[:8]}")


def attachments_of(rows: Rows) -> list[Attachment]:
    wanted, found = handles(rows), []
    for provider in PROVIDERS.values():
        own = [handle for handle in wanted if handle.provider == provider.name]
        for place in _places(provider, rows.view) if own else ():
            store = _Store(provider, place)
            if paths := [path for handle in own for path in store.files_of(handle, rows)]:
                found.append(Attachment(provider.name, place, paths))
                break
    return found


def _places(provider: Provider, view: RunView) -> list[Path]:
    """A home that was moved by hand may have brought its providers' folders along."""
    moved = (
        Path(new, provider.default_home, provider.store_name) for _, new in view.path_map.pairs
    )
    return [*(Path(os.path.realpath(place)) for place in moved), provider.store()]


@dataclass
class _Store:
    provider: Provider
    place: Path

    @cached_property
    def _by_id(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._walk("", self.provider.depth):
            found.setdefault(self.provider.id_in_name(path), []).append(path)
        return found

    def files_of(self, handle: Handle, rows: Rows) -> list[str]:
        """The copy that Archon would use, or else any copy, which is then reported as misplaced."""
        if (provider := self.provider) is CODEX:
            return self._with_bases(self._by_id.get(handle.session, []))
        cwds = [provider.seen_as(cwd) for cwd in (handle.cwd, rows.here(handle.cwd)) if handle.cwd]
        copies = self._by_id.get(handle.session) or self._renamed(handle.session, cwds)
        placed = (p for cwd in cwds for p in copies if provider.is_folder_for(p.split("/")[0], cwd))
        if (path := next(placed, copies[0] if copies else None)) is None:
            return []
        # Claude Code keeps sub-agents and tool output in a folder named like the transcript.
        return [path, *self._walk(path.removesuffix(".jsonl") + "/", 32)]

    def _with_bases(self, segments: list[str]) -> list[str]:
        """A revert adds a segment to a Codex thread, and a fork continues another's rollout."""
        by_key = {Name.of(path).key: path for paths in self._by_id.values() for path in paths}
        found = list(segments)
        for path in found:  # also visits the bases that it appends
            entry = Entry(path, "file", 0, 0, (self.place / path).stat().st_size)
            view = RunView(self.place, {path: entry}, lambda each: self.place / each.path)
            base = read_rollout(view, path).base
            if base and (file := by_key.get(base.key)) and file not in found:
                found.append(file)
        return found

    def _renamed(self, session: str, cwds: list[str]) -> list[str]:
        """Find a transcript that was renamed. Pi would still load it, by the id in its header."""
        folders = [self.provider.folder_for(cwd) for cwd in cwds]
        paths = (path for folder in folders if folder for path in self._walk(f"{folder}/", 0))
        return [path for path in paths if self.provider.id_of(path, self._head) == session]

    def _head(self, path: str, size: int) -> bytes:
        return head_of(self.place / path, size)

    def _walk(self, folder: str, depth: int) -> Iterator[str]:
        """List only the files that a pull would accept, which excludes links."""
        children = []
        if not os.path.islink(self.place / folder):
            with suppress(OSError), os.scandir(self.place / folder) as listing:
                children = sorted(listing, key=lambda child: child.name)
        for child in children:
            path = folder + child.name
            if child.is_dir(follow_symlinks=False) and depth:
                yield from self._walk(f"{path}/", depth - 1)
            elif child.is_file(follow_symlinks=False) and self._is_allowed(path):
                yield path

    def _is_allowed(self, path: str) -> bool:
        return is_plain_relative(path) and self.provider.admits(path, is_folder=False)


def transcripts_in(view: RunView) -> dict[tuple[str, str], str]:
    """The view's transcripts by provider and session id."""
    found = {}
    for path, entry in view.entries.items():
        root, below = split_root(path)
        provider = PROVIDERS.get(root)
        if provider and provider is not CODEX and entry.has_bytes and below.count("/") == 1:
            found[provider.name, provider.id_of(path, view.head)] = path
    for path in newest_first(rollouts_in(view)):
        found.setdefault((CODEX.name, Name.of(path).thread), path)
    return found


def rollouts_in(view: RunView) -> list[str]:
    return [p for p in view.files(f"{CODEX.name}://.*|.*{CODEX_HOME}.*") if CODEX.id_in_name(p)]


def project_folder(path: str) -> str | None:
    """An attached transcript's folder, if its provider names folders after the project."""
    return path.rpartition("/")[0] if split_root(path)[0] in (PI.name, CLAUDE.name) else None
