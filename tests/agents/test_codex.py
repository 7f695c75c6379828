"""Codex's threads: segments, forks, sub-agents, and the files and databases around them."""

import shutil

import pytest
import zstandard

import runsync
from tests.support.codex import CodexHome, id_of, lines, row_of
from tests.support.runs import blocking, execute, warning
from tests.support.transcripts import edit_lines

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def home(scratch_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # hide any Codex that is installed here
    return CodexHome(scratch_home)


def found(home, rollout=None):
    """The codes that block, and those that warn."""
    result = runsync.check(home.path, session=rollout and id_of(rollout))
    assert result.verdict != "unchecked"
    return blocking(result), warning(result) - {"completeness-unchecked"}


SOUND = (set(), set())


def test_a_reverted_thread_is_one_session_that_lost_nothing(home):
    first = home.thread("one", "two")
    runsync.manifest(home.path)
    home.revert(home.revert(first, "three"))
    assert found(home) == SOUND
    assert len(runsync.check(home.path).sessions) == 1


def test_a_pull_keeps_each_thread_on_its_segment_and_changes_no_rollout(home, store, tmp_path):
    segment = home.revert(home.revert(home.thread("one"), "two"), "three")
    runsync.push(home.path, store)
    there = tmp_path / "there"
    assert runsync.pull(store, there).resumable
    pulled = there / segment.relative_to(home.path)
    assert row_of(there / home.index.name, segment)[0] == str(pulled)
    assert pulled.read_bytes() == segment.read_bytes()


def test_a_lost_segment_is_not_replaced_by_an_older_one(home, store, tmp_path):
    segment = home.revert(home.thread("one"), "two")
    runsync.manifest(home.path)
    segment.unlink()
    assert "transcript-missing" in found(home)[0]
    other = home.thread("other")
    runsync.push(home.path, store)
    runsync.pull(store, there := tmp_path / "there", session=id_of(other))
    assert row_of(there / home.index.name, segment)[0].endswith(segment.name)


def test_without_an_index_only_a_manifest_shows_a_lost_segment(home):
    segment = home.revert(home.thread("one"), "two")
    home.index.unlink()
    assert runsync.manifest(home.path).resumable
    segment.unlink()
    assert found(home)[0] == {"history-rolled-back"}


def test_an_index_from_before_a_revert_blocks_until_the_user_goes_on_without_it(home):
    first = home.thread("one")
    home.revert(first, "two")
    home.point(first)
    assert found(home)[0] == {"index-stale"}
    home.say(first, "three")
    assert found(home) == (set(), {"index-stale"})


def test_a_fork_needs_no_turn_of_its_own_and_its_base_may_be_archived(home):
    base = home.thread("one")
    fork = home.fork(home.fork(base))
    home.archive(base)
    assert found(home, fork) == SOUND


BROKEN_BASES = {
    "cut": lambda lines: lines[:3],
    "emptied": lambda lines: [],
    "a line lost": lambda lines: [*lines[:2], *lines[3:]],
    "longer": lambda lines: [lines[0].replace(b"/app", b"/application"), *lines[1:]],
    "shorter": lambda lines: [lines[0].replace(b"/app", b""), *lines[1:]],
    "CRLF": lambda lines: [line.replace(b"\n", b"\r\n") for line in lines],
}


@pytest.mark.parametrize("damage", BROKEN_BASES)
def test_a_fork_is_as_broken_as_any_of_its_bases(home, damage):
    base = home.thread("one")
    fork = home.fork(home.revert(base, "two"), "three")
    edit_lines(base, BROKEN_BASES[damage])
    assert found(home, fork)[0] == {"history-damaged"}


def test_a_fork_needs_its_base_only_up_to_where_it_branched(home):
    base = home.thread("one")
    fork = home.fork(base, "two")
    home.say(base, "later")
    edit_lines(base, lambda lines: [*lines[:6], b"garbled\n", *lines[7:]])
    assert (found(home, base)[0], found(home, fork)[0]) == ({"history-damaged"}, set())
    base.unlink()
    assert found(home, fork)[0] == {"transcript-missing"}


def test_a_lost_subagent_does_not_block_its_parent(home):
    parent = home.thread("one")
    home.subagent(parent, "look").unlink()
    assert found(home) == (set(), {"transcript-missing"})


def test_ordinals_tell_an_old_torn_line_from_a_lost_one(home):
    rollout = home.thread("one", "two")
    whole = lines(rollout)
    torn = whole[5][:60] + b"\n"
    rollout.write_bytes(b"".join([*whole[:5], torn, *whole[5:]]))
    home.fork(rollout)
    assert found(home) == (set(), {"transcript-torn"})
    for middle in ([torn], []):
        rollout.write_bytes(b"".join([*whole[:5], *middle, *whole[6:]]))
        assert found(home, rollout)[0] == {"history-damaged"}


def test_a_loss_before_a_compaction_only_warns(home):
    rollout = home.thread("one")
    home.add(rollout, "compacted", replacement_history=[{"type": "message", "role": "user"}])
    edit_lines(rollout, lambda lines: [*lines[:2], *lines[3:]])
    assert found(home) == (set(), {"session-inconsistent"})


def test_reasoning_with_no_reply_warns_unless_it_was_undone(home):
    rollout = home.thread("one")
    home.add(rollout, type="reasoning")
    home.add(rollout, type="function_call")
    segment = home.revert(rollout, "two")
    home.add(rollout, type="reasoning")
    assert found(home) == SOUND
    home.add(segment, type="reasoning")
    home.say(segment, "three")
    assert found(home) == (set(), {"history-rejected"})


def test_the_history_database_shows_an_older_rollout(home):
    rollout = home.revert(home.thread("one"), "two")
    home.project_history(rollout)
    older = rollout.read_bytes()
    home.say(rollout, "three")
    assert found(home) == SOUND
    home.project_history(rollout)
    home.thread("other")
    rollout.write_bytes(older)
    assert found(home, rollout)[0] == {"transcript-behind"}


def test_a_compressed_rollout_is_read_like_any_other(home):
    base = home.thread("one")
    fork = home.fork(base, "two")
    runsync.manifest(home.path)
    packed, data = base.with_suffix(".jsonl.zst"), base.read_bytes()
    base.unlink()
    packed.write_bytes(zstandard.compress(data))
    assert found(home, base) == found(home, fork) == SOUND
    for broken in (zstandard.compress(data)[:-5], data):
        packed.write_bytes(broken)
        assert "history-damaged" in found(home, base)[0] & found(home, fork)[0]


@pytest.mark.parametrize(
    ("suffix", "blocks"),
    [
        (".sync-conflict-20260301-101500-ABCDEFG.jsonl", True),
        (" (ann's conflicted copy 2026-03-01).jsonl", True),
        (" 2.jsonl", False),
        (".jsonl.bak", False),
    ],
)
def test_a_copy_with_turns_that_codex_will_not_see_is_reported(home, suffix, blocks):
    rollout = home.thread("one")
    copy = shutil.copy(rollout, rollout.with_name(rollout.stem + suffix))
    assert found(home) == (set(), {"transcript-ignored"})
    home.say(copy, "two")
    assert found(home)[not blocks] == {"transcript-ignored"}


def test_a_misnamed_rollout_is_reported_and_other_files_are_not(home):
    rollout = home.thread("one")
    for name in (".DS_Store", "notes.txt", "other.jsonl"):
        rollout.with_name(name).write_text("{}\n")
    assert found(home) == SOUND
    other = home.thread("two")
    execute(home.index, f"DELETE FROM threads WHERE id = '{id_of(other)}'")
    other.rename(other.with_name("restored.jsonl"))
    assert found(home) == (set(), {"transcript-ignored"})


GOALS_CHECKSUMS = (
    "8ce6280244a0b4b39c7c37c7f67aff1670ec963d2401cdf2"
    "abcfea9904102db6cd99b7bedf366267791a45eb12f17713",
    "f3ff7de2fd89914820bef371081e885fd17df18a6fbdc432"
    "399a83255a8a01aa32fb7eea5e4de21a17bda3da16c49584",
)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("", SOUND),
        ("DELETE FROM _sqlx_migrations WHERE version = 2", SOUND),
        ("UPDATE _sqlx_migrations SET checksum = x'00'", SOUND),
        ("INSERT INTO _sqlx_migrations VALUES (3, 1, x'00')", (set(), {"schema-newer"})),
        ("DELETE FROM _sqlx_migrations", ({"schema-mismatch"}, set())),
        ("DELETE FROM _sqlx_migrations WHERE version = 1", ({"schema-mismatch"}, set())),
        ("UPDATE _sqlx_migrations SET success = 0", ({"schema-mismatch"}, set())),
        ("UPDATE _sqlx_migrations SET checksum = 0 WHERE rowid = 2", ({"schema-mismatch"}, set())),
    ],
)
def test_the_migrations_of_a_database_beside_the_index(home, change, expected):
    home.thread("one")
    rows = ", ".join(f"({n}, 1, x'{each}')" for n, each in enumerate(GOALS_CHECKSUMS, 1))
    execute(
        home.path / "goals_1.sqlite",
        "CREATE TABLE thread_goals (id); CREATE TABLE _sqlx_migrations (version, success,"
        f" checksum); INSERT INTO _sqlx_migrations VALUES {rows}; {change}",
    )
    assert found(home) == expected


