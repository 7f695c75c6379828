"""Read values from an agent's JSON or rows. A value of the wrong type becomes an empty one."""

import json
import os
import re
from contextlib import suppress
from typing import Any, NoReturn

from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView


def load_json(view: RunView, path: str, shape: type, findings: list[Finding]) -> Any:
    """The document if it is there and a `shape`; else None, with a finding if it is bad."""
    if not view.has_file(path):
        return None
    try:
        document = view.json(path)
    except ValueError as error:
        findings.append(finding("json-invalid", f"is not valid JSON: {error}", path))
        return None
    if not isinstance(document, shape):
        expected = "an array" if shape is list else "an object"
        findings.append(finding("json-invalid", f"does not hold {expected}", path))
        return None
    return document


def refuse_constant(name: str) -> NoReturn:
    """For `parse_constant`: NaN and Infinity are JSON only to Python."""
    raise ValueError(name)


def json_has_text(document: object, text: str) -> bool:
    """Whether a string value of a JSON document has `text` in any case."""
    pending, folded = [], text.casefold()
    with suppress(ValueError, RecursionError):
        pending.append(json.loads(as_text(document)))
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif folded in as_text(value).casefold():
            return True
    return False


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def dicts_in(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_path(value: object) -> str:
    """An absolute path that the system calls will take, or ""."""
    text = as_text(value)
    if not text.startswith("/") or "\0" in text:
        return ""
    try:
        os.fsencode(text)
    except UnicodeError:
        return ""
    return text


def as_project(value: object) -> str:
    """Like `as_path`, but also takes a Windows path, which only --map can make usable here."""
    text = as_text(value)
    is_windows = re.match(r"[A-Za-z]:[\\/]|\\\\", text) and as_path(f"/{text}")
    return text if is_windows else as_path(text)


def as_count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**63 else 0
