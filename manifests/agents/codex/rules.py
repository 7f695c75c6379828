"""Codex: `sessions/YYYY/MM/DD/rollout-<time>-<id>.jsonl`, and an index of absolute paths."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from manifests.agents.codex import databases, machine
from manifests.agents.codex import index as codex_index
from manifests.agents.codex.detect import INDEX, is_codex_rollout
from manifests.agents.codex.provider import CODEX
from manifests.agents.codex.rollout import ARCHIVE, SHELF, Name, Rollout, read_rollout
from manifests.agents.codex.strays import check_stray, stray_files
from manifests.agents.codex.threads import (
    Thread,
    check_lineage,
    check_position,
    check_row,
    newest_first,
)
from manifests.agents.kit.detection import GIT_FILES, matches, matches_any
from manifests.agents.kit.home import ProviderHome, Rank
from manifests.agents.kit.installed import installed_version
from manifests.agents.kit.json_values import as_path
from manifests.agents.kit.project_folders import moved_project
from manifests.agents.kit.transcripts import as_time, as_title, branch_of
from manifests.base.findings import Finding, Session, finding, select_session
from manifests.base.text import as_fact, command
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Destination, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import MAX_PATH_LENGTH

# Not all of `packages` and `tmp`: a project that is also used as the home may have its own.
_MACHINE_FILES = (
    "packages/(?:app-server-daemon|standalone)",
    "tmp/arg0[^/]*",
    "app-server-(?:daemon|control)",
    machine.INSTALLATION_ID,
)
_OPEN_THREAD = r"(?:archived_)?sessions/.*|thread-writer-locks/[^.].*|(?:\d+/)*rollout-.*"


class Codex(ProviderHome):
    name = "codex"
    settings = (
        GIT_FILES,
        r"[^/]+\.toml|AGENTS[^/]*\.md|hooks\.json|(?:prompts|rules|skills)/[^/]+",
    )
    provider = CODEX
    tested_version = "0.177.3"
    logins = ("auth.json", ".env")
    is_machine_file = staticmethod(matches_any(_MACHINE_FILES))
    follows_databases = staticmethod(matches_any(["(?:archived_)?sessions/.*"]))

    def is_transcript(self, path: str) -> bool:
        return is_codex_rollout(path)

    def needs(self, path: str) -> bool:
        return super().needs(path) or matches(INDEX, path)

    def locate(self, view: RunView) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in filter(view.has_file, filter(is_codex_rollout, view.entries)):
            found.setdefault(Name.of(path).thread, []).append(path)
        return {thread: newest_first(paths) for thread, paths in found.items()}

    def inspect(self, view: RunView) -> Inspection:
        """Unlike other homes, a session here is a chain of files, which it may share with forks."""
        index, located = codex_index.last_used_index(view), self.locate(view)
        rows = codex_index.read_rows(view, index)
        threads = [
            Thread(
                thread,
                {path: read_rollout(view, path) for path in located.get(thread, ())},
                (rows or {}).get(thread),
            )
            for thread in {*located, *(rows or ())}
        ]
        ranks = {thread.id: _rank(view, thread) for thread in threads}
        threads.sort(key=lambda thread: (ranks[thread.id], thread.id), reverse=True)
        by_key: dict[str, Rollout] = {}
        for thread in threads:
            for path, rollout in thread.files.items():
                by_key.setdefault(Name.of(path).key, rollout)
        threads = [thread for thread in threads if not _is_mere_base(thread)]
        findings = _check(view, threads, by_key, index, has_rows=rows is not None)
        inspection = Inspection(list(findings))
        inspection.facts = {"provider": CODEX.name, "sessions": len(threads)}
        has_names, sizes = view.has_file(codex_index.NAMES), _sizes(threads)
        names = codex_index.names_in(view.lines(codex_index.NAMES) if has_names else ())
        for thread in threads:
            name = names.get(thread.id, "")
            _describe(thread, ranks[thread.id], name, sizes[thread.id], inspection)
        if threads and (newest := threads[0].head) and newest.version:
            inspection.facts["version"] = newest.version
        return inspection

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        findings = super().compare(view, now, before)
        lost = next(filter(codex_index.is_index, before.header.databases), None)
        if lost and not codex_index.all_indexes(view):
            message = "is missing; Codex makes a new one, which may lack names and pins"
            findings.append(finding("database-missing", message, lost, severity="warns"))
        return findings

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        return list(machine.check_machine(view, header, self.locate(view)))

    def is_live(self, view: RunView) -> bool:
        """Codex's daemon keeps the databases open after the user quits, but no thread's files."""
        if not view.writers:
            return view.live
        return any(matches(_OPEN_THREAD, writer.path) for writer in view.writers)

    def installed_version(self) -> str | None:
        return installed_version("codex")

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        chosen = select_session(header.sessions, session)
        places = (directory / CODEX.store_name, directory, *directory.parents[:3])
        store = next((p for p in places if p.name == CODEX.store_name and p.is_dir()), None)
        if chosen is None or store is None:
            return None
        verbs = ("unarchive", "resume") if chosen.status == "archived" else ("resume",)
        steps = [CODEX.setting_for(store) + command("codex", verb, chosen.id) for verb in verbs]
        # From any other folder, Codex stops to ask which of the two is meant.
        if os.path.isdir(project := as_path(header.workdirs.get(chosen.id))):
            steps.insert(0, command("cd", project))
        return " && ".join(steps)

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        return moved_project(cwd, header, to)

    def adapt(self, adaptation: Adaptation) -> None:
        located = self.locate(adaptation.view)
        move = cache(lambda cwd: moved_project(cwd, adaptation.header, adaptation.to))
        for index in codex_index.all_indexes(adaptation.view):
            codex_index.repoint(adaptation, index, located, move)


def _rank(view: RunView, thread: Thread) -> Rank:
    if head := thread.head:
        mtime_ns = view.entries[head.path].mtime_ns
        is_set_aside = head.is_set_aside or bool(thread.row and thread.row.is_set_aside)
        # Lost turns must not make the newest thread look older, or their loss would only warn.
        times = [each.time or 0 for each in thread.files.values()]
        latest = max(*times, thread.row.updated if thread.row else 0) or mtime_ns / 1e9
        return not is_set_aside, latest, mtime_ns
    # A thread with no time could be the newest, so it ranks first and its loss blocks.
    updated = thread.row.updated if thread.row else 0
    return not (thread.row and thread.row.is_set_aside), updated or float("inf"), 0


def _is_mere_base(thread: Thread) -> bool:
    return bool(thread.files) and all(path.startswith(f"{SHELF}/") for path in thread.files)


def _sizes(threads: list[Thread]) -> Counter[str]:
    """Each thread's own bytes, and those of its sub-agents at any depth."""
    parents = {thread.id: thread.head.parent for thread in threads if thread.head}
    sizes = Counter[str]()
    for thread in threads:
        size = sum({Name.of(path): each.size for path, each in thread.files.items()}.values())
        for owner in branch_of(parents, thread.id):
            sizes[owner] = sizes.get(owner, 0) + size
    return sizes


