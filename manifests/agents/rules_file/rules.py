"""An agent that the user described in a rules file."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection

from blake3 import blake3

from manifests.agents.kit.json_values import load_json
from manifests.agents.rules_file.file import PLACEHOLDER, Query, Root, RulesFile, mistake, read_text
from manifests.agents.rules_file.globs import Glob, any_matches
from manifests.agents.rules_file.read_only_sql import NotAQueryError, holds
from manifests.base.errors import UsageError
from manifests.base.findings import Finding, finding
from manifests.base.text import as_fact, command
from manifests.contract.agent import Agent, Attachment, Destination, Inspection
from manifests.contract.view import RunView, parse_json
from manifests.model.manifest import NO_CHECKS, Entry, Header, Manifest
from manifests.model.paths import STATE_FOLDER
from manifests.system.machine import PathMap

_JSON_LINES = (".jsonl", ".ndjson")


class Described(Agent):
    def __init__(self, rules: RulesFile) -> None:
        # The suffix keeps the name distinct from every built-in agent's.
        self.name = f"{rules.file.stem}.toml"
        self.rules = rules
        self._declared = own = rules.declared
        self._databases = [query.database for query in own.sql]
        self._needed = [*own.required, *own.json_files, *own.append_only, *self._databases]

    def is_index(self, path: str) -> bool:
        is_named = path.endswith(".json") and any_matches(self._declared.json_files, path)
        return is_named or super().is_index(path)

    def is_append_only(self, path: str) -> bool:
        return any_matches(self._declared.append_only, path)

    def is_login(self, path: str) -> bool:
        return any_matches(self._declared.logins, path) or super().is_login(path)

    def needs(self, path: str) -> bool:
        if path.endswith("/"):
            return any(g.leads_through(path[:-1], at_any_depth=False) for g in self._needed)
        return any_matches(self._needed, path)

    def is_session_database(self, path: str) -> bool:
        return any_matches(self._databases, path) or super().is_session_database(path)

    def required_databases(self, view: RunView) -> list[str]:
        return [path for glob in self._databases for path in _files(view, [glob]) or [glob.text]]

    def attachments(self, view: RunView) -> list[Attachment]:
        attachments = []
        for name, root in self._declared.roots.items():
            location, run = _location(root, view.path_map), view.directory
            if location.is_relative_to(run) or run.is_relative_to(location):
                raise mistake(self.rules.file, f"roots.{name}.location overlaps the run {run}")
            attachments.append(Attachment(name, location, list(_find(location, "", root.files))))
        return attachments

    def inspect(self, view: RunView) -> Inspection:
        findings = [
            finding("file-missing", f"is missing, and {self.name} requires it", glob.text)
            for glob in self._declared.required
            if not _is_present(view, glob) and not _logins_left_out(view, glob)
        ]
        for path in _files(view, self._declared.json_files):
            if path.endswith(_JSON_LINES):
                findings += _check_lines(view, path)
            else:
                load_json(view, path, object, findings)
        for number, query in enumerate(self._declared.sql, 1):
            for path in _files(view, [query.database]):
                if (database := view.database(path)) is not None:
                    findings += self._check_query(f"sql[{number}]", query, database, path)
        inspection = Inspection(findings)
        if not self._needed:
            inspection.facts[NO_CHECKS] = "none in the rules file"
        return inspection

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        return [
            finding("history-rolled-back", f"may only grow, but {change}", path)
            for path, earlier in before.entries.items()
            if earlier.kind == "file" and any_matches(self._declared.append_only, path)
            if (change := _change_to_prefix(view, earlier))
        ]

    def inspect_machine(self, view: RunView, header: Header) -> list[Finding]:
        message = "is a required login file, and was left out"
        remedy = "Put it there, or push with --include-logins."
        findings = [
            finding("path-missing", message, path, remedy=remedy)
            for glob in self._declared.required
            for path in _logins_left_out(view, glob)
            if not view.location(path).exists()
        ]
        file = self.rules.file
        with suppress(UsageError):
            if file.is_file() and read_text(file) != self.rules.text:
                message = (
                    f"{file} changed where a pull can write, so the remembered rules were used"
                )
                remedy = "Read it, copy it out of the run, and give the copy to --agent."
                findings.append(finding("rules-unavailable", message, remedy=remedy).as_warning())
        return findings

    def resume_command(self, directory: Path, header: Header, session: str | None) -> str | None:
        values = {"directory": str(directory), "name": directory.name}
        words = [PLACEHOLDER.sub(lambda found: values[found[1]], w) for w in self._declared.resume]
        return f"{command('cd', directory)} && {command(*words)}" if words else None

    def root_location(self, root: str, origin: str, to: Destination) -> Path:
        if root not in self._declared.roots:
            raise mistake(self.rules.file, f"roots.{root} is missing, and the snapshot uses it")
        return _location(self._declared.roots[root], to.asked)

    def admits(self, root: str, path: str, *, is_folder: bool, is_link: bool) -> bool:
        files = self._declared.roots[root].files
        if is_folder:
            return any(glob.leads_through(path) for glob in files)
        return not is_link and any_matches(files, path)

    def covers(self, file: Path) -> bool:
        """Whether `file` lies in an attached root."""
        return any(
            file.is_relative_to(_location(r, PathMap())) for r in self._declared.roots.values()
        )

    def _check_query(self, key: str, query: Query, db: Connection, path: str) -> Iterator[Finding]:
        try:
            if not holds(db, query.sql):
                yield finding("rule-broken", f"{query.message} ({key})", path)
        except NotAQueryError as error:
            raise mistake(self.rules.file, f"{key}.query {error}") from None
        except sqlite3.Error as error:
            lacks_something = str(error).startswith(("no such table", "no such column"))
            message = f"{key} cannot be run: {as_fact(str(error), 200)}"
            yield finding("rule-broken" if lacks_something else "rules-failed", message, path)


def _location(root: Root, path_map: PathMap) -> Path:
    return Path(path_map(os.path.normpath(os.path.expanduser(root.location)))).resolve()


def _find(location: Path, prefix: str, globs: list[Glob]) -> Iterator[str]:
    """Find regular files only, because a pull refuses to write a link into an attached root."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(location / prefix) as children:
        for child in children:
            path = prefix + child.name
            is_folder = child.is_dir(follow_symlinks=False) and child.name != STATE_FOLDER
            if child.is_file(follow_symlinks=False) and any_matches(globs, path):
                yield path
            elif is_folder and any(glob.leads_through(path) for glob in globs):
                yield from _find(location, f"{path}/", globs)


