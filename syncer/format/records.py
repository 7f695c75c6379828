"""The records of a run's log, and their bytes."""

import base64
import json
from bisect import bisect_right
from collections.abc import Iterable
from datetime import datetime
from itertools import pairwise
from operator import itemgetter
from typing import Annotated, Literal, NamedTuple, Self

from blake3 import blake3
from pydantic import AfterValidator, Field, model_validator

from manifests.base.documents import Model, StoredDict, StoredList, Text
from manifests.base.errors import UsageError
from manifests.base.findings import Fact, Finding, Verdict
from manifests.model.encoding import check_facts, parse, require_known_format
from manifests.model.manifest import FORMAT, Size, Time
from syncer.format.cipher import Cipher, WrappedKey
from syncer.format.frames import Chunk, Digest, PackInfo, PackName

MAX_RECORD_SIZE = 16 * 2**20
MAX_ENVELOPE_SIZE = 2**16
MAX_RECORD_NUMBER = 10**12 - 1
MAX_SNAPSHOTS = 5_000_000
ENCRYPTION, ASIDE = "aes-256-gcm", "aside"
_FEATURES = (ENCRYPTION, ASIDE)

Number = Annotated[int, Field(ge=1, le=MAX_RECORD_NUMBER)]
RandomId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Ranges = StoredList[tuple[Number, Number]]
Count = Annotated[int, Field(ge=0, le=MAX_RECORD_NUMBER)]
# Orders jobs by their start: the record that a job began with, or 0 and its ticket; then its id.
Rank = tuple[Count, Count, RandomId]
AsideReason = Literal["overtaken", "not-resumable"]
JobStatus = Literal["running", "finished", "failed", "detached"]
RecordKind = Literal["snapshot", "aside", "prune", "scrub"]


def _in_every_zone(moment: datetime) -> datetime:
    if not datetime.min.year < moment.year < datetime.max.year:
        raise ValueError("it cannot be shown in every time zone")
    return moment


Created = Annotated[Time, AfterValidator(_in_every_zone)]


class Lineage(Model):
    """From record `since` on, every snapshot is an ancestor unless it is in `overridden`."""

    since: Number
    overridden: Ranges = []


class Job(Model):
    """The `runsync run` that owns the run. `record` is the last one in which it said so."""

    rank: Rank
    record: Count
    state: JobStatus
    host: Text
    started: Created
    updated: Created


class Span(NamedTuple):
    """Records of a copy's source. Each has a number in the copy that is higher by `shift`."""

    first: Number
    last: Number
    shift: Count


class Snapshot(Model):
    """`root` locates the manifest. `packs` adds those still uploading when the root was built."""

    number: Number
    record: Number
    id: RandomId
    created: Created
    host: Text
    name: Text
    agent: Text
    verdict: Verdict
    reasons: StoredList[Finding]
    finished: bool
    facts: StoredDict[str, Fact]
    files: Size
    size: Size
    root: StoredList[Chunk]
    packs: StoredDict[PackName, PackInfo]
    lineage: Lineage | None = None
    job: Rank | None = None
    aside: AsideReason | None = None


class Record(Model):
    """Repeats all the state that the next writer needs. Ranges are inclusive record numbers."""

    number: Number
    id: RandomId
    parents: StoredList[Digest]
    kind: RecordKind
    created: Created
    newest: Snapshot
    resumable: Snapshot | None
    kept: Ranges
    damaged: Ranges = []
    damaged_packs: StoredList[PackName] = []
    condemned: StoredList[PackName] = []
    job: Job | None = None
    aside: Snapshot | None = None
    last_snapshot: Count = 0
    next_number: Number | None = None
    awaited: StoredList[Span] = []

    @property
    def snapshot(self) -> Snapshot | None:
        """The one that this record commits."""
        return self.newest if self.kind == "snapshot" else self.aside

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not all(_are_possible(ranges, self.number) for ranges in (self.kept, self.damaged)):
            raise ValueError("its ranges are impossible")
        newest, resumable = self.newest, self.resumable
        is_its_own = newest.record == self.number
        if is_its_own != (self.kind == "snapshot") or not within(self.kept, newest.record):
            raise ValueError("its newest snapshot is out of place")
        if resumable and (resumable.record > newest.record or resumable.verdict != "resumable"):
            raise ValueError("its resumable snapshot is out of place")
        if newest.aside or (resumable and resumable.aside) or not self._is_aside_in_place():
            raise ValueError("a snapshot that is stored aside is out of place")
        if self.last_snapshot > self.number or (self.job and self.job.record > self.number):
            raise ValueError("it speaks of later records")
        for snapshot in filter(None, (newest, resumable, self.aside)):
            if snapshot.number > snapshot.record:
                raise ValueError("it counts more snapshots than records")
            check_facts(snapshot.facts)
        return self

    def _is_aside_in_place(self) -> bool:
        if self.aside is None:
            return self.kind != "aside"
        is_its_own = self.aside.record == self.number and within(self.kept, self.number)
        return self.kind == "aside" and is_its_own and self.aside.aside is not None


