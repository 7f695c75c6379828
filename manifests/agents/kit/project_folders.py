"""Rules for agents that look for a session in a folder named after the project's path."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from manifests.agents.kit.detection import head_of, matches
from manifests.agents.kit.home import FoundSessions, ProviderHome, check_writable, needs_pull
from manifests.agents.kit.json_values import as_project
from manifests.agents.kit.sessions import conflict_copies
from manifests.agents.kit.transcripts import Transcript
from manifests.base.findings import Finding, Session, finding, select_session
from manifests.base.text import command
from manifests.contract.agent import Destination, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import original_name, parents_of
from manifests.system.machine import PathMap

TOP = "."  # the key in `workdirs` when the run's directory is itself one project's folder

LONG_PATH = "was moved to a path so long that Claude Code may look for it under another name"
LONG_PATH_REMEDY = "Move the project to a path of at most 200 characters, and pull with --map."
_UNKNOWN = "is in a format that runsync does not know"


class ProjectFolders(ProviderHome):
    folder_pattern: str  # a project's folder, as a path in the run
    # If so, a transcript in the wrong folder only warns, and it works in the project that it
    # names itself. Where that is not its folder's project, its own path is a key in `workdirs`.
    opens_any_path = False

    def is_in_project_folder(self, path: str) -> bool:
        folder = folder_of(path)
        return folder == TOP or matches(self.folder_pattern, folder)

    def can_hold_sessions(self, folder: str) -> bool:
        return matches(self.folder_pattern, folder) or super().can_hold_sessions(folder)

    def is_flat(self, place: Path, folder: str) -> bool:
        """Whether the user chose this folder for the sessions of any project."""
        return False

    def is_stray(self, path: str) -> bool:
        """Whether a file that belongs to no session looks like a misnamed transcript."""
        return ".jsonl" in os.path.basename(path) and matches(self.folder_pattern, folder_of(path))

    def inspect_other_files(
        self, view: RunView, inspection: Inspection, found: FoundSessions
    ) -> None:
        read = {t.path: (name, t.entries) for name, copies in found.read.items() for t in copies}
        unknown = dict(self._in_unknown_forms(view, found))
        others = [
            *conflict_copies(view, read, lambda path: self.provider.read(view, path).entries),
            *(finding("session-unchecked", _UNKNOWN, p, session=s) for s, p in unknown.items()),
        ]
        inspection.findings += others
        known = {*read, *(each.path for each in others)}
        message = f"is not a session that {self.provider.title} would find, so it was not checked"
        inspection.findings += [
            finding("transcript-ignored", message, path)
            for path, entry in view.entries.items()
            if entry.size and entry.has_bytes and path not in known and self.is_stray(path)
        ]
        place_of = cache(view.directory.joinpath)
        for session in found.ranked:
            for transcript in found.read[session]:
                place = place_of(folder_of(transcript.path))
                self._note_project(inspection.workdirs, place, transcript)
                if self.provider.has_uncertain_folder(place.name, transcript):
                    path, remedy = transcript.path, LONG_PATH_REMEDY
                    inspection.findings.append(
                        finding(
                            "session-unchecked", LONG_PATH, path, session=session, remedy=remedy
                        )
                    )
        for session, path in unknown.items():
            mtime_ns = view.entries[path].mtime_ns
            found.ranked[session] = (True, mtime_ns / 1e9, mtime_ns), Session(id=session)

    def _in_unknown_forms(self, view: RunView, found: FoundSessions) -> Iterator[tuple[str, str]]:
        """Sessions whose only file has a transcript's name and another extension, such as .zst."""
        for path in view.files(r"(?:[^/]*/)*+[^/.]++\.(?!jsonl$|(?:.*\.)?(?:lock|tmp)$)[^/]+"):
            folder, slash, name = path.rpartition("/")
            usual = f"{folder}{slash}{name.partition('.')[0]}.jsonl"
            session = self.provider.id_in_name(usual)
            if session and session not in found.read and self.is_transcript(usual):
                extension = name[name.index(".") :]
                if view.entries[path].size and original_name(extension) == extension:
                    yield session, path

    def _note_project(self, workdirs: dict[str, str], place: Path, transcript: Transcript) -> None:
        folder, cwds = folder_of(transcript.path), list(transcript.cwds)
        if folder not in workdirs:
            fitting = [cwd for cwd in cwds if self.provider.is_folder_for(place.name, cwd)]
            # A folder outside the agent's store can have any name, so any cwd may be its own.
            is_loose = folder == TOP and place.parent.name != self.provider.store_name
            if fitting or (is_loose and cwds):
                workdirs[folder] = (fitting or cwds)[0]
        if self.opens_any_path and cwds and (folder == TOP or workdirs.get(folder) != cwds[0]):
            workdirs[transcript.path] = cwds[0]

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        located, findings = self.locate(view), list[Finding]()
        for session in header.sessions:
            copies = [
                list(self.check_copy(view, header, path, session.id))
                for path in self._longest(view, located.get(session.id, []))
            ]
            best = min(copies, key=len) if copies else []
            findings += best
        return findings

    def _longest(self, view: RunView, copies: list[str]) -> list[str]:
        """Only the copies with the most entries count: resuming a shorter one would lose turns."""
        if len(copies) < 2:
            return copies
        entries = {path: self.provider.read(view, path).entries for path in copies}
        return [path for path in copies if entries[path] == max(entries.values())]

    def check_copy(
        self, view: RunView, header: Header, path: str, session: str
    ) -> Iterator[Finding]:
        yield from check_writable(view, path, session)
        provider, folder = self.provider, folder_of(path)
        place, recorded = view.directory / folder, _project_of(header, path)
        cwd = provider.seen_as(view.path_map(recorded)) if recorded else ""
        is_in_store = place.parent.name == provider.store_name
        is_named_right = not cwd or provider.is_folder_for(place.name, cwd)
        if cwd and not os.path.isdir(cwd):
            remedy = f"Put it there, or pull with {command('--map', f'{recorded}=NEW')}."
            message = f"the project {cwd} is not on this machine"
            yield finding("path-missing", message, path, session=session, remedy=remedy)
        elif self.is_flat(place, folder):
            if cwd and not os.path.isdir(recorded):
                yield needs_pull(f"still names {recorded} as its project", path, session)
        elif not is_named_right and folder != TOP and view.path_map.covers(recorded):
            message = f"is still filed under {recorded}, where {provider.title} will not look"
            yield needs_pull(message, path, session)
        elif not (is_in_store and is_named_right):
            store = place.parent if is_in_store else provider.store()
            remedy = f"Move its folder into {store}"
            if cwd:
                remedy = f"Move or pull its folder to {store / provider.folder_for(cwd)}"
            message = (
                f"is not where {provider.title} looks for the sessions of {cwd or 'a project'}"
            )
            found = finding("transcript-misplaced", message, path, session=session, remedy=remedy)
            yield found.as_warning() if self.opens_any_path else found

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        if (chosen := select_session(header.sessions, session)) is None:
            return None
        copies = []
        for path in self._transcripts_in(directory, header.workdirs):
            cwd, file = _project_of(header, path), directory / path
            found = self.provider.id_of(path, lambda name, size: head_of(directory / name, size))
            with suppress(OSError):
                if found == chosen.id and os.path.isdir(cwd):
                    copies.append((file.stat().st_size, cwd, file))
        if not copies:
            return None
        _, cwd, file = max(copies)
        return f"{command('cd', cwd)} && {self.start_command(file, chosen.id)}"

    def _transcripts_in(self, directory: Path, keys: Iterable[str]) -> Iterator[str]:
        for key in keys:
            paths = [key]
            with suppress(OSError, ValueError):
                paths = [os.path.normpath(f"{key}/{name}") for name in os.listdir(directory / key)]
            yield from filter(self.is_transcript, paths)

    def start_command(self, transcript: Path, session: str) -> str:
        raise NotImplementedError

    def moved_workdir(self, cwd: str, header: Header, to: Destination) -> str:
        return self.provider.seen_as(moved_project(cwd, header, to))

    def counterparts(self, stored: Manifest, local: Manifest) -> Iterable[tuple[str, str]]:
        """A project's folder has another name on each machine, but the same transcripts."""
        theirs, ours = self._keys_by_file(stored), self._keys_by_file(local)
        return {(theirs[name], ours[name]) for name in theirs.keys() & ours.keys()}

    def _keys_by_file(self, manifest: Manifest) -> dict[str, str]:
        """Map each transcript's name to its key in `workdirs`, omitting names that occur twice."""
        found: dict[str, list[str]] = {}
        for path in filter(self.is_transcript, manifest.entries):
            found.setdefault(os.path.basename(path), []).append(_key_of(manifest.header, path))
        return {name: folders[0] for name, folders in found.items() if len(folders) == 1}

    def renaming(self, header: Header, to: Destination) -> Callable[[str], str]:
        names = {}
        for folder, cwd in header.workdirs.items():
            is_named = matches(self.folder_pattern, folder) and as_project(cwd)
            if is_named and (new := self.moved_workdir(cwd, header, to)) != cwd:
                names[folder] = os.path.join(os.path.dirname(folder), self.provider.folder_for(new))
        return folder_renamer(names)


def moved_project(cwd: str, header: Header, to: Destination) -> str:
    origin, guess = PathMap.of(header.moved)(cwd), to.move(cwd)
    if place := to.as_before(cwd, origin):
        return place
    is_mapped = to.asked.covers(cwd) or to.asked.covers(origin)
    # Guess a path under the new home only if the project is not at its recorded path.
    is_likely = not os.path.isdir(origin) and os.path.isdir(guess)
    return guess if is_mapped or is_likely else origin


def folder_of(path: str) -> str:
    return path.rpartition("/")[0] or TOP


def _key_of(header: Header, path: str) -> str:
    return path if path in header.workdirs else folder_of(path)


def _project_of(header: Header, path: str) -> str:
    return as_project(header.workdirs.get(_key_of(header, path)))


def folder_renamer(names: Mapping[str, str]) -> Callable[[str], str]:
    def rename(path: str) -> str:
        folder = next((each for each in (path, *parents_of(path)) if each in names), None)
        return path if folder is None else names[folder] + path[len(folder) :]

    return rename
