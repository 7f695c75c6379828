"""A store whose hashes all hold can still lie. It gets a clear refusal and writes nothing."""

import json
import random
import shutil
import sys

import pytest
import zstandard

import runsync
from manifests.model import encoding, paths
from syncer.format import frames, records, stored_manifest
from syncer.repository import log
from tests.support.forge import CHUNK, LAST_NUMBER, Forge, dumped, entry, file_entry
from tests.support.runs import tree
from tests.support.untrusted import Machine, under_memory_cap

DEEP = b"[" * 20_000 + b"]" * 20_000
SESSION = "0f0e0d0c-0b0a-4908-8706-050403020100"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"


@pytest.fixture
def machine(tmp_path, scratch_home, capsys, in_process):
    return Machine(tmp_path, scratch_home, capsys)


@pytest.fixture
def forge(machine):
    return Forge(machine.store).file("note")


def changed(**changes):
    return lambda document: {**document, **changes}


def in_snapshot(**changes):
    def change(record):
        snapshot = {**record["newest"], **changes}
        return {**record, "newest": snapshot, "resumable": snapshot}

    return change


def with_raw(key, raw):
    return lambda document: b'%s,"%s":%s}' % (dumped(document)[:-1], key.encode(), raw)


def a_finding(code, **changes):
    return {"code": code, "severity": "warns", "message": "m", "remedy": "r", **changes}


@pytest.mark.parametrize(("chunk_size", "level"), [(2**20, 1), (10_000, 19), (100_001, -5)])
def test_any_chunk_size_and_level_is_read(machine, chunk_size, level):
    data = random.randbytes(10_000) * 110
    Forge(machine.store, chunk_size, level).folder("a").file("a/big", data).file("e", b"").commit()
    machine.pull(code=0)
    assert (machine.target / "a/big").read_bytes() == data
    for command in (["verify"], ["scrub"], ["log"], ["prune", "--keep-last=1"]):
        machine.runsync(*command, machine.store, code=0)
    (machine.target / "e").write_text("more")
    machine.runsync("push", machine.target, code=0)
    machine.runsync("verify", machine.store, code=0)


def nested(forge, depth):
    for level in range(1, depth + 1):
        forge.folder("/".join("d" * level))
    return forge


BAD_ENTRIES = {
    "climbs": lambda f, m: f.folder("..").folder("../outside").file("../outside/victim"),
    "climbs midway": lambda f, m: f.folder("a").folder("a/..").file("a/../x"),
    "absolute": lambda f, m: f.file(m.victim),
    "empty": lambda f, m: f.file(""),
    "dot": lambda f, m: f.folder(".", mode=0o777),
    "trailing slash": lambda f, m: f.link("a", m.outside).folder("a/"),
    "NUL": lambda f, m: f.file("a\0b"),
    "too long": lambda f, m: f.file("n" * (paths.MAX_PATH_LENGTH + 1)),
    "too deep": lambda f, m: nested(f, paths.MAX_PATH_DEPTH + 1),
    ".runsync": lambda f, m: f.folder(".runsync").file(".runsync/state.json"),
    ".runsync as a link": lambda f, m: f.link(".runsync", m.outside),
    "inner .runsync": lambda f, m: f.folder("a").folder("a/.runsync"),
    "link as parent": lambda f, m: f.link("a", m.outside).file("a/victim"),
    "link after its child": lambda f, m: f.file("a/victim").link("a", m.outside),
    "file as parent": lambda f, m: f.file("note/x"),
    "no parent": lambda f, m: f.file("a/x"),
    "twice": lambda f, m: f.link("a", m.victim).file("a"),
    "twice, once escaped": lambda f, m: f.link("\0c3\0a9", m.victim).file("\u00e9"),
    "undeclared root": lambda f, m: f.file("claude://x"),
    "root that climbs": lambda f, m: f.with_header(roots={"a": "/x"}).file("../a://x"),
    "sidecar": lambda f, m: f.file("d", kind="database", content="0" * 64).file("d-wal"),
    "link to nothing": lambda f, m: f.link("a", ""),
    "link with NUL": lambda f, m: f.link("a", "b\0c"),
    "folder with bytes": lambda f, m: f.file("a", kind="directory"),
    "unknown kind": lambda f, m: f.add(entry("a", "device")),
    "mode": lambda f, m: f.file("a", mode=2**32),
    "mtime": lambda f, m: f.file("a", mtime_ns=2**63),
    "size too small": lambda f, m: f.file("a", size=3),
    "size too large": lambda f, m: f.file("a", size=2**62),
    "size zero": lambda f, m: f.file("a", size=0),
    "no such chunk": lambda f, m: f.add(file_entry("a", b"not stored")),
    "hash that is none": lambda f, m: f.file("a", b"", blake3="directory:"),
    "exclude pattern": lambda f, m: f.with_header(excludes=["[z-a]", "!"]),
}


