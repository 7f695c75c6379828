"""docs/format.md and its schema say what runsync really writes."""

import json
import random
import re
import runpy
import sqlite3
from contextlib import closing

import pytest
import zstandard
from jsonschema import Draft202012Validator, ValidationError

import runsync
from docs import schema
from manifests.model import encoding, paths
from syncer.format import frames, records, stored_manifest
from syncer.repository import log
from tests.support.forge import CHUNK, Forge, digest, entry
from tests.support.runs import tree
from tests.support.tools import PROJECT

pytestmark = pytest.mark.usefixtures("in_process")


def validated(document, name):
    definitions = json.loads(schema.FILE.read_text())["$defs"]
    Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": definitions}).validate(document)
    return document


def test_the_schema_file_is_current():
    assert schema.FILE.read_text() == schema.render(), "run: python -m docs"
    Draft202012Validator.check_schema(json.loads(schema.render()))


def test_the_schema_refuses_a_wrong_document():
    with pytest.raises(ValidationError, match="device"):
        validated([entry("a", "device")], "EntryLine")


def test_real_documents_fit_the_schema(strix, store):
    (strix / "big").write_bytes(random.randbytes(CHUNK + 1))
    (strix / "link").symlink_to("big")
    runsync.push(strix, store)
    (strix / "more").touch()
    runsync.push(strix)
    runsync.prune(store, keep_last=1)
    files = sorted((store / "log").iterdir())
    bodies = [validated(json.loads(file.read_bytes()), "RecordFile")["body"] for file in files]
    assert [validated(body, "Record")["kind"] for body in bodies] == ["prune", *["snapshot"] * 2]

    def read(rows):
        for _, pack, offset, length, skip, size in rows:
            frame = (store / "packs" / pack).read_bytes()[offset : offset + length]
            yield zstandard.decompress(frame)[skip : skip + size]

    root = validated(json.loads(b"".join(read(bodies[0]["newest"]["root"]))), "Root")
    for stream, name in (("entries", "EntryLine"), ("chunks", "ChunkLine")):
        lines = b"".join(read(root[stream])).splitlines()
        assert [row for line in lines for row in validated(json.loads(line), name)]

    header, *entries, _ = (strix / ".runsync/manifest.jsonl").read_bytes().splitlines()
    assert validated(json.loads(header), "Header")["agent"] == "strix"
    assert {validated(json.loads(line), "Entry")["kind"] for line in entries} == {
        *("file", "database", "directory", "link")
    }
    assert validated(json.loads((strix / ".runsync/state.json").read_bytes()), "Ledger")["baseline"]


def test_an_encrypted_record_fits_the_schema(run, store, monkeypatch):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a few plain words")
    runsync.push(run, store, encrypt=True)
    (file,) = (store / "log").iterdir()
    assert isinstance(validated(json.loads(file.read_bytes()), "RecordFile")["body"], str)


def test_the_content_hash_is_as_specified(run):
    with closing(sqlite3.connect(run / "big.db")) as database, database:
        database.execute("CREATE TABLE t AS SELECT randomblob(600000)")
    with (run / "big.db").open("ab") as file:
        data = bytearray((run / "big.db").read_bytes())
        file.write(bytes(4096))  # beyond the size that the header states
    for start, end in ((24, 28), (40, 44), (92, 100)):
        data[start:end] = bytes(end - start)
    pieces = "".join(digest(data[at : at + CHUNK]) for at in range(0, len(data), CHUNK))
    runsync.manifest(run)
    lines = map(json.loads, (run / ".runsync/manifest.jsonl").read_bytes().splitlines())
    (found,) = (line for line in lines if line.get("path") == "big.db")
    assert found["content"] == digest(pieces.encode())


LIMITS = {
    "Record": records.MAX_RECORD_SIZE,
    "First line of a record": records.MAX_ENVELOPE_SIZE,
    "Record number": records.MAX_RECORD_NUMBER,
    "Snapshots kept": records.MAX_SNAPSHOTS,
    "Records with one number": log.MAX_FORK_WIDTH,
    "Pack": frames.MAX_PACK_SIZE,
    "Content of a frame": frames.MAX_FRAME_CONTENT,
    "Chunk": frames.MAX_CHUNK_SIZE,
    "Root": stored_manifest.MAX_ROOT_SIZE,
    "Stream": stored_manifest.MAX_STREAM_SIZE,
    "Line of a stream": stored_manifest.MAX_LINE_SIZE,
    "Line of a local manifest": encoding.MAX_LINE,
    "Entries": stored_manifest.MAX_ENTRIES,
    "Chunks": stored_manifest.MAX_CHUNKS,
    "JSON values in a document": encoding.MAX_JSON_VALUES,
    "Path, link target": paths.MAX_PATH_LENGTH,
    "Depth of a path": paths.MAX_PATH_DEPTH,
    "Pairs in `moved`": encoding.MAX_MOVES,
}


def test_the_stated_limits_are_the_real_ones():
    page = (PROJECT / "docs/format.md").read_text().partition("\n## Limits\n")[2]
    units = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    rows = re.findall(r"^\| (.+?) \| ([\d,]+) ?(.iB)?", page, re.MULTILINE)
    stated = {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows}
    assert {name: stated.get(name) for name in LIMITS} == LIMITS


@pytest.fixture
def restore():
    return runpy.run_path(str(PROJECT / "examples/restore_without_runsync.py"))["restore"]


def test_the_example_writes_nothing_through_a_link(restore, store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    Forge(store).link("a", outside).file("a/new").commit()
    with pytest.raises(SystemExit, match="leads outside"):
        restore(store, tmp_path / "copy")
    assert tree(outside) == {}


def test_the_example_does_not_pick_a_side_of_a_fork(restore, store, tmp_path):
    (record,) = (Forge(store).file("a").commit().store / "log").iterdir()
    record.with_stem(f"{record.stem}-{'0' * 32}").write_bytes(record.read_bytes())
    with pytest.raises(SystemExit, match="forked"):
        restore(store, tmp_path / "copy")


def test_the_example_heeds_a_scrub(restore, store, tmp_path, capsys):
    Forge(store).file("a").commit(body=lambda record: {**record, "damaged": [[1, 1]]})
    restore(store, tmp_path / "copy")
    assert "marked not-resumable" in capsys.readouterr().out
