"""Pi and Claude Code find a session in a folder that is named after the project's path."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from manifests.agents.base import Destination, Inspection, as_path
from manifests.agents.provider_home import ProviderHome, Rank, check_writable
from manifests.agents.transcripts import Transcript
from manifests.codes import Severity
from manifests.findings import Finding, Session, finding, select_session
from manifests.machine import PathMap
from manifests.model import Header
from manifests.paths import parents_of
from manifests.text import command
from manifests.view import RunView

TOP = "."  # the folder, in `workdirs`, of a run that is one project's folder

NEEDS_PULL = "Push it with the same --map and pull it, which moves what must move."
UNPROVEN = "was moved to a path so long that Claude Code may look for it under another name"
UNPROVEN_REMEDY = "Move the project to a path of at most 200 characters, and pull with --map."


class ProjectFolders(ProviderHome):
    folder_pattern: str  # a project's folder, as a path in the run
    when_misplaced: Severity

    def is_in_project_folder(self, path: str) -> bool:
        folder = folder_of(path)
        return folder == TOP or re.fullmatch(self.folder_pattern, folder, re.DOTALL) is not None

    def holds_sessions(self, directory: Path, paths: Collection[str]) -> bool:
        """A project that merely keeps an exported session at its top is no folder of sessions."""
        logs = [path for path in paths if path.endswith(".jsonl")]
        named = [p for p in logs if self.provider.id_in_name(p) and self.is_in_project_folder(p)]
        places = {directory / folder_of(path) for path in named}
        if any(p.parent.name == self.provider.store_name and p.name[:1] == "-" for p in places):
            return True
        tops = (path for path in paths if "/" not in path and not path.startswith("."))
        if places <= {directory} and not all(map(self.belongs_beside_sessions, tops)):
            return False
        return bool(named) and self.are_own(directory, named)

    def belongs_beside_sessions(self, name: str) -> bool:
        return name.endswith(".jsonl")

    def are_own(self, directory: Path, transcripts: list[str]) -> bool:
        """For file names that other programs use too."""
        return True

    def inspect_rest(
        self,
        view: RunView,
        inspection: Inspection,
        read: dict[str, list[Transcript]],
        ranked: dict[str, tuple[Rank, Session]],
    ) -> None:
        for session in ranked:
            for transcript in read[session]:
                folder = folder_of(transcript.path)
                place = view.directory / folder
                fitting = [c for c in transcript.cwds if self.provider.is_folder_for(place.name, c)]
                # Outside a store, a folder's name says nothing about the project.
                is_loose = folder == TOP and place.parent.name != self.provider.store_name
                if cwds := fitting or (list(transcript.cwds) if is_loose else []):
                    inspection.workdirs.setdefault(folder, cwds[0])
                if self.provider.is_unproven(place.name, transcript):
                    inspection.findings.append(unproven(transcript.path, session))

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        located, findings = self.locate(view), []
        for session in header.sessions:
            copies = [
                list(self.check_copy(view, header, path, session.id))
                for path in located.get(session.id, ())
            ]
            findings += min(copies, key=len, default=[])
        return findings

    def check_copy(
        self, view: RunView, header: Header, path: str, session: str
    ) -> Iterator[Finding]:
        yield from check_writable(view, path, session)
        provider, folder = self.provider, folder_of(path)
        place, recorded = view.directory / folder, as_path(header.workdirs.get(folder))
        cwd = provider.seen_as(view.path_map(recorded)) if recorded else ""
        is_in_store = place.parent.name == provider.store_name
        is_named_right = not cwd or provider.is_folder_for(place.name, cwd)
        if cwd and not os.path.isdir(cwd):
            remedy = f"Put it there, or pull with {command('--map', f'{recorded}=NEW')}."
            message = f"the project {cwd} is not on this machine"
            yield finding("path-missing", message, path, session=session, remedy=remedy)
        elif not is_named_right and folder != TOP and view.path_map.covers(recorded):
            message = f"is still filed under {recorded}, where {provider.title} will not look"
            yield finding(
                "run-moved", message, path, session=session, remedy=NEEDS_PULL, severity="warns"
            )
        elif not (is_in_store and is_named_right):
            store = place.parent if is_in_store else provider.store()
            yield finding(
                "transcript-misplaced",
                f"is not where {provider.title} looks for the sessions of {cwd or 'a project'}",
                path,
                session=session,
                remedy=f"Move or pull its folder to {store / provider.folder_for(cwd)}"
                if cwd
                else f"Move its folder into {store}",
                severity=self.when_misplaced,
            )

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        if (chosen := select_session(header.sessions, session)) is None:
            return None
        for folder, cwd in header.workdirs.items():
            with suppress(OSError, ValueError):
                for file in (directory / folder).iterdir() if os.path.isdir(cwd) else ():
                    if self.provider.id_in_name(file.name) == chosen.id:
                        return f"{command('cd', cwd)} && {self.start_command(file, chosen.id)}"
        return None

    def start_command(self, transcript: Path, session: str) -> str:
        raise NotImplementedError

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        is_told = to.asked.covers(cwd) or PathMap.of(header.moved).covers(cwd)
        # A guess from the new home must not take sessions away from a project that is here.
        is_likely = not os.path.isdir(cwd) and os.path.isdir(to.move(cwd))
        return self.provider.seen_as(to.move(cwd) if is_told or is_likely else cwd)

    def renaming(self, header: Header, to: Destination) -> Callable[[str], str]:
        names = {}
        for folder, cwd in header.workdirs.items():
            if re.fullmatch(self.folder_pattern, folder, re.DOTALL) and as_path(cwd):
                if (new := self.moved_workdir(cwd, header, to)) != cwd:
                    above, _ = os.path.split(folder)
                    names[folder] = os.path.join(above, self.provider.folder_for(new))
        return folder_renamer(names)


def folder_of(path: str) -> str:
    return path.rpartition("/")[0] or TOP


def folder_renamer(names: Mapping[str, str]) -> Callable[[str], str]:
    def rename(path: str) -> str:
        folder = next((each for each in (path, *parents_of(path)) if each in names), None)
        return path if folder is None else names[folder] + path[len(folder) :]

    return rename


def unproven(path: str, session: str) -> Finding:
    return finding("session-unchecked", UNPROVEN, path, session=session, remedy=UNPROVEN_REMEDY)
