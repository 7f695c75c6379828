"""Our own parsers, on input that nobody meant. RUNSYNC_TEST_FUZZ sets the examples for each."""

import io
import json
import os
import re
import shlex
import shutil
import struct
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import zstandard
from hypothesis import example, given, settings
from hypothesis import strategies as st

from manifests.base import text
from manifests.base.errors import UsageError
from manifests.capture.exclusions import parse_patterns
from manifests.model import encoding, paths
from manifests.sqlite import wal
from manifests.system.scan import exclusion
from runsync._cli import values
from syncer.format import frames, records
from syncer.format.cipher import PLAIN
from syncer.stores.address import Address
from tests.support.forge import Forge, digest, entry, file_entry, local_manifest
from tests.support.untrusted import Machine

EXAMPLES = int(os.environ.get("RUNSYNC_TEST_FUZZ", 40))
fuzz = settings(max_examples=EXAMPLES)


# st.text takes seconds to build its tables on a fresh machine.
CODE_POINTS = (st.integers(0, 0xFF) | st.integers(0xD7F0, 0xE00F) | st.integers(0, 0x10FFFF)).map(
    chr
)
LETTERS = CODE_POINTS.filter(lambda letter: not "\ud800" <= letter <= "\udfff")


def words(*parts, letters=LETTERS):
    return st.lists(st.sampled_from(parts) | letters, max_size=8).map("".join)


