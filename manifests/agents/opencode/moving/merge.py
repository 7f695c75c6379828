"""Add a session to opencode's database, without what would act beyond it or by itself."""

import filecmp
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from manifests.agents.kit.json_values import as_count, as_dict, as_path, as_text, dicts_in
from manifests.agents.kit.session_files import blocks_of
from manifests.agents.kit.session_rows import Plan, RowMerge, Step
from manifests.agents.opencode import schema
from manifests.agents.opencode.moving import layouts
from manifests.agents.opencode.moving.layouts import (
    BLOBS,
    COUNTER,
    INSTRUCTIONS,
    LAYOUTS,
    OUTPUT_FILE,
    parsed,
)
from manifests.agents.opencode.moving.projects import Project
from manifests.agents.opencode.schema import Line
from manifests.base.errors import NotResumableError
from manifests.base.text import as_fact, command, count
from manifests.sqlite.health import column_names, table_names
from manifests.sqlite.rows import Database, Row, Table, insert, plain_schema, rows_of
from manifests.system.disk import flush_path, make_folders, write_new
from manifests.system.scratch import Scratch

_IDS = ("id", "session_id", "parent_id", "message_id", "aggregate_id")
_ID_IN_JSON = re.compile(r'(?:(?<=")|(?<=task_id: ))(?:ses|msg|prt)_\w+')
_TIME_ORDERED_ID = re.compile(r"([a-z]{3}_[0-9a-f]{12})[0-9A-Za-z]{14}")
# What the user of this machine decided about the session, and a copy does not bring along.
_LOCAL_COLUMNS = ("share_url", "workspace_id")
# A suspended turn would be continued by opencode's service, with nobody asking for it.
_AT_REST = {"time_suspended": None, "resume_attempts": 0, "time_compacting": None}