class Envelope(Model):
    """The first line of a record, up to its `body`."""

    format: int = FORMAT
    requires: StoredList[str] = []
    key: WrappedKey | None = None


def _are_possible(ranges: Ranges, highest: int) -> bool:
    return (
        all(first <= last <= highest for first, last in ranges)
        and all(lower[1] < upper[0] for lower, upper in pairwise(ranges))
        and count_in(ranges) <= MAX_SNAPSHOTS
    )


def count_in(ranges: Ranges) -> int:
    return sum(last - first + 1 for first, last in ranges)


def to_ranges(numbers: Iterable[int]) -> Ranges:
    return union((number, number) for number in numbers)


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: Ranges = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return joined


def intersection(one: Ranges, other: Ranges) -> Ranges:
    """Both arguments must be sorted and free of overlaps, as they are in a record."""
    common: Ranges = []
    reached = 0
    for first, last in sorted([*one, *other]):
        if first <= reached:
            common.append((first, min(last, reached)))
        reached = max(reached, last)
    return common


def without(ranges: Ranges, others: Ranges) -> Ranges:
    ends = [0, *(number for each in others for number in each), MAX_RECORD_NUMBER + 1]
    gaps = zip(ends[::2], ends[1::2], strict=True)
    return intersection(ranges, [(low + 1, high - 1) for low, high in gaps if low + 1 < high])


def within(ranges: Ranges, number: int) -> bool:
    """The ranges must be sorted and free of overlaps."""
    after = bisect_right(ranges, number, key=itemgetter(0))
    return after > 0 and number <= ranges[after - 1][1]


def encode_record(record: Record, cipher: Cipher) -> bytes:
    """One JSON object on three lines: the envelope, the body, and the hash of those two."""
    requires = [ENCRYPTION] * bool(cipher.key) + [ASIDE] * bool(record.aside)
    envelope = Envelope(requires=requires, key=cipher.key)
    first = envelope.model_dump_json(exclude_none=True).encode()[:-1] + b',"body":\n'
    body = record.model_dump_json().encode()
    if cipher.key:
        body = b'"%s"' % base64.b64encode(cipher.seal(body, _place(record.number, first)))
    return _with_hash(first + body + b"\n")


def read_envelope(data: bytes, url: str) -> Envelope:
    """Raises ValueError for damage. Checks the hash first: damage could look like a new format."""
    lines = data.split(b"\n", 2)
    if len(lines) != 3 or data != _with_hash(b"%s\n%s\n" % (lines[0], lines[1])):
        raise ValueError("it does not match its own hash")
    if len(first := lines[0] + b"null}") > MAX_ENVELOPE_SIZE:
        raise ValueError("its envelope is too long")
    require_known_format(first, url)
    requires = json.loads(first).get("requires")
    if isinstance(requires, list) and (unknown := [r for r in requires if r not in _FEATURES]):
        raise UsageError(f"{url} needs unknown feature {str(unknown[0])[:80]}", "Upgrade runsync.")
    envelope = Envelope.model_validate_json(first)
    if envelope.format != FORMAT or (ENCRYPTION in envelope.requires) != bool(envelope.key):
        raise ValueError("its envelope contradicts itself")
    return envelope


def decode_record(data: bytes, number: int, cipher: Cipher) -> Record:
    """Decrypt and parse a record whose bytes have already passed `read_envelope`."""
    first, body, _ = data.split(b"\n", 2)
    if cipher.key:
        sealed = base64.b64decode(body[1:-1], validate=True)
        body = bytes(cipher.open(sealed, _place(number, first + b"\n")))
    record = parse(Record, body)
    if record.number != number:
        raise ValueError(f"it calls itself record {record.number}")
    return record


def _with_hash(lines: bytes) -> bytes:
    return b'%s,"blake3":"%s"}\n' % (lines, blake3(lines).hexdigest().encode())


def _place(number: int, first_line: bytes) -> str:
    return f"log/{number}@{blake3(first_line).hexdigest()}"
