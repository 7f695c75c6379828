"""Every stored list and dict stops at its first bad item, which bounds the memory for errors."""

import json

import pytest
from pydantic import TypeAdapter, ValidationError

from manifests.directory.state import Journal, Ledger, Settings
from manifests.model.encoding import entries_from_json, parse
from manifests.model.manifest import Entry, Header
from syncer.format.frames import Chunk
from syncer.format.records import Envelope, Record
from syncer.format.stored_manifest import Root, chunk_list

STORED = [Header, Entry, Ledger, Settings, Journal, Envelope, Record, Root, Chunk]


def unbounded_collections(schema, place=""):
    if isinstance(schema, list | tuple):
        schema = dict(enumerate(schema))
    if not isinstance(schema, dict):
        return
    is_collection = schema.get("type") in ("list", "dict", "set", "frozenset")
    if (is_collection or "variadic_item_index" in schema) and not schema.get("fail_fast"):
        yield place
    for key, inner in schema.items():
        yield from unbounded_collections(inner, f"{place}/{key}")


def core_schema(shape):
    adapter = TypeAdapter(shape)
    adapter.rebuild()
    return adapter.core_schema


@pytest.mark.parametrize("shape", STORED, ids=lambda shape: shape.__name__)
def test_no_stored_collection_is_missed(shape):
    assert core_schema(shape)["type"]
    assert list(unbounded_collections(core_schema(shape))) == []


def test_the_search_finds_a_plain_collection_inside_a_union():
    assert len(list(unbounded_collections(core_schema(int | dict[str, list[int]])))) == 2


@pytest.mark.parametrize(
    ("read", "document"),
    [
        (entries_from_json, lambda size: [None] * size),
        (lambda data: chunk_list().validate_json(data), lambda size: [None] * size),
        (lambda data: parse(Header, data), lambda size: {"findings": [{}] * size}),
        (lambda data: parse(Header, data), lambda size: {"facts": {"a": [None] * size}}),
        (lambda data: parse(Root, data), lambda size: {"files": dict.fromkeys(range(size))}),
        (lambda data: parse(Journal, data), lambda size: {"states": {"a": [None] * size}}),
    ],
)
def test_many_bad_items_give_no_more_errors_than_one(read, document):
    def errors(size):
        with pytest.raises(ValidationError) as raised:
            read(json.dumps(document(size)).encode())
        return raised.value.error_count()

    assert errors(1000) == errors(1)
