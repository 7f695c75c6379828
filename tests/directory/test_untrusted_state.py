"""A `.runsync/` travels with a copied run, so it is as untrusted as a store."""

import json
import os
import sys

import pytest

import runsync
from tests.support.forge import Forge, digest, entry, file_entry, local_manifest
from tests.support.untrusted import Machine, under_memory_cap

DEEP = b"[" * 20_000 + b"]" * 20_000
NOTE = file_entry("note", b"from the store\n")


@pytest.fixture
def machine(tmp_path, scratch_home, capsys, in_process):
    """Its target was pulled from its store."""
    machine = Machine(tmp_path, scratch_home, capsys)
    Forge(machine.store).file("note").commit()
    machine.pull(code=0)
    return machine


@pytest.fixture
def state(machine):
    return machine.target / ".runsync"


def replace_manifests(state, data):
    for file in (state / "manifest.jsonl", *(state / "manifests").iterdir()):
        file.unlink()
        file.write_bytes(data)


def edit_position(state, **changes):
    ledger = json.loads((state / "state.json").read_text())
    for position in ledger["positions"].values():
        position |= changes
    (state / "state.json").write_text(json.dumps(ledger))


def test_a_manifest_written_from_the_specification_verifies(machine, state):
    replace_manifests(state, local_manifest([NOTE]))
    machine.runsync("verify", machine.target, code=0)


BAD_MANIFESTS = {
    "climbs": local_manifest([NOTE, file_entry("../outside/victim", b"mine\n")]),
    ".runsync": local_manifest([NOTE, entry(".runsync", "directory")]),
    "twice": local_manifest([file_entry("note", b"other"), NOTE]),
    "deep header": b'{"a":%s}\n' % DEEP,
    "deep entry": local_manifest([DEEP]),
    "format 0": local_manifest([NOTE], format=0),
    "format in words": local_manifest([NOTE], format="2"),
    "time": local_manifest([NOTE], created="yesterday"),
    "NUL in a folder": local_manifest([NOTE], directory="/a\0"),
    "more after the hash": local_manifest([NOTE]) + b"\n",
    "no hash": local_manifest([NOTE]).rpartition(b'{"blake3"')[0],
    "empty": b"",
}


@pytest.mark.parametrize("data", BAD_MANIFESTS.values(), ids=BAD_MANIFESTS)
def test_a_bad_manifest_vouches_for_nothing(machine, state, data):
    replace_manifests(state, data)
    assert "is damaged" in machine.runsync("verify", machine.target, code=1)
    assert "completeness-unchecked" in machine.runsync("check", machine.target, code=0)
    machine.pull(code=0)
    machine.runsync("verify", machine.target, code=0)


def test_a_copied_position_cannot_have_a_pull_remove_outside_files(machine, state, scratch_home):
    clones = scratch_home / "tmp/strix_repos/target"
    clones.mkdir(parents=True)
    victim = scratch_home / "tmp/strix_repos/victim"
    victim.write_bytes(b"mine\n")
    replace_manifests(state, local_manifest([NOTE, file_entry("clones://../victim", b"mine\n")]))
    second = Forge(machine.store).file("note").folder("clones://repo")
    second.with_header(agent="strix", roots={"clones": "/tmp/strix_repos/run"}).commit(2)
    before = victim.stat()
    assert runsync.pull(machine.store, machine.target, salvage=True).salvaged
    assert victim.stat() == before


@pytest.mark.parametrize("name", ["manifest.jsonl", "state.json", "journal.json"])
def test_newer_state_asks_for_an_upgrade(machine, state, name):
    (state / name).unlink(missing_ok=True)
    (state / name).write_text('{"format":2}\n')
    assert "Upgrade runsync" in machine.runsync("push", machine.target, code=2)


@pytest.mark.parametrize("name", ["state.json", "journal.json"])
@pytest.mark.parametrize(
    "data",
    [b"", b"[]", DEEP, b"\xff\xfe", b'{"baseline":"../../x","states":1}'],
    ids=["empty", "array", "deep", "bytes", "climbs"],
)
def test_bad_state_is_named(machine, state, name, data):
    (state / name).write_bytes(data)
    assert f"{name} is damaged" in machine.pull(code=4)
    assert f"{name} is damaged" in machine.runsync("push", machine.target, code=4)