class Merge(RowMerge):
    def __init__(
        self, source: Database, line: Line, session: str, files: tuple[Path, Path], to: Project
    ) -> None:
        """`files` are the incoming database and the home's."""
        super().__init__(source, LAYOUTS[line], session)
        self._line, self._project, self._file = line, to, files[1]
        self._incoming_home, self._home = files[0].parent, files[1].parent
        named = layouts.output_files(source, self.layout, self.family)
        self._outputs = {name: self._free_name(name) for name in named}
        self._shared = dict(layouts.shared_rows(source, self.family))
        self._forged = {
            row["hash"]
            for table, hashes in self._shared.items()
            for row in rows_of(source, table, hashes)
            if _is_forged(table, row)
        }

    def permissions(self) -> list[str]:
        rows = rows_of(self.source, self.layout.sessions, self.family)
        rules = (rule for row in rows for rule in _rules(row) if not _denies(rule))
        return list(dict.fromkeys(as_fact(" ".join(map(str, r.values())), 100) for r in rules))

    def left_out(self) -> Iterator[str]:
        for table, noun in layouts.WAITING_WORK.items():
            rows = rows_of(self.source, table, self.family)
            if number := sum(row.get("promoted_seq") is None for row in rows):
                yield f"left out {count(number, noun)}, which opencode would run by itself"

    def is_stranded(self, here: Row) -> bool:
        return not os.path.isdir(as_path(here["directory"]))

    def step(self, table: Table, row: Row) -> Step:
        text = OUTPUT_FILE.sub(r"\g<label>", as_text(row["data"]))
        data = _without_undo(as_dict(parsed(text)))
        if data.get("role") == "user":
            data.pop("summary", None)  # the turn's diffs, which are added later
        times = as_dict(data.get("time"))
        for part in (data, *dicts_in(data.get("content"))):  # pruning marks old tool calls
            as_dict(as_dict(part.get("state")).get("time")).pop("compacted", None)
            as_dict(part.get("time")).pop("pruned", None)
        is_unfinished = (
            (
                data.get("role", row.get("type")) in ("assistant", "shell")
                and "completed" not in times
            )
            or ("start" in times and "end" not in times)
            or as_dict(data.get("state") or data).get("status")
            in ("pending", "running", "streaming")
        )
        progress = as_count(row["time_updated"]) if is_unfinished else None
        return Step.of((row.get("type"), data or text), progress)

    def new_id(self, old: str, fork: int) -> str:
        """opencode sorts by id, so the part that tells the time stays."""
        found = _TIME_ORDERED_ID.fullmatch(old)
        return (found[1] if found else old) + _sha256(f"{old} fork {fork}".encode())[:14]

    def renamed(self, row: Row, names: Mapping[str, str]) -> Row:
        changes = {name: names.get(row[name], row[name]) for name in _IDS if name in row}
        for name in (name for name in ("data", "revert") if isinstance(row.get(name), str)):
            changes[name] = _ID_IN_JSON.sub(lambda found: names.get(found[0], found[0]), row[name])
        return row | changes

    def arriving(self, table: Table, row: Row, here: Row | None, plan: Plan) -> Row | None:
        if table is self.layout.sessions:
            return self._session_row(row, here or {}, plan)
        if table is COUNTER:  # rows that stay here, such as queued prompts, have taken numbers
            seq = max(as_count(row["seq"]), as_count((here or {}).get("seq")))
            return row | {"seq": seq, "owner_id": (here or {}).get("owner_id")}
        if table is INSTRUCTIONS and self._forged & layouts.instruction_hashes(row):
            return None  # opencode builds it again
        if table not in self.layout.history or not isinstance(text := row["data"], str):
            return row
        if isinstance(data := parsed(text), dict) and (safe := _without_undo(data)) != data:
            text = _as_json(safe)
        return row | {"data": OUTPUT_FILE.sub(self._path_here, text)}

    def _session_row(self, row: Row, here: Row, plan: Plan) -> Row:
        row = row | self._project.session_columns() | _AT_REST
        row |= {name: here.get(name) for name in _LOCAL_COLUMNS}
        # No option of opencode overrides a session's own rules, so only its denials are taken.
        denials = list(filter(_denies, _rules(row)))
        row["permission"] = here.get("permission", _as_json(denials) if denials else None)
        revert = as_dict(parsed(row.get("revert")))
        place = {name: revert[name] for name in ("messageID", "partID") if name in revert}
        row["revert"] = _as_json(place) if place else None
        if plan.names and row["id"] == plan.session:
            row["title"] = f"{as_text(row['title'])} (imported)".strip()
        return row

    def _path_here(self, found: re.Match[str]) -> str:
        path = self._home / self._outputs.get(found["file"], found["file"])
        return found["label"] + _as_json(str(path))[1:-1]

    def _free_name(self, name: str) -> str:
        """A file here with other content may be another session's, so it is never replaced."""
        source, target = self._incoming_home / name, self._home / name
        if not (source.is_file() and os.path.lexists(target)):
            return name
        if target.is_file() and filecmp.cmp(source, target, shallow=False):
            return name
        with source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return str(Path(name).with_stem(source.stem[:-14] + digest[:14]))

    def schema(self) -> list[str]:
        """A default would apply to every later session, so only opencode's own schema will do."""
        statements = plain_schema(self.source)
        described = "\0".join([*statements, *schema.applied_migrations(self.source)])
        if _sha256(described.encode()) != self._line.schema_hash:
            message = f"{self._file} does not exist, and only that of {self._line.tested} is known"
            remedy = "Have opencode create it, as `opencode session list` does, and import again."
            raise NotResumableError(message, remedy)
        return statements

    def admit(self, database: Database, plan: Plan) -> None:
        tables = table_names(database)
        findings = schema.check_schema(schema.applied_migrations(database), tables, self._file.name)
        # A database that is about to be created has no migrations yet.
        if self._file.exists() and (bad := [f for f in findings if f.severity == "blocks"]):
            remedy = f"Run `{command('runsync', 'check', self._home)}`."
            raise NotResumableError(f"opencode cannot use {self._file}", remedy, bad)
        for table in (*self.layout.history, layouts.BLOB_USES):
            if table.name not in tables and any(rows_of(self.source, table, self.family)):
                message = f"{self._file} is older than the session, and has no table {table.name}"
                raise NotResumableError(message, "Update opencode here and start it once.")
        # Counters of other things, such as projects, share a table with those of sessions.
        if not all(each.startswith("ses") for each in self.family):
            _refuse("has an id that is not a session's")
        if self._forged & self._shared[BLOBS]:
            _refuse("has an attachment that does not match its hash")
        # opencode finds a part by its message alone, so it could join another session.
        messages, parts = (rows_of(self.source, t, self.family) for t in self.layout.history)
        own = {(row["session_id"], row["id"]) for row in messages}
        if any((part["session_id"], part["message_id"]) not in own for part in parts):
            _refuse("has a part of a message that is not its own")
        for row in rows_of(self.source, self.layout.sessions, self.family):
            if not _is_listable(row):
                _refuse("has a malformed row, which could keep opencode from listing any")

    def prepare(self, database: Database, scratch: Scratch, *, is_new: bool) -> None:
        for name, here in self._outputs.items():
            source, target = self._incoming_home / name, self._home / here
            if source.is_file() and not os.path.lexists(target):
                write_new(draft := scratch.new_file(), blocks_of(source))
                make_folders(target.parent)
                with suppress(FileExistsError):
                    target.hardlink_to(draft)
                flush_path(target.parent)
        for name in schema.applied_migrations(self.source) if is_new else ():
            insert(database, "migration", {"id": name, "time_completed": 0})
        insert(database, "project", self._project.row(), "INSERT OR IGNORE")
        for table, hashes in self._shared.items():
            columns = column_names(database, table.name)
            for row in rows_of(self.source, table, hashes - self._forged) if columns else ():
                known = {name: value for name, value in row.items() if name in columns}
                insert(database, table.name, known, "INSERT OR IGNORE")