@pytest.mark.parametrize("spoil", BAD_ENTRIES.values(), ids=BAD_ENTRIES)
def test_bad_entries_are_refused(machine, forge, spoil):
    spoil(forge, machine).commit()
    assert "is unusable" in machine.pull("--salvage", code=1)
    assert not machine.target.exists()
    for command, *more in (["verify"], ["ls", "--files"], ["cat", "note"]):
        assert "is unusable" in machine.runsync(command, machine.store, *more, code=1)


def in_row(column, value):
    return lambda rows: [[*row[:column], value, *row[column + 1 :]] for row in rows]


def in_header(**changes):
    return lambda root: {**root, "header": {**root["header"], **changes}}


BAD_ROOTS = {
    "not JSON": lambda root: b"\xff{",
    "deep": with_raw("more", DEEP),
    "unknown format": in_header(format=2),
    "NUL in a folder": in_header(directory="/a\0b"),
    "root name": in_header(roots={"../x": "/x"}),
    "moves": in_header(moved=[["/a", "/b"]] * (encoding.MAX_MOVES + 1)),
    "fact": in_header(facts={"cost": float("nan")}),
    "waiver": in_header(findings=[a_finding("run-empty", accepted=True)]),
}
BAD_INDEXES = {
    "pack that climbs": {"rows": in_row(1, "../../outside/victim")},
    "unlisted pack": {"rows": in_row(1, "0" * 32)},
    "offset": {"rows": in_row(2, 2**63)},
    "length": {"rows": in_row(3, 2**40)},
    "skip": {"rows": in_row(4, -1)},
    "size": {"rows": in_row(5, frames.MAX_CHUNK_SIZE + 1)},
    "deep rows": {"rows": lambda rows: DEEP + b"\n"},
    "cut line": {"rows": dumped},
    "empty lines": {"rows": lambda rows: b"[]\n" + dumped(rows) + b"\n"},
    "overlapping files": {"root": changed(files={c * 64: [0, 1] for c in "ab"})},
    **{name: {"root": change} for name, change in BAD_ROOTS.items()},
}


@pytest.mark.parametrize("hooks", BAD_INDEXES.values(), ids=BAD_INDEXES)
def test_bad_roots_and_chunk_lists_are_refused(machine, forge, hooks):
    forge.commit(**hooks)
    assert "is unusable" in machine.pull(code=1)
    assert not machine.target.exists()
    machine.runsync("verify", machine.store, code=1)
    if hooks.get("root") in BAD_ROOTS.values():
        before = tree(machine.store)
        machine.runsync("prune", machine.store, "--keep-last=1", "--grace=0", code=1)
        assert tree(machine.store) == before
    machine.runsync("scrub", machine.store, code=1)
    assert "DAMAGED" in machine.runsync("ls", machine.store, code={0, 1})


@pytest.mark.parametrize("claim", [{"size": 1}, {"files": 0}])
def test_a_record_cannot_understate_its_snapshot(machine, forge, claim):
    forge.commit(body=in_snapshot(**claim))
    assert "not the one in its record" in machine.pull(code=1)


