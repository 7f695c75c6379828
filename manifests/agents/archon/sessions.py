"""Check that each provider could load the transcripts that an Archon run will resume."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from manifests.agents.archon.detect import DATABASE
from manifests.agents.archon.rows import Rows, WorkflowRun
from manifests.agents.archon.source import Node, still_to_run
from manifests.agents.archon.stores import (
    PROVIDERS,
    Handle,
    handles,
    project_folder,
    rollouts_in,
    transcripts_in,
)
from manifests.agents.claude_code.provider import CLAUDE
from manifests.agents.claude_code.rules import read_subagents
from manifests.agents.codex.rollout import Name, Rollout, read_rollout
from manifests.agents.codex.threads import check_lineage
from manifests.agents.kit.home import cut_short
from manifests.agents.kit.project_folders import LONG_PATH, LONG_PATH_REMEDY
from manifests.agents.kit.transcripts import Transcript
from manifests.agents.pi.provider import PI
from manifests.base.codes import RESTORE, Severity
from manifests.base.findings import Finding

_FORKING = (PI.name, CLAUDE.name)
_START_ANEW = "Restore archon.db from a good copy, or start the workflow anew."


@dataclass
class ProviderSessions:
    rows: Rows
    marks: dict[str, int] = field(default_factory=dict)

    @cached_property
    def handles(self) -> list[Handle]:
        return handles(self.rows)

    @cached_property
    def _paths(self) -> dict[tuple[str, str], str]:
        return transcripts_in(self.rows.view)

    @cached_property
    def _subagents(self) -> list[tuple[str, str, Transcript]]:
        in_use = {
            h.session for h in self.handles if h.kind != "unused" and h.provider == CLAUDE.name
        }
        return list(read_subagents(self.rows.view, in_use))

    @cached_property
    def _rollouts(self) -> dict[str, Rollout]:
        view = self.rows.view
        return {Name.of(path).key: read_rollout(view, path) for path in rollouts_in(view)}

    def path_of(self, handle: Handle) -> str | None:
        return self._paths.get((handle.provider, handle.session))

    def workdirs(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for handle in self.handles:
            if handle.cwd and (folder := project_folder(self.path_of(handle) or "")):
                found.setdefault(folder, workdir(self.rows, handle.cwd))
        return found

    def check_required(self, run: WorkflowRun, nodes: list[Node]) -> Iterator[Finding]:
        progress = self.rows.progress(run)
        own = {h.node: h for h in self.handles if h.kind == "required" and h.run is run}
        resumers = {}
        for node in still_to_run(nodes, progress.completed):
            if node.resumes in progress.completed:
                resumers[node.resumes] = node.id
                started_on = progress.providers.get(node.resumes, "")
                yield from _check_row(run, node, own.get(node.resumes), started_on)
        # To be safe, a session counts as needed unless every node that resumes it has finished.
        not_needed = {node.resumes for node in nodes} - resumers.keys()
        for name, handle in own.items():
            if name in progress.completed and name not in not_needed:
                yield from self._check_file(handle, resumers.get(name))

    def check_optional(self) -> Iterator[Finding]:
        for handle in self.handles:
            if handle.kind == "optional":
                yield from self._check_file(handle, None)

    def compare(self, now: dict[str, int], before: dict[str, int]) -> Iterator[Finding]:
        """Adds a mark of 0 to `now` for each missing sub-agent, so that its loss is remembered."""
        for handle in self.handles:
            mark, path = _mark(handle), self.path_of(handle)
            if path is None or mark not in now:
                continue
            for name in (name for name in before if name == mark or name.startswith(f"{mark}/")):
                if now.setdefault(name, 0) < before[name]:
                    file = path.removesuffix(".jsonl") + (name.removeprefix(mark) or ".jsonl")
                    problem = cut_short(before[name], now[name])
                    yield handle.finding("history-rolled-back", problem, file)

    def _check_file(self, handle: Handle, resumer: str | None) -> Iterator[Finding]:
        provider, path = PROVIDERS.get(handle.provider), self.path_of(handle)
        if provider is None or (path and not path.endswith(".jsonl")):
            problem = "is kept in a form that runsync cannot check"
            severity: Severity = "unchecked" if handle.run else "warns"
            yield handle.finding("session-unchecked", problem, path, severity=severity)
            return
        if path is None:
            remedy = f"If {provider.title} keeps it elsewhere, set {provider.variable}. {RESTORE}"
            problem = f"has no file{_consequence(handle, resumer)}"
            yield handle.finding("transcript-missing", problem, None, remedy=remedy)
            return
        transcript = provider.read(self.rows.view, path)
        if isinstance(transcript, Rollout) and transcript.base:
            yield from self._check_lineage(handle, transcript)
            return
        self.marks[_mark(handle)] = transcript.entries
        for code, problem in transcript.damage():
            consequence = _consequence(handle, resumer) if transcript.id == "" else ""
            yield handle.finding(code, problem + consequence, path)
        if transcript.id and transcript.id != handle.session:
            yield handle.finding("history-damaged", "has the header of another session", path)
        elif transcript.id != "" and transcript.roles != {"user", "assistant"}:
            problem = "has lost its turns, and Archon would go on without them"
            yield handle.finding("history-missing", problem, path)
        if provider.has_uncertain_folder(os.path.basename(project_folder(path) or ""), transcript):
            yield handle.finding("session-unchecked", LONG_PATH, path, remedy=LONG_PATH_REMEDY)
        for session, name, subagent in self._subagents:
            if session == handle.session:
                self.marks[f"{_mark(handle)}/{name}"] = subagent.entries
                for code, problem in subagent.damage():
                    yield handle.finding(code, f"has a sub-agent that {problem}", subagent.path)

    def _check_lineage(self, handle: Handle, head: Rollout) -> Iterator[Finding]:
        """A Codex thread that was reverted or forked has most of its turns in other files."""
        own = [each for each in self._rollouts.values() if each.id == handle.session]
        self.marks[_mark(handle)] = sum(each.entries for each in own)
        for found in check_lineage(handle.session, head, self._rollouts):
            yield handle.finding(found.code, found.message, found.path)


def workdir(rows: Rows, recorded: str) -> str:
    """The path to store in a header. A path inside the home is rebased on the run's directory."""
    return recorded if rows.inside(recorded) is None else rows.here(recorded)


def _mark(handle: Handle) -> str:
    return f"{handle.provider} {handle.session}"


def _consequence(handle: Handle, resumer: str | None) -> str:
    if handle.kind != "required":
        return ", so a fresh session would take its place"
    who = f"node {resumer}" if resumer else "the node that resumes it"
    if handle.provider == PI.name:
        return f', so {who} would run, then fail: "could not resume the exact session"'
    return f", so {who} could not resume the exact session"


def _check_row(
    run: WorkflowRun, node: Node, handle: Handle | None, started_on: str
) -> Iterator[Finding]:
    code = "session-not-resumable"
    if handle is None:
        code, problem = "history-missing", "no session is recorded for it"
    elif (expected := node.provider or started_on) not in ("", handle.provider):
        problem = f"its session is recorded for {handle.provider}, not {expected}"
    elif handle.provider not in _FORKING:
        problem = f"{handle.provider} cannot fork a session"
    else:
        return
    message = f"node {node.id} resumes node {node.resumes}, but {problem}"
    yield run.finding(code, message, DATABASE, remedy=_START_ANEW)