@pytest.mark.parametrize("record", [0, -1, -(10**400), 10**400], ids=["0", "-1", "low", "high"])
def test_an_absurd_position_is_a_conflict(machine, state, record):
    edit_position(state, record=record, id="\x1b[2J")
    assert "no longer holds" in machine.pull(code=3)
    machine.runsync("status", machine.target, code=0)  # it equals the store, as a push would find
    (machine.target / "new work").touch()
    machine.runsync("status", machine.target, code=3)


def test_a_journal_reaches_nothing_outside(machine, state):
    (machine.target / "link").symlink_to(machine.outside)
    aims = [str(machine.victim), "../outside/victim", "link/victim", "link"]
    journal = {"url": "\x1b[2J", "states": {aim: ["*", digest(b"mine\n")] for aim in aims}}
    (state / "journal.json").write_text(json.dumps({**journal, "replaced": "20260102T030405.0"}))
    assert "unfinished" in machine.runsync("verify", machine.target, code=1)
    machine.pull(code=0)


def test_copied_settings_choose_no_store(machine, state):
    settings = {"host": "there", "directory": "/there/run", "url": str(machine.outside / "store")}
    (state / "local/settings.json").write_text(json.dumps(settings))
    machine.runsync("push", machine.target, code=2)


@pytest.mark.parametrize("name", ["", "manifests", "local", "staging", "lock", "state.json"])
def test_a_link_in_the_state_is_not_written_through(machine, state, tmp_path, name):
    place = state / name
    if place.exists():
        place.rename(tmp_path / "moved")
    place.symlink_to(machine.victim if name in ("lock", "state.json") else machine.outside)
    Forge(machine.store).file("note", b"second").commit(2)
    machine.pull("--force", code={0, 4})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_an_endless_manifest_is_refused_in_little_memory(machine, state):
    (file := state / "manifest.jsonl").unlink()
    with file.open("wb") as opened:
        opened.write(local_manifest([NOTE]).rpartition(b'{"blake3"')[0])
        opened.truncate(2**33)  # a hole
    ((code, output),) = under_memory_cap([["verify", machine.target]])
    assert (code, "is damaged" in output) == (1, True), output


@pytest.mark.parametrize("name", ["replaced", "replaced/20260102T030405.0"])
def test_nothing_is_set_aside_through_a_link(machine, state, name):
    (state / name).parent.mkdir(exist_ok=True)
    (state / name).symlink_to(machine.outside)
    journal = {"url": "", "states": {}, "replaced": "20260102T030405.0"}
    (state / "journal.json").write_text(json.dumps(journal))
    (machine.target / "note").write_text("changed")
    machine.pull("--force", code={0, 4})


@pytest.mark.parametrize("name", ["manifest.jsonl", "state.json", "journal.json", "lock"])
def test_a_fifo_in_the_state_is_not_waited_for(machine, state, name):
    (state / name).unlink(missing_ok=True)
    os.mkfifo(state / name)
    machine.runsync("check", machine.target, code={0, 1, 4})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_an_endless_ledger_is_refused_in_little_memory(machine, state):
    os.truncate(state / "state.json", 2**33)
    ((code, output),) = under_memory_cap([["status", machine.target]])
    assert (code, "is damaged" in output) == (4, True), output


def test_a_copied_position_names_only_session_files(machine, state, scratch_home):
    (memory := scratch_home / ".claude/projects/-p/memory").mkdir(parents=True)
    (memory / "MEMORY.md").write_bytes(b"mine\n")
    aim = file_entry("claude://-p/memory/MEMORY.md", b"mine\n")
    replace_manifests(state, local_manifest([NOTE, aim]))
    second = Forge(machine.store).file("note").folder("claude://-q")
    second.with_header(agent="archon", roots={"claude": "/there/.claude/projects"}).commit(2)
    assert runsync.pull(machine.store, machine.target, salvage=True).salvaged
    assert (memory / "MEMORY.md").exists()