BAD_RECORDS = {
    "deep body": {"body": with_raw("more", DEEP)},
    "deep envelope": {"envelope": with_raw("more", DEEP)},
    "long envelope": {"envelope": changed(more="x" * records.MAX_ENVELOPE_SIZE)},
    "format 0": {"envelope": changed(format=0)},
    "format in words": {"envelope": changed(format="2")},
    "encrypted without a key": {"envelope": changed(requires=["aes-256-gcm"])},
    "costly key": {
        "envelope": changed(
            requires=["aes-256-gcm"],
            key={"derivation": {"salt": "0" * 32, "memory_kib": 2**31}, "wrapped": "0" * 120},
        )
    },
    "another number": {"body": changed(number=2)},
    "keeps nothing": {"body": changed(kept=[])},
    "keeps the future": {"body": changed(kept=[[1, LAST_NUMBER]])},
    "keeps one twice": {"body": changed(kept=[[1, 1], [1, 1]])},
    "backward range": {"body": changed(damaged=[[1, 0]])},
    "prune with no past": {"body": changed(kind="prune")},
    "condemns a path": {"body": changed(condemned=["../../outside/victim"])},
    "snapshot of the future": {"body": in_snapshot(record=7)},
    "snapshot number": {"body": in_snapshot(number=LAST_NUMBER)},
    "resumable in name only": {"body": in_snapshot(verdict="not-resumable")},
    "time without a zone": {"body": in_snapshot(created="2026-01-02T03:04:05")},
    "time before time": {"body": in_snapshot(created="0001-01-01T00:00:00+23:00")},
    "time after time": {"body": in_snapshot(created="9999-12-31T23:59:59-23:00")},
    "huge fact": {"body": in_snapshot(facts={"cost": 10**400})},
}
EVERY_COMMAND = (
    ["verify"],
    ["ls"],
    ["cat", "note"],
    ["log"],
    ["scrub"],
    ["prune", "--keep-daily=1", "--grace=0"],
)


def refused_by_every_command(machine, code, words):
    before = tree(machine.store)
    assert words in machine.pull(code=code)
    for command, *more in EVERY_COMMAND:
        assert words in machine.runsync(command, machine.store, *more, code=code)
    assert tree(machine.store) == before
    assert not machine.target.exists()


@pytest.mark.parametrize("hooks", BAD_RECORDS.values(), ids=BAD_RECORDS)
def test_bad_records_are_damage(machine, forge, hooks):
    forge.commit(**hooks)
    refused_by_every_command(machine, 1, "record 1 is damaged")


@pytest.mark.parametrize(
    "change", [{"format": 2}, {"format": 10**4000}, {"requires": [ESCAPES]}, {"requires": [{}]}]
)
def test_a_newer_store_asks_for_an_upgrade(machine, forge, change):
    forge.commit(envelope=changed(**change))
    refused_by_every_command(machine, 2, "Upgrade runsync")


def test_a_log_at_its_last_number_is_read_but_not_extended(machine, forge):
    forge.commit(LAST_NUMBER)
    machine.pull(code=0)
    (machine.target / "note").write_text("changed")
    assert "no more records" in machine.runsync("push", machine.target, code=1)


def test_a_fork_too_wide_is_refused(machine, forge, monkeypatch):
    monkeypatch.setattr(log, "MAX_FORK_WIDTH", 3)
    (record,) = (forge.commit().store / "log").iterdir()
    for number in range(3):
        record.with_stem(f"{record.stem}-{number:032x}").write_bytes(record.read_bytes())
    refused_by_every_command(machine, 1, "records numbered 1")


def test_a_prune_keeps_the_mark_of_a_newest_snapshot_whose_record_is_lost(machine, pushed):
    (pushed / "notes/plan.md").write_text("second")
    runsync.push(pushed)
    newest = min((machine.store / "log").iterdir())
    runsync.prune(machine.store, keep_last=1)
    newest.write_text("lost")
    machine.runsync("scrub", machine.store, code=1)
    machine.runsync("prune", machine.store, "--keep-last=1", "--grace=0", code={0, 1})
    assert "DAMAGED" in machine.runsync("ls", machine.store, code={0, 1})
    machine.pull(code=1)


def bomb(*, states):
    """A frame of 64 MiB of zeros, whose header states another size or none."""
    compressor = zstandard.ZstdCompressor(write_content_size=False).compressobj()
    frame = compressor.compress(bytes(2**26)) + compressor.flush()
    return frame if states is None else frame[:4] + b"\x80" + frame[5:6] + states + frame[6:]


