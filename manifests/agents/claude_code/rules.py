"""Claude Code: `projects/<project>/<id>.jsonl`, with sub-agents and tool output in `<id>/`."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from manifests.agents.claude_code import expiry as claude_expiry
from manifests.agents.claude_code.detect import FOLDER
from manifests.agents.claude_code.provider import CLAUDE
from manifests.agents.kit.detection import UUID, matches_any
from manifests.agents.kit.home import FoundSessions, cut_short
from manifests.agents.kit.installed import installed_version
from manifests.agents.kit.project_folders import ProjectFolders
from manifests.agents.kit.transcripts import Transcript
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.contract.adaptation import Adaptation
from manifests.contract.agent import Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest

_SESSION_FILE = rf"(?:{FOLDER}/)?{UUID}(?:\.jsonl|/.+)"
_SUBAGENT = re.compile(rf"(?:^|/)({UUID})/(subagents/(?:.+/)?agent-[^/]+\.jsonl)\Z", re.DOTALL)
_is_login = matches_any([r"\.claude\.json[^/]*", r"backups/\.claude\.json[^/]*"])
_is_subagent_folder = matches_any([rf"(?:{FOLDER}/)?{UUID}/(?:subagents/)?"])


class ClaudeCode(ProjectFolders):
    name = "claude-code"
    provider = CLAUDE
    folder_pattern = FOLDER

    def is_transcript(self, path: str) -> bool:
        return super().is_transcript(path) and self.is_in_project_folder(path)

    def is_login(self, path: str) -> bool:
        return _is_login(path) or super().is_login(path)

    def needs(self, path: str) -> bool:
        return super().needs(path) or _is_subagent_folder(path) or bool(_SUBAGENT.search(path))

    def holds_conversation(self, transcript: Transcript) -> bool:
        """Claude Code also writes empty files, and files with only summaries or snapshots."""
        return bool(transcript.roles or transcript.bad_line or transcript.is_torn)

    def inspect_other_files(
        self, view: RunView, inspection: Inspection, found: FoundSessions
    ) -> None:
        super().inspect_other_files(view, inspection, found)
        for session, name, transcript in read_subagents(view, found.ranked):
            mark = f"{session}/{name}"
            inspection.marks[mark] = max(transcript.entries, inspection.marks.get(mark, 0))
            inspection.findings += [
                finding(code, message, transcript.path, session=session)
                for code, message in transcript.damage()
            ]

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        findings = super().compare(view, now, before)
        located, listed = self.locate(view), {session.id for session in now.sessions}
        for mark, reached in before.header.marks.items():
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
        if entry.has_bytes and (found := _SUBAGENT.search(path)) and found[1] in sessions:
            transcript = CLAUDE.read(view, path)
            transcript.is_chain_broken = False  # its first parent may be in the main transcript
            yield found[1], found[2], transcript