def _files(view: RunView, globs: Iterable[Glob]) -> list[str]:
    found = (path for glob in globs for path in _matching(view, glob) if view.has_file(path))
    return list(dict.fromkeys(found))


def _matching(view: RunView, glob: Glob) -> Iterable[str]:
    return [glob.text] if glob.is_literal else filter(glob.matches, view.entries)


def _is_present(view: RunView, glob: Glob) -> bool:
    """A link does not count, because a push would not store the file that it points to."""
    return any(view.has_file(path) or view.has_folder(path) for path in _matching(view, glob))


def _logins_left_out(view: RunView, glob: Glob) -> list[str]:
    # A root that held only logins is not in the snapshot, so a pull has no location for it.
    placed = (left for left in view.left_out if not glob.root or glob.root in view.roots)
    return [left.path for left in placed if left.reason == "login" and glob.matches(left.path)]


def _check_lines(view: RunView, path: str) -> list[Finding]:
    findings: list[Finding] = []
    for number, line in enumerate(view.lines(path), 1):
        try:
            if line.strip() and not findings:
                parse_json(line)
        except ValueError:
            if line.endswith(b"\n"):
                findings.append(finding("json-invalid", f"line {number} is not valid JSON", path))
            else:
                remedy = "Remove that half line if the agent cannot skip it."
                findings.append(
                    finding("transcript-torn", "ends in half a line", path, remedy=remedy)
                )
    return findings


def _change_to_prefix(view: RunView, earlier: Entry) -> str | None:
    if not view.has_file(earlier.path):
        return "is gone"
    entry = view.entries[earlier.path]
    if entry.size < earlier.size:
        return f"shrank from {earlier.size:,} to {entry.size:,} bytes"
    if entry.blake3 == earlier.blake3:
        return None
    hasher, left = blake3(), earlier.size
    for block in view.blocks(earlier.path):
        hasher.update(block[:left])
        left = max(left - len(block), 0)
    if hasher.hexdigest() != earlier.blake3:
        return f"its first {earlier.size:,} bytes were rewritten"
    return None