@pytest.mark.parametrize("states", [None, 1000, 2**26])
def test_a_frame_cannot_inflate_past_its_limit(machine, forge, states):
    frame = bomb(states=states and states.to_bytes(4, "little"))
    forge.rows.append(forge.frame(frame, bytes(1000)))
    forge.add(file_entry("zeros", bytes(1000))).commit()
    assert "zeros: has bytes in pack" in machine.pull(code=1)
    for command, *more in (["verify"], ["cat", "zeros"], ["scrub"]):
        machine.runsync(command, machine.store, *more, code=1)


def test_chunks_that_are_not_the_files_are_damage(machine, forge):
    forge.files["a" * 64] = [0, 1]
    forge.add({**forge.entries[0], "path": "other", "blake3": "a" * 64}).commit()
    assert "does not match its hash, although" in machine.pull(code=1)
    machine.runsync("verify", machine.store, code=1)


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize("becomes", ["folder", "file", "database"])
def test_a_link_from_an_earlier_snapshot_is_replaced_not_followed(machine, run, becomes, force):
    place = machine.outside if becomes == "folder" else machine.victim
    Forge(machine.store).link("a", place).link("a-wal", machine.victim).commit()
    machine.pull(code=0)
    second = Forge(machine.store)
    if becomes == "folder":
        second.folder("a", mode=0o777).file("a/victim", b"mine\n").file("a/new")
    elif becomes == "file":
        second.file("a", b"mine\n")
    else:
        second.file("a", (run / "session.db").read_bytes(), kind="database", content="0" * 64)
    second.commit(2)
    machine.pull(*force, code=0)
    assert not any(path.is_symlink() for path in machine.target.iterdir())


def test_a_file_cannot_pass_for_the_link_that_is_there(machine):
    Forge(machine.store).link("a", machine.victim).commit()
    machine.pull(code=0)
    Forge(machine.store).file("a", content=f"link:{machine.victim}", mode=0o777).commit(2)
    assert "does not fit its kind" in machine.pull(code=1)


AIMS = {
    "no roots": ("generic", "home", ["victim"]),
    "Crush has none": ("crush", "home", ["victim"]),
    "Claude Code has none": ("claude-code", "claude", ["victim"]),
    "unknown to Strix": ("strix", "home", ["victim"]),
    "a file for a clone": ("strix", "clones", ["victim"]),
    "unknown to Archon": ("archon", "home", ["victim"]),
    "Claude Code's settings": ("archon", "claude", ["settings.json"]),
    "Claude Code's memory": ("archon", "claude", ["-p", "-p/memory", "-p/memory/MEMORY.md"]),
    "Codex's settings": ("archon", "codex", ["config.toml"]),
    "a script for Codex": ("archon", "codex", ["2026", "2026/run.sh"]),
    "an extension for Pi": ("archon", "pi", ["--p--", "--p--/extension.ts"]),
}


@pytest.mark.parametrize(("agent", "root", "names"), AIMS.values(), ids=AIMS)
def test_an_attached_root_takes_only_session_files(machine, forge, agent, root, names):
    forge.with_header(agent=agent, roots={root: str(machine.outside)})
    for folder in names[:-1]:
        forge.folder(f"{root}://{folder}")
    forge.file(f"{root}://{names[-1]}").commit()
    assert "was refused" in machine.pull("--salvage", "--force", code=1)


def test_a_session_file_cannot_be_a_link(machine, forge):
    forge.with_header(agent="archon", roots={"claude": "/there/.claude/projects"})
    forge.folder("claude://-p").link(f"claude://-p/{SESSION}.jsonl", machine.victim).commit()
    assert "was refused" in machine.pull("--salvage", code=1)


def test_a_store_cannot_supply_rules(machine, forge):
    rules = machine.outside / "rules.toml"
    rules.write_text(f'name = "x"\n[roots.r]\npath = "{machine.outside}"\nfiles = ["*"]\n')
    forge.with_header(agent=str(rules), roots={"r": str(machine.outside)}).file("r://victim")
    forge.commit()
    assert "not on this machine" in machine.pull("--salvage", "--force", code=2)


