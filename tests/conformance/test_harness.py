"""The harness itself: if it damaged or counted nothing, every agent would seem to conform."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.conformance import damage
from tests.conformance.driver import Traceless
from tests.conformance.harness import score, tree
from tests.conformance.harness.recording import Outcome
from tests.conformance.harness.verdicts import Case, Said
from tests.conformance.model import Model
from tests.conformance.wires import chat

ASK = {"role": "user", "content": "list the files"}
CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "c", "function": {"name": "ls", "arguments": ""}}],
}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "a b"}


def post(model, *messages):
    body = json.dumps({"messages": messages}).encode()
    build_opener(ProxyHandler({})).open(f"{model.url}/chat/completions", body).close()


@pytest.mark.parametrize("half", [CALL, RESULT], ids=["call", "result"])
def test_the_mock_refuses_half_a_tool_call(half):
    with Model([chat]) as model:
        post(model, ASK, CALL, RESULT)
        assert model.history() == ["user: list the files", "call ls: ", "result: a b"]
        assert not model.rejected
        with pytest.raises(HTTPError, match="400"):
            post(model, ASK, half)
        assert model.rejected


def test_each_kind_of_damage_is_made_and_changes_the_run(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (tmp_path / "outside.txt").write_text("not part of the run")
    (run / "log.jsonl").write_text("1\n")
    older = tree.read(tmp_path)
    (run / "log.jsonl").write_text("1\n2\n")
    for number in range(9):
        (run / f"skill{number}").write_text("alike")
    with closing(sqlite3.connect(run / "db")) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE turns(text); INSERT INTO turns VALUES (1), (2)"
        )
        files = tree.read(tmp_path)

    found = damage.generate(
        files, [older], ["run"], alike=["*/skill*"], transcript_tables=["turns"]
    )

    assert {each.kind for each in found[:9]} == {
        *("removed", "emptied", "cut", "garbled", "older"),
        *("line-dropped", "wal-dropped", "table-emptied", "row-dropped"),
    }
    assert len({each.id for each in found}) == len(found)
    assert all(each.path.startswith("run/") and each.applied_to(files) != files for each in found)
    skills = {each.path for each in found if "skill" in each.path}
    assert len(skills) == damage.SAMPLE_OF_ALIKE_FILES


@pytest.mark.parametrize(
    ("state", "path", "resumable", "headings"),
    [
        ("forgets", "other", "", []),
        ("forgets", "other", "bare", [score.BARE]),
        ("forgets", "other", "checked", [score.WITH_MANIFEST]),
        ("forgets", "listed", "bare", [score.TRACELESS]),
        ("fails", "listed", "bare", [score.BARE]),
        ("forgets", "listed", "checked", [score.WITH_MANIFEST]),
        ("forgets", "bytes-only", "checked", []),
        ("forgets", "bytes-only", "verified", [score.WITH_MANIFEST]),
        ("whole", "other", "bare", [score.FALSE_ALARM]),
    ],
)
def test_only_a_listed_loss_is_excused(state, path, resumable, headings):
    traceless = [
        Traceless("", "", ("removed",), "listed"),
        Traceless("", "", ("removed",), "bytes-only", needs_verify=True),
    ]
    answers = {
        name: Said("resumable" if name == resumable else "not-resumable", "agent", ())
        for name in ("bare", "checked", "verified")
    }
    case = Case(damage.Damage("removed", path, dict), "session", Outcome(state), **answers)
    scored = score.Score()
    scored.add_case(SimpleNamespace(run="run", driver=SimpleNamespace(traceless=traceless)), case)
    assert [remark.heading for remark in scored.remarks] == headings
