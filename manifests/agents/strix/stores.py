"""Strix's JSON stores. It takes a missing or older one without a word, but histories know more."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.sdk_history import MESSAGES, History
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView, parse_json

NOTES, TODOS, COVERAGE = ".state/notes.json", ".state/todos.json", ".state/coverage.json"
# Each store, by the tool that adds to it.
FILLED_BY = {
    "create_note": NOTES,
    "create_todo": TODOS,
    "record_coverage": COVERAGE,
    "save_threat_model": ".state/threat_models.json",
    "register_test_object": ".state/test_objects.json",
}
STORES = tuple(FILLED_BY.values())


def sizes(stores: Mapping[str, Any]) -> dict[str, int]:
    """The number of entries in each store that loads. Todos are kept in one list per agent."""
    return {
        path: sum(len(as_dict(own)) for own in store.values()) if path == TODOS else len(store)
        for path, store in stores.items()
        if store is not None
    }


def check_stores(
    view: RunView,
    database: sqlite3.Connection,
    histories: Mapping[str, History],
    stores: Mapping[str, Any],
) -> Iterator[Finding]:
    # A capture reads the stores before the database, so each agent's last step may be newer.
    calls = {
        call: history.tools[call]
        for history in histories.values()
        for call, row in history.output_rows.items()
        if row < history.last_step and _succeeded(database, row)
    }
    added = Counter(FILLED_BY.get(tool) for tool in calls.values())
    for path in stores:
        if added[path] and path not in view.entries:
            yield finding("file-missing", "is missing, although an agent has written to it", path)
    # No tool removes a coverage entry.
    if (held := sizes(stores).get(COVERAGE, added[COVERAGE])) < added[COVERAGE]:
        message = f"has {held} of the {added[COVERAGE]} entries that the agents recorded"
        yield finding("index-stale", message, COVERAGE)


def _succeeded(database: sqlite3.Connection, row: int) -> bool:
    query = f"SELECT message_data FROM {MESSAGES} WHERE rowid = ?"
    with suppress(ValueError):
        output = as_dict(parse_json(database.execute(query, [row]).fetchone()[0])).get("output")
        return as_dict(parse_json(as_text(output))).get("success") is True
    return False
