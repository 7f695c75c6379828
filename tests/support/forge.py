"""Write stores from docs/format.md alone: every hash is correct, but the rest may be wrong."""

import json
import os
from pathlib import Path

import zstandard
from blake3 import blake3

CHUNK = 256 * 1024
LAST_NUMBER = 10**12 - 1
TIME = "2026-01-02T03:04:05Z"


def digest(data):
    return blake3(data).hexdigest()


def dumped(document):
    """Encode as JSON, but pass bytes through, so that a test can supply malformed input."""
    if isinstance(document, bytes):
        return document
    return json.dumps(document, separators=(",", ":")).encode()


def same(document):
    return document


def header(**changes):
    return {
        "format": 1,
        "created": TIME,
        "host": "there",
        "os": "linux",
        "directory": "/there/run",
        "home": "/there",
        "mode": 0o755,
        "agent": "generic",
        **changes,
    }


def entry(path, kind, **more):
    return {"path": str(path), "kind": kind, "mode": 0o755, "mtime_ns": 10**18, **more}


def file_entry(path, data):
    return entry(path, "file", size=len(data), blake3=digest(data))


def local_manifest(entries, **changes):
    lines = b"".join(dumped(line) + b"\n" for line in (header(**changes), *entries))
    return b'%s{"blake3":"%s"}\n' % (lines, digest(lines).encode())


class Forge:
    """One snapshot in one pack. The hooks of `commit` change a document before it is hashed."""

    def __init__(self, store, chunk_size=CHUNK, level=1):
        self.store, self.chunk_size, self.level = Path(store), chunk_size, level
        self.name, self.pack, self.placed = os.urandom(16).hex(), bytearray(), {}
        self.entries, self.rows, self.files, self.header = [], [], {}, header()

    def frame(self, stored, data):
        """A row that says that the frame `stored` holds `data`."""
        row = [digest(data), self.name, len(self.pack), len(stored), 0, len(data)]
        self.pack += stored
        return row

    def chunks(self, data):
        pieces = (data[at : at + self.chunk_size] for at in range(0, len(data), self.chunk_size))
        return [self._chunk(piece) for piece in pieces]

    def _chunk(self, piece):
        if (name := digest(piece)) not in self.placed:
            self.placed[name] = self.frame(zstandard.compress(piece, self.level), piece)
        return self.placed[name]

    def file(self, path, data=b"from the store\n", **changes):
        rows = self.chunks(data)
        if len(rows) > 1:
            self.files[digest(data)] = [len(self.rows), len(rows)]
        self.rows += rows
        return self.add({**file_entry(path, data), **changes})

    def folder(self, path, **changes):
        return self.add(entry(path, "directory", **changes))

    def link(self, path, target, **changes):
        return self.add(entry(path, "link", target=str(target), **changes))

    def add(self, found):
        self.entries.append(found)
        return self

    def with_header(self, **changes):
        self.header |= changes
        return self

    def commit(self, number=1, *, entries=same, rows=same, root=same, body=same, envelope=same):
        document = {
            "header": self.header,
            "entries": self._stream(entries(self.entries)),
            "chunks": self._stream(rows(self.rows)),
            "files": self.files,
            "packs": {},
        }
        root_rows = self.chunks(dumped(root(document)))
        snapshot = {
            "number": number,
            "record": number,
            "id": os.urandom(16).hex(),
            "created": self.header["created"],
            "host": self.header["host"],
            "name": "run",
            "agent": self.header["agent"],
            "verdict": "resumable",
            "reasons": [],
            "finished": False,
            "facts": self.header.get("facts", {}),
            "files": sum(found["kind"] != "directory" for found in self.entries),
            "size": sum(found.get("size", 0) for found in self.entries),
            "root": root_rows,
            "packs": {self.name: [len(self.pack), "", 0]},
        }
        record = {
            "number": number,
            "id": os.urandom(16).hex(),
            "parents": [],
            "kind": "snapshot",
            "created": TIME,
            "newest": snapshot,
            "resumable": snapshot,
            "kept": [[number if number > 9 else 1, number]],
        }
        first = dumped(envelope({"format": 1, "requires": []}))[:-1] + b',"body":\n'
        lines = first + dumped(body(record)) + b"\n"
        self._write(f"packs/{self.name}", self.pack)
        self._write(
            f"log/{LAST_NUMBER - number:012d}.json",
            b'%s,"blake3":"%s"}\n' % (lines, digest(lines).encode()),
        )
        return self

    def _stream(self, items):
        if isinstance(items, bytes):
            return self.chunks(items)
        lines = (dumped(items[at : at + 1000]) + b"\n" for at in range(0, len(items), 1000))
        return self.chunks(b"".join(lines))

    def _write(self, key, data):
        (self.store / key).parent.mkdir(parents=True, exist_ok=True)
        (self.store / key).write_bytes(data)
