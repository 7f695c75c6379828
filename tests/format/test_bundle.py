"""The `.runsync` file: whatever is wrong with it, the answer is a refusal."""

import io
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

import runsync
from syncer.format import bundle

RECORD, PACK = b"log/999999999998.json", b"packs/" + b"a" * 32


def framed(*objects, version=b"1"):
    """From docs/format.md alone. An object is a key, its bytes, and perhaps a false size."""
    data = b"\x89runsync\r\n\x1a\nformat %s\n" % version
    for key, body, *size in objects:
        data += b"%s %d\n%s" % (key, size[0] if size else len(body), body)
    data += b"end\n"
    return data + blake3(data).hexdigest().encode() + b"\n"


SOUND = framed((RECORD, b"a record\n"), (PACK, b"end\n\0 a pack"))


def unpacked(data):
    with tempfile.TemporaryDirectory() as parent:
        try:
            bundle.unpack(io.BytesIO(data), "the file", store := Path(parent, "store"))
            return b"".join(bundle.pack(store))
        finally:
            assert [each.name for each in Path(parent).iterdir()] in ([], ["store"])


def test_it_is_written_as_documented():
    assert unpacked(SOUND) == SOUND


def test_every_cut_is_named_as_one():
    for length in range(1, len(SOUND)):
        with pytest.raises(runsync.NotResumableError, match="cut short"):
            unpacked(SOUND[:length])


def test_every_changed_byte_is_refused():
    for at in range(len(SOUND)):
        with pytest.raises((runsync.NotResumableError, runsync.UsageError)):
            unpacked(SOUND[:at] + bytes([SOUND[at] ^ 2]) + SOUND[at + 1 :])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"Welcome to the server\n" + SOUND, "does not begin like"),
        (SOUND.replace(b"\n", b"\r\n"), "handled as text"),
        (SOUND + b"\n", "goes on after"),
        (framed((RECORD, b""), (b"packs/../../x", b"")), "no valid name"),
        (framed((RECORD, b""), (RECORD, b"")), "no valid name"),
        (framed((PACK, b"")), "exactly one snapshot"),
        (framed((RECORD, b"", 64 * 2**20 + 1)), "larger than the format allows"),
        (framed((RECORD, b""), version=b"2"), "has format 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(data, message):
    with pytest.raises(runsync.RunsyncError, match=message):
        unpacked(data)


@pytest.mark.parametrize(("limit", "value"), [("MAX_OBJECTS", 1), ("MAX_SIZE", 12)])
def test_the_limits_on_the_whole(limit, value, monkeypatch):
    monkeypatch.setattr(bundle, limit, value)
    with pytest.raises(runsync.NotResumableError, match="larger than"):
        unpacked(SOUND)


_PIECES = st.binary(max_size=8) | st.sampled_from([RECORD, PACK, b" ", b"\n", b"end\n", b"9" * 30])
_EDITS = st.lists(st.tuples(st.integers(0, len(SOUND)), st.integers(0, 40), _PIECES), max_size=3)


@settings(max_examples=300)
@given(_EDITS, st.booleans())
def test_fuzzed_files_are_refused_or_read_exactly(edits, has_right_hash):
    data = bytearray(SOUND[:-65] if has_right_hash else SOUND)
    for at, length, piece in edits:
        data[at : at + length] = piece
    if has_right_hash:
        data += blake3(bytes(data)).hexdigest().encode() + b"\n"
    with suppress(runsync.NotResumableError, runsync.UsageError):
        assert len(unpacked(bytes(data))) == len(data)
