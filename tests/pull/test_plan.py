"""The pull planner, as tables of cases. No file or store is involved."""

from datetime import UTC, datetime

import pytest

from manifests.model.manifest import Entry, Header, LeftOut, Manifest
from syncer.pull.clearance import Clearance
from syncer.pull.plan import journal_states, plan_pull

CHANGED = "was changed here"
NEVER_PUSHED = "is here and was never pushed"
FULL_FOLDER = "is a folder with files that were never pushed"


def entries(tree):
    """A value is "/" for a folder, "->TARGET" for a link, "db:CONTENT", or a file's content."""

    def entry(path, what):
        if what == "/":
            return Entry(path, "directory", 0o755, 0)
        if what.startswith("->"):
            return Entry(path, "link", 0o777, 0, target=what[2:])
        if what.startswith("db:"):
            return Entry(path, "database", 0o644, 0, 1, blake3="bytes", content=what[3:])
        return Entry(path, "file", 0o644, 0, 1, blake3=what)

    return {path: entry(path, what) for path, what in tree.items()}


def manifest(tree, left_out):
    header = Header(
        created=datetime(2025, 1, 1, tzinfo=UTC),
        host="laptop",
        os="linux",
        directory="/run",
        home="/home",
        mode=0o755,
        agent="generic",
        left_out=[LeftOut(path=path, reason=reason) for path, reason in left_out.items()],
    )
    return Manifest(header, entries(tree))


PLANS = {
    "a new file needs no decision": {"wanted": {"a": "1"}},
    "a local change that equals the snapshot is no conflict": {
        "wanted": {"a": "2"},
        "local": {"a": "2"},
        "stored": {"a": "1"},
    },
    "a stored file may be replaced": {
        "wanted": {"a": "2"},
        "local": {"a": "1"},
        "stored": {"a": "1"},
    },
    "a stored file may be removed": {"local": {"a": "1"}, "stored": {"a": "1"}, "remove": ["a"]},
    "a changed file may not be replaced": {
        "wanted": {"a": "2"},
        "local": {"a": "3"},
        "stored": {"a": "1"},
        "conflicts": {"a": CHANGED},
    },
    "a changed file may not be removed": {
        "local": {"a": "3"},
        "stored": {"a": "1"},
        "conflicts": {"a": CHANGED},
    },
    "a changed link is a conflict": {
        "wanted": {"a": "->x"},
        "local": {"a": "->y"},
        "stored": {"a": "->x"},
        "conflicts": {"a": CHANGED},
    },
    "a file that was never pushed is a conflict": {
        "local": {"a": "1"},
        "conflicts": {"a": NEVER_PUSHED},
    },
    "a folder that was never pushed stays": {"local": {"d": "/"}},
    "another program's file stays in a shared directory": {"local": {"a": "1"}, "shared": True},
    "a shared directory does not excuse overwriting": {
        "wanted": {"a": "2"},
        "local": {"a": "1"},
        "shared": True,
        "conflicts": {"a": NEVER_PUSHED},
    },
    "the run's own file is removed from a shared directory": {
        "local": {"a": "1"},
        "stored": {"a": "1"},
        "shared": True,
        "remove": ["a"],
    },
    "a file may not replace a folder whose files stay": {
        "wanted": {"d": "1"},
        "local": {"d": "/", "d/a": "1"},
        "stored": {"d": "/"},
        "shared": True,
        "conflicts": {"d": FULL_FOLDER},
    },
    "what an interrupted pull wrote may be replaced or removed": {
        "wanted": {"a": "3"},
        "local": {"a": "2", "b": "2"},
        "journal": {"a": ["1", "2"], "b": ["2"]},
        "remove": ["b"],
    },
    "an edit after an interrupted pull is a conflict": {
        "wanted": {"a": "2"},
        "local": {"a": "3"},
        "stored": {"a": "1"},
        "journal": {"a": ["1", "2"]},
        "conflicts": {"a": CHANGED},
    },
    "a WAL without its database is set aside": {
        "wanted": {"s.db": "db:1"},
        "local": {"s.db-wal": "1"},
        "strays": ["s.db-wal"],
    },
    "a WAL that an interrupted pull left is removed": {
        "wanted": {"s.db": "db:1"},
        "local": {"s.db-wal": "1"},
        "journal": {"s.db-wal": ["*"]},
        "remove": ["s.db-wal"],
    },
    "a file that is only named like a WAL is a conflict": {
        "wanted": {"s": "1"},
        "local": {"s-wal": "1"},
        "conflicts": {"s-wal": NEVER_PUSHED},
    },
    "an excluded file stays": {"left_out": {"a": "excluded"}},
    "an unreadable file may not be replaced": {
        "wanted": {"a": "1"},
        "left_out": {"a": "unreadable"},
        "conflicts": {"a": "is in the way (unreadable)"},
    },
    "a file that vanished is not in the way": {"wanted": {"a": "1"}, "left_out": {"a": "vanished"}},
    "a file may not replace a folder with an excluded file": {
        "wanted": {"d": "1"},
        "local": {"d": "/"},
        "stored": {"d": "/"},
        "left_out": {"d/a": "excluded"},
        "conflicts": {"d": FULL_FOLDER},
    },
}