ODD_VALUES = st.sampled_from(
    [
        *(None, True, 0, 1, -1, 2, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan")),
        *("", "/", ".", "..", "a", "a/b", "\0", "\0ff", "\ud800", "\x1b[2J", "x" * 300, "r://a"),
        *("0" * 32, "0" * 64, "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"),
        *("file", "database", "link", "directory", "blocks", "prune", "unchecked"),
        *("strix", "archon", "crush", "claude-code", "codex", "pi", "checkpoint", "langgraph"),
        *([], [[]], [0], ["a"], [[1, 1]], [["/", ""]], {}, {"a": "b"}, {"": {}}, {"a": 10**400}),
    ]
)


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def mutated(data, document):
    """With a value or two replaced or dropped, at any depth."""
    document = json.loads(json.dumps(document))
    for _ in range(data.draw(st.integers(1, 2))):
        if places := list(places_in(document)):
            holder, key = data.draw(st.sampled_from(places))
            if data.draw(st.integers(0, 9)) == 9:
                del holder[key]
            else:
                holder[key] = json.loads(json.dumps(data.draw(ODD_VALUES)))
    return document


def spliced(data, original):
    at = data.draw(st.integers(0, len(original)))
    cut = data.draw(st.sampled_from([0, 1, 4, len(original)]))
    return original[:at] + data.draw(st.binary(max_size=4)) + original[at + cut :]


FULL_HEADER = {
    "facts": {"cost": 1.5, "target": ["a"], "version": "1"},
    "findings": [{"code": "run-live", "severity": "warns", "message": "m", "remedy": "r"}],
    "sessions": [{"id": "s", "title": "t", "items": 1}],
    "databases": {"a/b": {"pages": 1, "sequences": {"t": 1}, "without_wal": "", "problem": None}},
    "marks": {"s": 1},
    "roots": {"r": "/there/r"},
    "workdirs": {"a": "/there/project"},
    "moved": [["/old", "/there"]],
    "excludes": ["*.tmp"],
    "left_out": [{"path": "x.tmp", "reason": "excluded"}],
}


@pytest.fixture
def machine(tmp_path, scratch_home, capsys, in_process):
    return Machine(tmp_path, scratch_home, capsys)


@pytest.mark.parametrize("part", ["envelope", "body", "root", "entries", "rows"])
@settings(max_examples=EXAMPLES // 5)
@given(data=st.data())
def test_no_stored_document_crashes_a_command(machine, part, data):
    for folder in (machine.store, machine.target):
        shutil.rmtree(folder, ignore_errors=True)
    forge = Forge(machine.store, chunk_size=700).with_header(**FULL_HEADER)
    forge.folder("a").file("a/b", b"ab" * 400).link("c", machine.outside)
    forge.commit(**{part: lambda document: mutated(data, document)})
    any_code = set(range(6))
    pulled = machine.pull(code=any_code)
    if pulled.startswith(("Resumable", "Files intact")):
        machine.runsync("verify", machine.store, code=0)
        machine.runsync("status", machine.target, code={0, 3})
    for command in (["ls", "--files"], ["log"], ["scrub"], ["prune", "--keep-daily=1"]):
        machine.runsync(*command, machine.store, code=any_code)


@fuzz
@given(data=st.data())
def test_a_changed_record_is_always_damage(tmp_path, data):
    (file,) = (Forge(tmp_path).file("a").commit().store / "log").iterdir()
    if (changed := spliced(data, original := file.read_bytes())) == original:
        assert records.decode_record(original, 1, PLAIN).number == 1
    else:
        with pytest.raises(ValueError, match="own hash"):
            records.read_envelope(changed, "url")


NUMBERS = st.sets(st.integers(1, 30))


@fuzz
@given(NUMBERS, NUMBERS)
def test_ranges_behave_as_sets(one, other):
    ranges = records.to_ranges(one), records.to_ranges(other)
    for found, expected in (
        (records.union([*ranges[0], *ranges[1]]), one | other),
        (records.intersection(*ranges), one & other),
    ):
        assert [n for first, last in found for n in range(first, last + 1)] == sorted(expected)


ENTRIES = [entry("a", "directory"), file_entry("a/b", b"b"), entry("c", "link", target="a")]


@fuzz
@given(data=st.data())
def test_a_local_manifest_is_refused_or_survives_a_round_trip(data):
    parts = mutated(data, {"header": FULL_HEADER, "entries": ENTRIES})
    header, entries = parts.get("header"), parts.get("entries")
    written = local_manifest(
        entries if isinstance(entries, list) else [entries],
        **(header if isinstance(header, dict) else {"format": header}),
    )
    try:
        manifest = encoding.decode_manifest(io.BytesIO(written))
    except (ValueError, UsageError):
        return
    again = b"".join(encoding.encode_manifest(manifest))
    assert encoding.decode_manifest(io.BytesIO(again)) == manifest


@fuzz
@given(data=st.data())
def test_a_changed_local_manifest_is_always_refused(data):
    if (changed := spliced(data, original := local_manifest(ENTRIES))) != original:
        with pytest.raises((ValueError, UsageError)):
            encoding.decode_manifest(io.BytesIO(changed))


@fuzz
@given(st.lists(words(",", "[", "{", '"', "\\"), min_size=1, max_size=12))
def test_only_values_count_against_the_limit_on_values(monkeypatch, strings):
    monkeypatch.setattr(encoding, "_READ_SIZE", 7)
    document = json.dumps(strings).encode()
    monkeypatch.setattr(encoding, "MAX_JSON_VALUES", len(strings))
    assert encoding.within_bounds(document) == document
    monkeypatch.setattr(encoding, "MAX_JSON_VALUES", len(strings) - 1)
    with pytest.raises(ValueError, match="JSON values"):
        encoding.within_bounds(document)


@fuzz
@given(st.lists(words("/", ".", "..", ".runsync", "a", "r://", "\0", "\n"), max_size=3))
def test_the_quick_search_for_escaping_paths_misses_none(names):
    def escapes(name):
        below = re.sub(r"^[a-z][a-z0-9_-]*://", "", name, count=1)
        return "\0" in name or bool({"", ".", "..", ".runsync"} & set(below.split("/")))

    assert (paths.first_escaping(names) is not None) == any(map(escapes, names))


@fuzz
@given(st.binary(min_size=1, max_size=60), st.integers(1, 300), st.data())
def test_a_frame_gives_the_right_bytes_or_none(piece, times, data):
    frame = zstandard.compress(content := piece * times)
    stored = spliced(data, frame)
    chunk = frames.Chunk(digest(content), "0" * 32, 0, len(stored), 0, len(content))
    ((_, found),) = frames.extract(stored, 0, [chunk], PLAIN)
    assert found == content or (found is None and stored != frame)


@fuzz
@given(st.sampled_from([0, 1, 488, 512, 2**32 - 1]), st.integers(0, 4), st.data())
def test_any_wal_and_index_can_be_surveyed(tmp_path, page_size, recovered, data):
    head = wal.WAL_MAGIC[0] + struct.pack(">3I", 3007000, page_size, 0) + b"saltsalt" + bytes(8)
    frame = struct.pack(">2I", 1, 1) + b"saltsalt" + bytes(8 + 512)
    index = struct.pack("=I12x2I8x", 3007000, 3, 1) + b"saltsalt" + bytes(8)
    (tmp_path / "d-wal").write_bytes(log := spliced(data, head + frame * 3))
    (tmp_path / "d-shm").write_bytes(spliced(data, index * 2 + bytes(40)))
    survey = wal.survey(tmp_path / "d-wal")
    assert all(0 < commit <= len(log) // 512 for commit in survey.commits)
    loss = wal.loss(survey, wal.read_index(tmp_path / "d"), recovered)
    assert loss or sum(commit > recovered for commit in survey.commits) <= 1


NAMES = (st.binary(max_size=12) | words("a").map(str.encode)).map(
    lambda raw: os.fsdecode(raw.replace(b"\0", b""))
)


@fuzz
@given(NAMES)
def test_any_name_survives_json(name):
    stored = json.dumps(text.to_json_text(name), ensure_ascii=False).encode()
    assert text.from_json_text(json.loads(stored)) == name


@fuzz
@given(words("\0", "c3", "80", "\x1b", "'", "\\", letters=CODE_POINTS))
def test_any_text_can_be_stored_shown_and_quoted(anything):
    read = text.from_json_text(anything)
    assert text.to_json_text(read).encode().decode() == text.to_json_text(read)
    assert text.printable(read).isprintable()
    assert text.command(read).isprintable()
    assert not read.isprintable() or shlex.split(text.command(read)) == [read]


def test_secrets_are_dropped_from_text_of_any_length():
    padding = "?" + "key" * 200_000  # a search that backtracks would never end
    cleaned = text.without_secrets(f"{padding} https://u:p@h/?a=1&my_token=t")
    assert cleaned == f"{padding} https://h/?a=1&my_token=***"


@fuzz
@given(
    st.sampled_from(["", "s3://", "S3A://", "sftp://", "file://", "memory://", "https://"]),
    words("/", "a", "b/", ".", "..", ":", "@", "[", "]", "22", "\0", "\\", "\udcff", "%", " "),
)
def test_a_url_is_refused_or_has_one_spelling(tmp_path, monkeypatch, scheme, rest):
    monkeypatch.chdir(tmp_path)
    with suppress(UsageError):
        spelled = str(address := Address.parse(scheme + rest))
        assert Address.parse(spelled) == address
        assert not {".", ".."} & set(address.path.split("/"))


@fuzz
@given(words("1", "0", "9" * 400, ".", " ", "s", "ms", "y", "K", "i", "B", "%", "-", " ago", "e9"))
@example("9" * 400)
@example("1\u0130")
def test_an_amount_is_refused_or_usable(typed):
    duration = values.parse_duration(typed)
    assert duration is None or timedelta(0) <= duration < timedelta(days=365_000)
    for kind in (values.Rate(), values.Percent()):
        assert 0 <= (kind.parse(typed) or 0) < float("inf")


@fuzz
@given(
    st.sampled_from(["0001-01-01", "9999-12-31", "2026-02-30", "2026-W01-1", "999y", ""]),
    words("T", "00:00", "23:59:59", "+23:59", "-23:59", "Z", ".5", " ", "1"),
)
def test_a_time_is_refused_or_can_be_compared_and_shown(day, rest):
    moment = values.Moment().parse(day + rest)
    if isinstance(moment, datetime):
        assert (moment.astimezone() <= datetime.now(UTC)) == (moment <= datetime.now(UTC))
        shown = values.age(moment)
        assert shown.endswith("ago") or shown == f"in the future ({values.local_time(moment)})"
        assert values.local_time(moment)


PATTERNS = words("*", "**", "/", "!", "#", "\\", " ", "[", "]", "a", "?", "\ufeff")


@fuzz
@given(
    st.lists(PATTERNS.filter(lambda p: not re.search("^\ufeff|[\r\n]", p)), max_size=3),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_an_exclude_file_means_the_same_however_it_was_saved(lines, ending, codec):
    patterns = parse_patterns("\n".join(lines).encode())
    assert parse_patterns(ending.join([*lines, ""]).encode(codec)) == patterns


@fuzz
@given(st.binary(max_size=12) | PATTERNS.map(str.encode))
def test_any_exclude_file_is_refused_or_can_be_matched(data):
    with suppress(UsageError):
        excluded = exclusion(parse_patterns(data))
        assert excluded is None or excluded("a/b", False) in (True, False)
