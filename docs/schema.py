"""format.schema.json, from the models."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from manifests.directory.state import Journal, Ledger
from manifests.model.manifest import FORMAT, Entry, Header
from syncer.format.frames import Chunk, Digest
from syncer.format.records import Envelope, Record
from syncer.format.stored_manifest import Root
from syncer.sessions.parcel import Label

FILE = Path(__file__).with_name("format.schema.json")


class RecordFile(Envelope):
    body: Record | str
    blake3: Digest


DOCUMENTS = {
    "RecordFile": RecordFile,
    "Record": Record,
    "Root": Root,
    "EntryLine": list[Entry],
    "ChunkLine": list[Chunk],
    "Header": Header,
    "Entry": Entry,
    "Ledger": Ledger,
    "Journal": Journal,
    "Label": Label,
}


def _without_prose(schema: Any) -> Any:
    """Titles and docstrings speak of the code; format.md says what the fields mean."""
    if isinstance(schema, list):
        return [_without_prose(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_prose(value)
        for key, value in schema.items()
        if not (key in ("title", "description") and isinstance(value, str))
    }


def render() -> str:
    named, shared = TypeAdapter.json_schemas(
        [(name, "validation", TypeAdapter(shape)) for name, shape in DOCUMENTS.items()]
    )
    definitions = {name: schema for (name, _), schema in named.items()} | shared["$defs"]
    schema = {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": f"runsync format {FORMAT}",
        "description": "The documents of a store, an export and .runsync/. format.md places them.",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in DOCUMENTS],
        "$defs": _without_prose(definitions),
    }
    return json.dumps(schema, indent=2, sort_keys=True) + "\n"