def _refuse(problem: str) -> NoReturn:
    raise NotResumableError(f"the session {problem}", "Export it again.")


def _is_listable(row: Row) -> bool:
    documents = (row.get(name) for name in ("summary_diffs", "metadata", "model", "fork_boundary"))
    numbers = (
        value for name, value in row.items() if name.startswith(("time_", "tokens_", "cost"))
    )
    return all(each is None or parsed(each) is not None for each in documents) and all(
        isinstance(each, int | float | None) for each in numbers
    )


def _without_undo(data: dict[str, Any]) -> dict[str, Any]:
    """Snapshots stay behind, and undo deletes every listed file that it finds in no snapshot."""
    if data.get("type") == "patch":
        return data | {"files": []}
    return {k: v for k, v in data.items() if k != "snapshot" or not isinstance(v, dict)}


def _rules(row: Row) -> list[dict[str, Any]]:
    return dicts_in(parsed(row.get("permission")))


def _denies(rule: dict[str, Any]) -> bool:
    """1.x calls a rule's effect its action, and 2.x has both. Even "ask" can lift a denial."""
    effects = [rule[name] for name in ("action", "effect") if name in rule]
    return effects[-1:] == ["deny"] and not any(each in ("allow", "ask") for each in effects)


def _is_forged(table: Table, row: Row) -> bool:
    """Other sessions would later be given this row in place of the content that has its hash."""
    content = row.get("data")
    if table is not BLOBS:
        content = _as_json(parsed(row.get("value")), sort_keys=True).encode()
    is_hash = re.fullmatch("[0-9a-f]{64}", row["hash"])
    return bool(is_hash) and not (isinstance(content, bytes) and _sha256(content) == row["hash"])


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _as_json(value: object, *, sort_keys: bool = False) -> str:
    """As JavaScript writes it: compact, and with escapes for lone surrogates."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    return text.encode(errors="backslashreplace").decode()
