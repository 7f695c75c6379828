"""Codex: `sessions/YYYY/MM/DD/rollout-<time>-<id>.jsonl`, and an index of absolute paths."""

import os
from collections.abc import Iterator
from pathlib import Path

from manifests.agents.codex import index as codex_index
from manifests.agents.codex.detect import INDEX, is_codex_rollout
from manifests.agents.codex.index import Thread
from manifests.agents.codex.provider import CODEX
from manifests.agents.kit.detection import matches, matches_any
from manifests.agents.kit.home import FoundSessions, ProviderHome, check_writable, needs_pull
from manifests.agents.kit.installed import installed_version
from manifests.base.findings import Finding, Session, finding, select_session
from manifests.base.text import as_fact, command
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header


class Codex(ProviderHome):
    name = "codex"
    provider = CODEX
    logins = ("auth.json", ".env")
    follows_databases = staticmethod(matches_any(["(?:archived_)?sessions/.*"]))

    def is_transcript(self, path: str) -> bool:
        return is_codex_rollout(path)

    def is_session_database(self, path: str) -> bool:
        return matches(INDEX, path)

    def required_databases(self, view: RunView) -> list[str]:
        """Codex works without an index, but an index file that exists must be a sound database."""
        return list(filter(None, [codex_index.index_in(view)]))

    def inspect_other_files(
        self, view: RunView, inspection: Inspection, found: FoundSessions
    ) -> None:
        findings, located = inspection.findings, self.locate(view)
        for session in located.keys() - found.ranked.keys():
            path = located[session][0]
            mtime_ns = view.entries[path].mtime_ns
            found.ranked[session] = (True, mtime_ns / 1e9, mtime_ns), Session(id=session)
            findings.append(finding("session-unchecked", "is compressed", path, session=session))
        if (index := codex_index.index_in(view)) is None:
            return
        if (threads := codex_index.read_threads(view, index)) is None:
            if view.database(index):
                findings.append(finding("session-unchecked", "has no known threads table", index))
            return
        for session in sorted(threads.keys() - located.keys()):
            thread = threads[session]
            # A thread with no time could be the newest, so it ranks first and its loss blocks.
            rank = (not thread.is_archived, thread.updated or float("inf"), 0)
            found.ranked[session] = rank, Session(id=session, title=as_fact(thread.cwd))
            message = f"lists the thread {session}, whose rollout is not here"
            findings.append(finding("transcript-missing", message, index, session=session))
        message = f"is not in {index}, so Codex's picker may not offer it"
        for session in sorted(located.keys() - threads.keys()):
            path, remedy = located[session][0], "Resume it by its id."
            findings.append(
                finding("session-inconsistent", message, path, session=session, remedy=remedy)
            )

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        index = codex_index.index_in(view)
        threads = (codex_index.read_threads(view, index) if index else None) or {}
        findings = []
        elsewhere = os.environ.get("CODEX_SQLITE_HOME")
        if elsewhere and os.path.realpath(elsewhere) != str(view.directory):
            message = "CODEX_SQLITE_HOME puts the index that Codex uses outside this run"
            findings.append(finding("session-unchecked", message))
        for session, paths in self.locate(view).items():
            findings += check_writable(view, paths[0], session)
            if session in threads:
                findings += _check_row(view, session, threads[session], paths)
        return findings

    def installed_version(self) -> str | None:
        return installed_version("codex")

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        chosen = select_session(header.sessions, session)
        places = (directory / CODEX.store_name, directory, *directory.parents[:3])
        store = next((p for p in places if p.name == CODEX.store_name and p.is_dir()), None)
        if chosen is None or store is None:
            return None
        return CODEX.setting_for(store) + command("codex", "resume", chosen.id)

    def adapt(self, adaptation: Adaptation) -> None:
        if index := codex_index.index_in(adaptation.view):
            codex_index.repoint(adaptation, index, self.locate(adaptation.view))


def _check_row(view: RunView, session: str, thread: Thread, paths: list[str]) -> Iterator[Finding]:
    path = codex_index.rollout_of(thread, paths)
    file = os.path.realpath(codex_index.uncompressed(str(view.location(path)), thread))
    if os.path.realpath(thread.rollout_path or "/") == file:
        return
    message = f"is not the file that the index sends Codex to, {thread.rollout_path or 'none'}"
    if os.path.realpath(view.path_map(thread.rollout_path) or "/") == file:
        yield needs_pull(message, path, session)
    else:
        remedy = "Push this home and pull it, which rewrites the index."
        yield finding("transcript-misplaced", message, path, session=session, remedy=remedy)