def _title(thread: Thread, name: str) -> str:
    row, first_to_last = thread.row, reversed(thread.files.values())
    if given := (row and row.name) or name or (row and row.preview):
        return as_title(given)
    return next((each.title for each in first_to_last if each.title), "").rstrip()


def _describe(thread: Thread, rank: Rank, name: str, size: int, inspection: Inspection) -> None:
    head, row = thread.head, thread.row
    cwd = (row.cwd if row else "") or (head.cwd if head else "")
    entries: dict[Name, int] = {}
    for path, rollout in thread.files.items():
        file = Name.of(path)
        entries[file] = max(entries.get(file, 0), rollout.entries)
    items = sum(entries.values()) if entries else None
    status = "archived" if head and head.path.startswith(ARCHIVE) else ""
    inspection.sessions.append(
        Session(
            id=thread.id,
            title=_title(thread, name),
            status=status or ("sub-agent" if head and head.parent is not None else ""),
            items=items,
            project=as_fact(cwd, MAX_PATH_LENGTH),
            updated=as_time(rank[1]),
            size=size if head else None,
        )
    )
    if items is not None:
        # Over all segments, so that a revert does not lower the mark and a lost segment does.
        inspection.marks[thread.id] = items
    if head and cwd:
        inspection.workdirs[thread.id] = cwd
    provider = head and (head.model_provider or (row and row.model_provider))
    if provider and (mark := machine.provider_mark(thread.id, as_fact(provider))):
        inspection.marks[mark] = 1


def _check(
    view: RunView,
    threads: list[Thread],
    by_key: dict[str, Rollout],
    index: str | None,
    *,
    has_rows: bool,
) -> Iterator[Finding]:
    folder = codex_index.folder_of(index or "")
    yield from databases.check_databases(view, folder)
    state = view.databases.get(index or "")
    if state and state.problem and state.problem.code != "database-corrupt":
        yield state.problem  # it only warns for other databases, but this one chooses the rollout
    if index and not has_rows and view.database(index):
        yield finding("session-unchecked", "has no known threads table", index)
    history, strays = folder + databases.HISTORY, stray_files(view)
    positions = databases.read_positions(view, history)
    for thread in threads:
        if (head := thread.head) is None:
            yield _without_rollout(thread, index, strays)
            continue
        yield from check_lineage(thread.id, head, by_key)
        if index and has_rows:
            yield from check_row(thread, head, index)
        if positions and head.id and (position := positions.get(Name.of(head.path).key)):
            yield from check_position(thread.id, head, position, history)
    for path in strays:
        yield from check_stray(view, path, by_key)
    if newer := next((each for each in by_key.values() if each.unknown), None):
        yield finding("schema-newer", f"has {newer.unknown}", newer.path)
    if not threads:
        yield finding("no-session", "there is no Codex session here")


def _without_rollout(thread: Thread, index: str | None, strays: list[str]) -> Finding:
    recorded = thread.row.rollout_path if thread.row else ""
    if path := next((path for path in strays if recorded.endswith(f"/{path}")), None):
        message = "holds a thread under a kind of name that runsync does not know"
        return finding("session-unchecked", message, path, session=thread.id)
    message = f"lists the thread {thread.id}, whose rollout is not here"
    return finding("transcript-missing", message, index, session=thread.id)