def test_a_damaged_database_blocks_but_one_that_codex_makes_again_does_not(home):
    home.thread("one")
    execute(logs := home.path / "logs_2.sqlite", "CREATE TABLE logs (a)")
    runsync.manifest(home.path)
    for damaged in (logs.read_bytes()[:-100], b"no header"):
        logs.write_bytes(damaged)
        assert found(home)[0] == {"database-corrupt"}
    logs.write_bytes(b"")
    assert found(home)[0] == set()
    logs.unlink()
    assert found(home) == SOUND


def test_an_index_that_was_moved_away_only_warns(home):
    home.revert(home.thread("one"), "two")
    runsync.manifest(home.path)
    home.index.write_bytes(home.index.read_bytes()[:-100])
    assert found(home)[0] == {"database-corrupt"}
    home.index.unlink()
    assert found(home) == (set(), {"database-missing"})


def test_an_upgrade_alone_only_warns(home):
    rollout = home.thread("one", cli_version="0.900.0")
    assert found(home) == (set(), {"version-newer"})
    home.add(rollout, "novelty")
    home.index.rename(home.path / "state_6.sqlite")
    result = runsync.check(home.path)
    assert result.resumable
    assert [each.code for each in result.findings].count("schema-newer") == 2


@pytest.mark.parametrize("novelty", ["mode", "base", "entries", "name"])
def test_history_in_an_unknown_form_is_unchecked(home, novelty):
    headers = {"mode": {"history_mode": "remote"}, "base": {"history_base": {"url": "x"}}}
    rollout = home.thread(*["one"] * (novelty != "entries"), **headers.get(novelty, {}))
    if novelty == "entries":
        home.add(rollout, "turn_v2")
    elif novelty == "name":
        home.point(rollout.rename(rollout.with_suffix(".pack")))
    assert runsync.check(home.path).verdict == "unchecked"