@pytest.mark.parametrize(
    ("agent", "root", "path", "place"),
    [
        ("strix", "clones", "repo/file", "tmp/strix_repos/target"),
        ("archon", "claude", f"-p/{SESSION}.jsonl", ".claude/projects"),
        ("archon", "pi", "--p--/a.jsonl", ".pi/agent/sessions"),
        ("archon", "codex", f"2026/01/02/rollout-1-{SESSION}.jsonl", ".codex/sessions"),
    ],
)
def test_an_attached_root_lands_where_this_machine_says(machine, forge, agent, root, path, place):
    outside = str(machine.outside)
    forge.with_header(
        agent=agent,
        roots={root: outside},
        home=outside,
        directory=outside,
        moved=[[str(machine.home), outside]],
    )
    for folder in reversed(list(paths.parents_of(path))):
        forge.folder(f"{root}://{folder}")
    forge.file(f"{root}://{path}").commit()
    before = tree(machine.outside)
    assert runsync.pull(machine.store, machine.target, salvage=True).salvaged
    assert tree(machine.outside) == before
    landed = [file for file in machine.home.rglob("*") if file.is_file()]
    assert landed == [machine.home / place / path]


def test_no_stored_text_drives_the_terminal(machine):
    found = a_finding(ESCAPES, message=ESCAPES, remedy=ESCAPES, path=ESCAPES, session=ESCAPES)
    forge = Forge(machine.store).file(ESCAPES).link("link", ESCAPES)
    forge.with_header(
        host=ESCAPES,
        agent=ESCAPES,
        facts={ESCAPES: ESCAPES, "target": [ESCAPES], "cost": ESCAPES},
        findings=[found],
        sessions=[{"id": ESCAPES, "title": ESCAPES, "status": ESCAPES}],
        left_out=[{"path": ESCAPES, "reason": "special"}],
    )
    forge.commit(body=in_snapshot(name=ESCAPES, reasons=[found]))
    assert r"\x1b[2J" in machine.pull("-v", code=4)
    for command, *more in (["verify"], ["ls", "--files"], ["log"], ["cat", "link"]):
        assert r"\x1b[2J" in machine.runsync(command, machine.store, *more, "-v", code={0, 2, 4})
    listed = json.loads(machine.runsync("log", machine.store, "--json", code=0))
    assert listed["snapshots"][0]["host"] == ESCAPES


def test_the_deepest_path_allowed_is_pulled_replaced_and_pushed(machine, forge):
    deepest = "d/" * (paths.MAX_PATH_DEPTH - 1) + "file"
    nested(forge, paths.MAX_PATH_DEPTH - 1).file(deepest).commit()
    machine.target.mkdir()
    machine.pull(code=0)
    (machine.target / deepest).write_text("changed")
    machine.pull("--force", code=0)
    (machine.target / deepest).write_text("changed")
    machine.runsync("push", machine.target, code=0)


def test_a_push_refuses_a_path_that_a_pull_would(machine, run):
    (run / ("d/" * paths.MAX_PATH_DEPTH + "d")).mkdir(parents=True)
    assert "levels deep" in machine.runsync("push", run, machine.store, code=2)
    machine.pull(code=5)


def test_long_names_still_make_lines_that_can_be_read(machine, run, monkeypatch):
    monkeypatch.setattr(stored_manifest, "MAX_LINE_SIZE", 4000)
    for number in range(12):
        (run / ("\x01" * 200 + str(number))).touch()
    machine.runsync("push", run, machine.store, code=0)
    machine.pull(code=0)