@pytest.mark.parametrize("case", PLANS.values(), ids=PLANS)
def test_plan_pull(case):
    plan = plan_pull(
        entries(case.get("wanted", {})),
        manifest(case.get("local", {}), case.get("left_out", {})),
        entries(case.get("stored", {})),
        case.get("journal", {}),
        lambda path: case.get("shared", False),
        case.get("clearance", Clearance()),
    )
    assert plan.conflicts == case.get("conflicts", {})
    assert plan.strays == case.get("strays", [])
    assert plan.remove == case.get("remove", [])


ANY_SIDECARS = {"s.db-wal": ["*"], "s.db-shm": ["*"], "s.db-journal": ["*"]}
JOURNALS = {
    "an untouched file is not listed": {"local": {"a": "1"}, "states": {}},
    "a new file has its new content": {"written": {"a": "2"}, "states": {"a": ["2"]}},
    "a replaced file has either content": {
        "written": {"a": "2"},
        "local": {"a": "1"},
        "states": {"a": ["1", "2"]},
    },
    "a removed file has its old content": {
        "removed": ["a"],
        "local": {"a": "1"},
        "states": {"a": ["1"]},
    },
    "a local change never becomes replaceable": {
        "written": {"a": "2"},
        "local": {"a": "1"},
        "conflicts": ["a"],
        "states": {"a": ["2"]},
    },
    "the states of an interrupted pull are kept": {
        "earlier": {"a": ["0"], "b": ["0"]},
        "written": {"a": "2"},
        "states": {"a": ["0", "2"], "b": ["0"]},
    },
    "the sidecars of a replaced database may hold anything": {
        "written": {"s.db": "db:2"},
        "local": {"s.db": "db:1"},
        "states": {"s.db": ["1", "2"], **ANY_SIDECARS},
    },
    "so may those of a removed database": {
        "removed": ["s.db"],
        "local": {"s.db": "db:1"},
        "states": {"s.db": ["1"], **ANY_SIDECARS},
    },
    "the sidecars of a changed database never become replaceable": {
        "written": {"s.db": "db:2"},
        "local": {"s.db": "db:1"},
        "conflicts": ["s.db"],
        "states": {"s.db": ["2"]},
    },
}


@pytest.mark.parametrize("case", JOURNALS.values(), ids=JOURNALS)
def test_journal_states(case):
    states = journal_states(
        case.get("earlier", {}),
        entries(case.get("written", {})).values(),
        case.get("removed", []),
        entries(case.get("local", {})),
        case.get("conflicts", []),
    )
    assert states == case["states"]
