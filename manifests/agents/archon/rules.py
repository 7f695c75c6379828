"""Archon: one database of workflow runs, their artifacts and worktrees, and provider sessions.

A session is a workflow run. One that is completed or cancelled is listed but not judged.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from manifests.agents.archon.adapt import adapt_home, moved
from manifests.agents.archon.detect import (
    ARTIFACTS,
    CAPTURE,
    DATABASE,
    DATABASE_FILES,
    HOME,
    SOURCE,
    is_archon_source,
)
from manifests.agents.archon.machine import branch_tips, check_machine
from manifests.agents.archon.place import check_place, uses_postgres
from manifests.agents.archon.rows import (
    FINISHED,
    Rows,
    WorkflowRun,
    newer_schema,
    runs_with_text,
    schema_problem,
)
from manifests.agents.archon.sessions import ProviderSessions, workdir
from manifests.agents.archon.source import Sources
from manifests.agents.archon.stores import PROVIDERS, attachments_of
from manifests.agents.kit.detection import GIT_FILES, matches_any, provider_home
from manifests.agents.kit.installed import installed_version
from manifests.agents.kit.json_values import as_path
from manifests.agents.kit.project_folders import folder_renamer
from manifests.agents.kit.sessions import links_to_sessions
from manifests.base.errors import UsageError
from manifests.base.findings import Fact, Finding, Session, finding, select_session
from manifests.base.text import as_fact, command
from manifests.contract.agent import Agent, Attachment, Destination, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import SIDECARS, split_root, under_root
from manifests.sqlite.live import read_consistently

_is_login = matches_any(
    [r"\.env", "credential-key", r".+/\.archon/\.env", r".+/(?:codex|pi)-home/auth\.json"]
)
_can_hold_runs = matches_any(
    [
        r"workspaces(?:/[^/]+){0,2}",
        rf"workspaces/[^/]+/[^/]+/(?:artifacts|{SOURCE})(?:/runs(?:/[^/]+)?)?",
    ]
)
_is_needed = matches_any(
    [
        "workspaces/",
        rf"{CAPTURE}/.*",
        rf"workspaces/[^/]+/[^/]+/{SOURCE}/(?:runs/)?",
        rf"{ARTIFACTS}/(?:\.archon/(?:node-output-spills/.*)?)?",
        r"workspaces/[^/]+/[^/]+/(?:artifacts/(?:runs/)?|worktrees/(?:(?:[^/]+/){1,2}\.git)?)",
    ]
)


class Archon(Agent):
    name = "archon"
    settings = (GIT_FILES, r"config\.ya?ml")
    tested_version = "0.9.0"
    # Otherwise a copy could hold a row that marks a node completed, but not the node's output.
    follows_databases = staticmethod(lambda path: path not in DATABASE_FILES)
    adapt = staticmethod(adapt_home)

    def is_index(self, path: str) -> bool:
        return False

    def is_append_only(self, path: str) -> bool:
        return split_root(path)[0] in PROVIDERS and path.endswith(".jsonl")

    def is_own_login(self, path: str) -> bool:
        return (_is_login(path) or super().is_own_login(path)) and not is_archon_source(path)

    def needs(self, path: str) -> bool:
        return _is_needed(path)

    def is_session_database(self, path: str) -> bool:
        return path == DATABASE

    def required_databases(self, view: RunView) -> list[str]:
        """A home that uses Postgres has no archon.db, so `inspect_origin` reports its absence."""
        return [DATABASE] if DATABASE in view.entries else []

    def attachments(self, view: RunView) -> list[Attachment]:
        return attachments_of(rows) if (rows := Rows.of(view)) else []

    def inspect(self, view: RunView) -> Inspection:
        if DATABASE not in view.entries:
            return Inspection([finding("session-unchecked", f"no run is known without {DATABASE}")])
        if (rows := Rows.of(view)) is None:
            database = view.database(DATABASE)
            problem = schema_problem(database) if database else None
            return Inspection([problem] if problem else [])
        sessions, sources, events = ProviderSessions(rows), Sources(rows), rows.event_counts()
        findings = [*newer_schema(rows.database), *sessions.check_optional()]
        if not (rows.runs or rows.conversations):
            findings.append(finding("no-session", "holds no workflow run or chat", DATABASE))
        for run in rows.unfinished:
            of_source, nodes = sources.inspect(run)
            findings += [*_check_run(rows, run), *of_source]
            if not run.is_in_container:
                findings += sessions.check_required(run, nodes)
        places = {_key(run.id): run.working_path for run in rows.unfinished}
        places |= {f"codebase {name}": cwd for name, cwd in rows.repositories.items()}
        workdirs = {key: workdir(rows, path) for key, path in places.items() if path}
        return Inspection(
            rows.with_parents(findings),
            facts=_facts(rows),
            sessions=[
                Session(
                    id=name,
                    title=r.workflow,
                    status=r.status,
                    items=events.get(name, 0),
                    project=as_fact(rows.repositories.get(r.codebase, "")),
                    updated=r.updated,
                )
                for name, r in rows.runs.items()
            ],
            marks={**sessions.marks, **{_key(name): events.get(name, 0) for name in rows.runs}},
            workdirs={**sessions.workdirs(), **workdirs},
            finished=bool(rows.runs) and not rows.unfinished,
        )

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        if (rows := Rows.of(view)) is None:
            return []
        findings = list(ProviderSessions(rows).compare(now.marks, before.header.marks))
        missing = [p for p, e in before.entries.items() if e.has_bytes and p not in view.entries]
        for run in rows.unfinished:
            reached, events = before.header.marks.get(_key(run.id)), now.marks.get(_key(run.id))
            if reached is None or events is None:
                continue
            if events < reached:
                message = f"its events fell from {reached} to {events}"
                findings.append(run.finding("history-rolled-back", message, DATABASE))
            elif events == reached and run.status != "running":
                findings += _lost_artifacts(view, run, missing)
        findings += [
            finding("session-gone", f"run {s.id} ({s.title}) is no longer in {DATABASE}")
            for s in before.header.sessions
            if s.id not in rows.runs and s.status not in FINISHED
        ]
        return rows.with_parents(findings)

    def inspect_origin(self, view: RunView) -> list[Finding]:
        if uses_postgres(view):
            message = "DATABASE_URL is set, so Archon keeps its runs in Postgres and not here"
            remedy = (
                "Move that database with Postgres's tools; if it is not Archon's, unset the URL."
            )
            return [finding("session-unchecked", message, remedy=remedy)]
        if DATABASE not in view.entries:
            return [finding("database-missing", "the session database is missing", DATABASE)]
        links = links_to_sessions(view, self, _can_hold_runs)
        return links + (check_place(rows) if (rows := Rows.of(view)) else [])

    def commits(self, view: RunView, earlier: Mapping[str, str]) -> dict[str, str]:
        return branch_tips(rows, earlier) if (rows := Rows.of(view)) else {}

    def search(self, directory: Path, text: str) -> set[str]:
        return read_consistently(directory / DATABASE, lambda rows: runs_with_text(rows, text))

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        # A capture has already called `inspect_origin` on this machine, but a pull has not.
        findings = [] if view.on_disk else self.inspect_origin(view)
        rows = None if uses_postgres(view) else Rows.of(view)
        return findings + (check_machine(rows, header.commits) if rows else [])

    def installed_version(self) -> str | None:
        return installed_version("archon")

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        run = select_session(header.sessions, session)
        if run is None or (checkout := header.workdirs.get(_key(run.id))) is None:
            return None
        if header.moved and header.directory == str(directory):
            return None  # the home was moved by hand, and needs a pull to rewrite its paths
        is_default = provider_home(*HOME) == directory
        settings = "" if is_default else f"ARCHON_HOME={command(directory)} "
        for root in sorted(header.roots.keys() & PROVIDERS.keys()):
            settings += PROVIDERS[root].setting_for(Path(header.roots[root]))
        resume = command("archon", "workflow", "resume", run.id)
        return f"{command('cd', checkout)} && {settings}{resume}"

    def root_location(self, root: str, origin: str, to: Destination) -> Path | None:
        if (provider := PROVIDERS.get(root)) is None:
            return None
        origin = os.path.normpath(as_path(origin) or "/")
        asked = Path(to.asked(origin))
        if to.asked.covers(origin) and asked.name == provider.store_name:
            return asked
        if origin in dict(to.asked.pairs):
            raise UsageError(
                f"{provider.title} would not find its sessions in {to.asked(origin)}",
                f"Map them to a folder called {provider.store_name}.",
            )
        return provider.store()

    def admits(self, root: str, path: str, *, is_folder: bool, is_link: bool) -> bool:
        return not is_link and PROVIDERS[root].admits(path, is_folder=is_folder)

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        return moved(cwd, header, to)

    def renaming(self, header: Header, to: Destination) -> Callable[[str], str]:
        names = {}
        for folder, old in header.workdirs.items():
            root, name = split_root(folder)
            if (provider := PROVIDERS.get(root)) and provider.has_project_folders and as_path(old):
                cwd = provider.seen_as(self.moved_workdir(old, header, to))
                if cwd != old or not provider.is_folder_for(name, cwd):
                    names[folder] = under_root(root, provider.folder_for(cwd))
        return folder_renamer(names)


def _key(run: str) -> str:
    """A run's key in a header's `marks` (its event count) and `workdirs` (its checkout)."""
    return f"run {run}"


def _check_run(rows: Rows, run: WorkflowRun) -> Iterator[Finding]:
    view = rows.view
    if run.conversation not in rows.conversations:
        yield run.finding("history-missing", "its conversation is gone", DATABASE)
    if run.codebase and run.codebase not in rows.repositories:
        yield run.finding("history-missing", "its codebase is gone", DATABASE)
    if run.is_in_container:
        yield run.finding("session-unchecked", "its files and sessions are on a Docker volume")
    elif name := rows.lost_checkout(run):
        yield run.finding("file-missing", "its working directory is missing", name)
    for node, data in rows.progress(run).completed.items():
        if spill := as_path(data.get("node_output_spill_path")):
            path, size = rows.inside(spill) or spill, data.get("node_output_original_bytes")
            consequence = "so later nodes would get it clipped"
            if not view.has_file(path):
                yield run.finding(
                    "file-missing", f"node {node}'s output is gone, {consequence}", path
                )
            elif isinstance(size, int) and size != view.entries[path].size:
                message = f"node {node}'s output is no longer {size:,} bytes, {consequence}"
                yield run.finding("history-damaged", message, path)


def _lost_artifacts(view: RunView, run: WorkflowRun, missing: list[str]) -> Iterator[Finding]:
    """Call only for a run with no new events, where no node can have deleted an artifact."""
    left_out = tuple(f"{left.path}/" for left in view.left_out)
    for path in missing:
        is_own = f"/artifacts/runs/{run.id}/" in path and not path.endswith(SIDECARS)
        if is_own and not (f"{path}/".startswith(left_out) or _is_needed(path) or _is_login(path)):
            yield run.finding("file-missing", "an artifact that it had made is gone", path)


def _facts(rows: Rows) -> dict[str, Fact]:
    facts: dict[str, Fact] = {"sessions": len(rows.runs), "version": rows.version}
    if newest := next(iter(rows.runs.values()), None):
        progress = rows.progress(newest)
        facts |= {
            "workflow": newest.workflow,
            "status": newest.status,
            "provider": sorted(set(progress.providers.values()) - {""}),
        }
    return {name: value for name, value in facts.items() if value not in ("", [])}