def test_a_header_that_no_reader_would_take_is_not_written(machine, run, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_JSON_VALUES", 100)
    for number in range(40):
        (run / f"{number}.tmp").touch()
    for command in (["manifest", run], ["push", run, machine.store]):
        assert "JSON values" in machine.runsync(*command, "--exclude=*.tmp", code=2)
    machine.pull(code=5)


def one_file_under_many_names(forge):
    """Thirty terabytes, from a store of a few kilobytes."""
    (row,) = forge.chunks(b"x" * CHUNK)
    forge.files["a" * 64] = [len(forge.rows), 12_000]
    forge.rows += [row] * 12_000
    for number in range(10_000):
        forge.add(entry(f"f{number}", "file", size=12_000 * CHUNK, blake3="a" * 64))
    forge.commit()


def repeating(forge, key, piece, times):
    forge.commit(root=changed(**{key: forge.chunks(piece) * times}))


def many(item, count):
    return b"[%s%s]" % ((item + b",") * count, item)


def raw_in_header(key, raw):
    return lambda root: dumped(in_header(**{key: "?"})(root)).replace(b'"?"', raw)


PAST_A_LIMIT = {
    "chunks to write": (one_file_under_many_names, "chunks"),
    "stream": (lambda f: repeating(f, "chunks", b" " * CHUNK, 4097), "bytes"),
    "line": (lambda f: repeating(f, "entries", b" " * CHUNK, 4000), "a line of over"),
    "lines": (lambda f: repeating(f, "entries", b"[]\n" * 80_000, 4000), "an empty line"),
    "root": (
        lambda f: f.commit(body=in_snapshot(root=f.chunks(b" " * CHUNK) * 5000)),
        "bytes",
    ),
    "values in a root": (lambda f: f.commit(root=with_raw("x", many(b"[0]", 5 * 10**6))), "values"),
    "values in a line": (
        lambda f: f.commit(entries=lambda _: many(b"{}", 5 * 10**6) + b"\n"),
        "values",
    ),
    "bad entries": (lambda f: f.commit(entries=lambda _: many(b"{}", 990_000) + b"\n"), "malf"),
    "bad findings": (
        lambda f: f.commit(root=raw_in_header("findings", many(b"{}", 990_000))),
        "malformed",
    ),
    "bad facts": (
        lambda f: f.commit(root=raw_in_header("facts", b'{%s"":0}' % (b'"":null,' * 1_990_000))),
        "malformed",
    ),
    "long row": (lambda f: f.commit(rows=lambda _: b"[%s]\n" % many(b"0", 1_990_000)), "malformed"),
    "snapshots": (
        lambda f: f.commit(LAST_NUMBER, body=changed(kept=[[1, LAST_NUMBER]])),
        "is damaged",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_past_a_limit_a_store_is_refused_in_little_memory(tmp_path):
    for name, (build, _) in PAST_A_LIMIT.items():
        build(Forge(tmp_path / name).file("note"))
    claims = [[1, records.MAX_SNAPSHOTS]]
    Forge(tmp_path / "claims").file("note").commit(
        records.MAX_SNAPSHOTS, body=changed(kept=claims, damaged=claims)
    )
    commands = [["pull", tmp_path / name, tmp_path / "target"] for name in PAST_A_LIMIT]
    commands.append(["pull", tmp_path / "claims", tmp_path / "target", "--at=3"])
    expected = [*(words for _, words in PAST_A_LIMIT.values()), "missing or damaged"]
    for (code, output), words in zip(under_memory_cap(commands), expected, strict=True):
        assert (code, words in output) == (1, True), output
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_CHUNKS"])
def test_push_and_pull_agree_on_a_limit(machine, pushed, monkeypatch, limit):
    count = len(tree(pushed)) - (limit == "MAX_CHUNKS")  # a folder has no chunk
    monkeypatch.setattr(stored_manifest, limit, count)
    machine.runsync("verify", machine.store, code=0)
    machine.runsync("push", pushed, machine.store.with_name("second"), code=0)
    monkeypatch.setattr(stored_manifest, limit, count - 1)
    assert "it has over" in machine.runsync("verify", machine.store, code=1)
    assert "too large" in machine.runsync("push", pushed, machine.store.with_name("third"), code=2)


@pytest.mark.parametrize(("byte", "code"), [(b"x", 4), (b"\0", 0)], ids=["data", "holes"])
def test_a_pull_that_cannot_fit_does_not_begin(machine, forge, monkeypatch, byte, code):
    usage = shutil.disk_usage(machine.outside)._replace(free=4 * CHUNK)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    forge.file("big", byte * 8 * CHUNK).commit()
    assert ("bytes are free" in machine.pull(code=code)) == bool(code)


def test_an_exclude_pattern_that_is_no_regex_is_a_usage_error(machine, run):
    assert "Bad --exclude" in machine.runsync("push", run, machine.store, "--exclude=[z-a]", code=2)
