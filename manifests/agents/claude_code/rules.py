"""Claude Code: `projects/<project>/<id>.jsonl`, with sub-agents and tool output in `<id>/`."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from manifests.agents.claude_code import expiry as claude_expiry
from manifests.agents.claude_code.detect import FOLDER
from manifests.agents.claude_code.provider import CLAUDE, running_session
from manifests.agents.kit.detection import GIT_FILES, UUID, matches_any
from manifests.agents.kit.home import FoundSessions, cut_short
from manifests.agents.kit.installed import installed_version
from manifests.agents.kit.project_folders import ProjectFolders, folder_of
from manifests.agents.kit.transcripts import Transcript
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Inspection
from manifests.contract.view import FileMovedError, RunView
from manifests.model.manifest import Header, Manifest
from manifests.system.processes import Writer, working_directory

_SESSION_FILE = rf"(?:{FOLDER}/)?{UUID}(?:\.jsonl|/.+)|file-history/{UUID}/.+"
_SUBAGENT = re.compile(rf"(?:^|/)({UUID})/(subagents/(?:.+/)?agent-[^/]+\.jsonl)\Z", re.DOTALL)
_NOTE_SIZE = 2**16
_is_login = matches_any([r"(?:backups/)?\.(?:claude|credentials)\.json[^/]*"])
_is_subagent_folder = matches_any([rf"(?:{FOLDER}/)?{UUID}/(?:subagents/)?"])


class ClaudeCode(ProjectFolders):
    name = "claude-code"
    settings = (
        GIT_FILES,
        r"(?:settings|settings\.local|keybindings)\.json|CLAUDE\.md|plugins",
        r"(?:agents|commands|hooks|output-styles|rules|skills)/[^/]+",
    )
    is_machine_file = staticmethod(matches_any(["statsig"]))  # holds this machine's id
    provider = CLAUDE
    folder_pattern = FOLDER
    tested_version = "2.1.240"  # the release whose manual and SDK the rules follow

    def is_transcript(self, path: str) -> bool:
        return super().is_transcript(path) and self.is_in_project_folder(path)

    def is_own_login(self, path: str) -> bool:
        return _is_login(path) or super().is_own_login(path)

    def needs(self, path: str) -> bool:
        return super().needs(path) or _is_subagent_folder(path) or bool(_SUBAGENT.search(path))

    def can_hold_sessions(self, folder: str) -> bool:
        return _is_subagent_folder(f"{folder}/") or super().can_hold_sessions(folder)

    def is_stray(self, path: str) -> bool:
        """Older releases kept their sub-agents' transcripts beside the sessions."""
        return super().is_stray(path) and not os.path.basename(path).startswith("agent-")

    def holds_conversation(self, transcript: Transcript) -> bool:
        """Claude Code also writes empty files, and files with only summaries or snapshots."""
        return bool(transcript.roles) or any(transcript.damage())

    def inspect_other_files(
        self, view: RunView, inspection: Inspection, found: FoundSessions
    ) -> None:
        super().inspect_other_files(view, inspection, found)
        for session, name, transcript in read_subagents(view, found.ranked):
            rank, listed = found.ranked[session]
            size = (listed.size or 0) + view.entries[transcript.path].size
            found.ranked[session] = rank, listed.model_copy(update={"size": size})
            mark = f"{session}/{name}"
            inspection.marks[mark] = max(transcript.entries, inspection.marks.get(mark, 0))
            inspection.findings += [
                finding(code, message, transcript.path, session=session)
                for code, message in transcript.damage()
            ]

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        findings = super().compare(view, now, before)
        subagents = {mark: n for mark, n in before.header.marks.items() if "/" in mark}
        if all(now.marks.get(mark, -1) >= reached for mark, reached in subagents.items()):
            return findings
        located = self.locate(view)
        listed = {session.id for session in now.sessions} & located.keys()
        for mark, reached in subagents.items():
            session, _, name = mark.partition("/")
            # A missing sub-agent keeps a mark of 0, so its loss is reported until it is restored.
            if name and session in listed and now.marks.setdefault(mark, 0) < reached:
                path = f"{located[session][0].removesuffix('.jsonl')}/{name}"
                message = cut_short(reached, now.marks[mark]) if view.has_file(path) else "is gone"
                findings.append(finding("history-rolled-back", message, path, session=session))
        return findings

    def check_copy(
        self, view: RunView, header: Header, path: str, session: str
    ) -> Iterator[Finding]:
        yield from super().check_copy(view, header, path, session)
        home = view.location(path).parent.parent.parent
        yield from claude_expiry.check_age(view, path, session, home)

    def open_sessions(self, view: RunView) -> list[Writer]:
        """A crash leaves its `sessions/<pid>.json`, so the process must still be in the project."""
        found = []
        for note in view.files(r"sessions/\d+\.json"):
            with suppress(FileMovedError):
                pid, noted, cwd = running_session(view.head(note, _NOTE_SIZE))
                is_there = pid and cwd and working_directory(pid) == os.path.realpath(cwd)
                if is_there and CLAUDE.is_home_of(pid, view.directory / CLAUDE.store_name):
                    # After /clear the noted id is stale, so the project's other sessions count too.
                    found += [
                        Writer(pid, path)
                        for session, paths in self.locate(view).items()
                        for path in paths
                        if session == noted
                        or CLAUDE.is_folder_for(os.path.basename(folder_of(path)), cwd)
                    ]
        return found

    def installed_version(self) -> str | None:
        return installed_version("claude")

    def start_command(self, transcript: Path, session: str) -> str:
        setting = CLAUDE.setting_for(transcript.parent.parent)
        return setting + command("claude", f"--resume={session}")

    def adapt(self, adaptation: Adaptation) -> None:
        claude_expiry.renew(adaptation, adaptation.view.files(_SESSION_FILE))


def read_subagents(
    view: RunView, sessions: Collection[str]
) -> Iterator[tuple[str, str, Transcript]]:
    """Each sub-agent's session id, its path in the session's folder, and its transcript."""
    for path, entry in view.entries.items():
        found = _SUBAGENT.search(path) if "/subagents/" in path else None
        if found and entry.has_bytes and found[1] in sessions:
            # Its first parent may be in the main transcript.
            yield found[1], found[2], replace(CLAUDE.read(view, path), is_chain_broken=False)
