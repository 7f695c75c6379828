"""Scans that are kept in a single checkpoint file."""

import json

import pytest

import runsync
from tests.support import cli
from tests.support.runs import blocking, edit_json, warning

pytestmark = pytest.mark.usefixtures("in_process")

FILE = "scan_checkpoint.json"
TARGETS = ["https://app.example.com", "https://пример.example"]
DOCUMENT = {
    "version": 1,
    "created_at": "2026-01-02T03:04:05Z",
    "scan_config": {"targets": [TARGETS[0], {"original": TARGETS[1]}], "run_name": "scan1"},
    "agent_state": {
        "iteration": 33,
        "max_iterations": 300,
        "messages": [{"role": "user", "content": "開始"}],
        "sandbox_id": "box",
        "sandbox_token": "hunter2",
    },
}
TEXT = json.dumps(DOCUMENT, indent=2, ensure_ascii=False)


@pytest.fixture
def scan(tmp_path):
    (run := tmp_path / "scan").mkdir()
    (run / FILE).write_text(TEXT, encoding="utf-8")
    (run / "strix.log").write_text("started\n")
    return run


def set_state(scan, **fields):
    edit_json(scan / FILE, lambda document: document["agent_state"].update(fields))


def test_progress_is_shown_and_the_token_is_not(scan, store):
    shown = cli.runsync("push", scan, store, "-v").output + cli.runsync("log", store).output
    assert "iteration 33 of 300" in shown
    result = runsync.check(scan)
    assert (result.agent, result.findings) == ("checkpoint", [])
    assert result.facts == {"iteration": "33 of 300", "target": TARGETS, "name": "scan1"}
    assert "hunter2" not in shown + (scan / ".runsync/manifest.jsonl").read_text()


def test_a_falling_iteration_blocks(scan):
    runsync.manifest(scan)
    set_state(scan, iteration=34, messages=[{"role": "user", "content": "a summary"}])
    assert runsync.manifest(scan).resumable
    set_state(scan, iteration=33)
    assert blocking(runsync.check(scan)) == {"history-rolled-back"}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode()[:-30],
        TEXT.encode()[:12],
        b"",
        bytes(4096),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace('"version": 1', '"version": 2').encode(),
        TEXT.replace('"version": 1', '"version": "1"').encode(),
        TEXT.replace('"version": 1,', "").encode(),
        TEXT.replace('"iteration": 33', '"iteration": "33"').encode(),
        TEXT.replace('"messages"', '"other"').encode(),
        TEXT.replace('"scan_config"', '"other"').encode(),
        b'{"version": 1, "scan_config": 7, "agent_state": [[]]}',
        b'["agent_state"]',
    ],
    ids=range(14),
)
def test_what_would_start_the_scan_afresh_blocks(scan, data):
    (scan / FILE).write_bytes(data)
    result = runsync.check(scan)
    assert (result.agent, blocking(result)) == ("checkpoint", {"json-invalid"})
    assert "hunter2" not in result.model_dump_json()


def test_lost_messages_block(scan):
    set_state(scan, messages=[])
    assert blocking(runsync.check(scan)) == {"history-missing"}


def test_line_ends_and_optional_keys_do_not_matter(scan):
    text = TEXT.replace('"max_iterations"', '"other"').replace("\n", " \r\n")
    (scan / FILE).write_bytes(text.encode())
    result = runsync.check(scan)
    assert (result.resumable, result.facts["iteration"]) == (True, "33")


def test_targets_are_compared_and_not_only_counted(scan, store, tmp_path):
    runsync.push(scan, store)
    others = {"target": [TARGETS[0], "https://other.example.com"]}
    assert runsync.check(scan, expect={"target": TARGETS[::-1]}).resumable
    for result in (
        runsync.check(scan, expect=others),
        runsync.verify(store, expect=others),
        runsync.pull(store, tmp_path / "there", expect=others),
    ):
        assert blocking(result) == {"expectation-unmet"}


def test_the_manifest_remembers_the_agent_when_the_file_is_gone(scan, store, tmp_path):
    runsync.push(scan, store)
    (scan / FILE).unlink()
    assert runsync.push(scan).resumable
    runsync.pull(store, tmp_path / "there")
    result = runsync.check(tmp_path / "there")
    assert (result.agent, warning(result)) == ("checkpoint", {"checkpoint-gone"})


def test_a_backup_does_not_stand_in_for_an_overwritten_checkpoint(scan):
    (scan / "checkpoint.old.json").write_text(TEXT, encoding="utf-8")
    runsync.manifest(scan)
    (scan / FILE).write_text("{}")
    assert blocking(runsync.check(scan)) == {"json-invalid"}


@pytest.mark.parametrize("text", ['{"epoch": 3}', '{"epoch": 3}\n{"epoch": 4}\n'])
def test_another_programs_checkpoint_is_not_ours(run, text):
    (run / "checkpoint.json").write_text(text)
    result = runsync.check(run)
    assert (result.agent, result.resumable) == ("generic", True)
