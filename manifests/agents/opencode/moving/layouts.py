"""Which rows and files of an opencode home belong to one session."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from manifests.agents.kit.json_values import as_count, as_dict, as_text
from manifests.agents.kit.session_rows import Layout, top_row
from manifests.agents.opencode.schema import ONE, TWO, Line
from manifests.sqlite.rows import Database, Row, Table, rows_of

COUNTER = Table("event_sequence", "aggregate_id", ())
INSTRUCTIONS = Table("instruction_state", key=())
BLOB_USES = Table("blob_ref", key=("message_id", "hash"))
# These are shared by all sessions, and found by the hash of their content.
INSTRUCTION_TEXTS, BLOBS = Table("instruction_blob", "hash"), Table("blob", "hash")
# opencode would start this work by itself, so an import leaves it out.
WAITING_WORK = {
    Table("session_inbox"): "queued prompt",
    Table("session_input"): "queued prompt",
    Table("schedule"): "schedule",
    Table("job"): "background job",
}
_EVENTS, _CREATED = Table("event", "aggregate_id"), ("time_created", 1000)
LAYOUTS = {
    ONE: Layout(
        Table(ONE.sessions, "id"),
        "parent_id",
        (Table("message"), Table("part")),
        (Table("todo", key=("position",)), COUNTER, _EVENTS),
        _CREATED,
    ),
    TWO: Layout(
        Table(TWO.sessions, "id"),
        "parent_id",
        (Table("session_message"), Table("session_part", key=("message_id", "ordinal"))),
        (COUNTER, _EVENTS, INSTRUCTIONS, Table("instruction_entry", key=("key",)), BLOB_USES),
        _CREATED,
    ),
}
# How a tool's result names the file with its full output. A mere mention of a file does not count.
OUTPUT_FILE = re.compile(
    r'(?P<label>"outputPath":\s?"|(?:saved|streaming) to:? )/[^"\\\n]{0,1000}?/'
    r"(?P<file>(?:tool-output/tool|shell/\w{1,64}/sh)_\w{1,64}(?:\.\w{1,16})?)",
    re.ASCII,
)


def parsed(stored: object) -> Any:
    """None unless the value is JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(as_text(stored))
    return None


def latest_lines(database: Database, session: str) -> list[Line]:
    """The lines that have the session's latest turns. Both do after a conversion, 2.x first."""
    rows = {line: top_row(database, LAYOUTS[line], session) for line in (TWO, ONE)}
    times = {line: as_count(row.get("time_updated")) for line, row in rows.items() if row}
    return [line for line, time in times.items() if time == max(times.values())]


def output_files(database: Database, layout: Layout, family: list[str]) -> set[str]:
    rows = (row for table in layout.history for row in rows_of(database, table, family))
    return {found["file"] for row in rows for found in OUTPUT_FILE.finditer(as_text(row["data"]))}


def instruction_hashes(state: Row) -> set[str]:
    lists = (as_dict(parsed(state.get(name))) for name in ("initial_values", "current_values"))
    return {each for listed in lists for each in listed.values() if isinstance(each, str)}


def shared_rows(database: Database, family: list[str]) -> Iterator[tuple[Table, set[str]]]:
    """Each shared table, with the hashes that the session uses."""
    states = rows_of(database, INSTRUCTIONS, family)
    yield INSTRUCTION_TEXTS, {each for state in states for each in instruction_hashes(state)}
    yield BLOBS, {as_text(use["hash"]) for use in rows_of(database, BLOB_USES, family)}
