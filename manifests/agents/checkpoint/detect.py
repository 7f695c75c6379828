"""Detect a scan that is kept in a top-level checkpoint file."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from manifests.contract.agent import AgentSpec
from manifests.sqlite.header import read_head

HEAD_SIZE = 2**20
_KEYS = (b'"scan_config"', b'"agent_state"')
# Later releases of the same scanner keep their state here, and ignore an old checkpoint file.
_NEWER_STATE = (".state/agents.json", ".state/agents.db")


def is_checkpoint(directory: Path, paths: Collection[str]) -> bool:
    if any(path in paths for path in _NEWER_STATE):
        return False
    for path in filter(is_named_like_checkpoint, paths):
        file = directory / path
        with suppress(OSError):
            if file.is_file() and could_be_checkpoint(read_head(file, HEAD_SIZE)):
                return True
    return False


def is_named_like_checkpoint(path: str) -> bool:
    return path.endswith(".json") and "/" not in path and "checkpoint" in path.lower()


def could_be_checkpoint(head: bytes) -> bool:
    """Other programs use such names too, so the file must have the keys or be broken JSON."""
    if any(key in head.replace(b"\0", b"") for key in _KEYS):
        return True
    if len(head) == HEAD_SIZE:
        return not head.strip(b"\0")
    try:
        json.loads(head)
    except json.JSONDecodeError as error:
        return error.msg != "Extra data"  # extra data means JSON Lines, from another program
    except (ValueError, RecursionError):
        return True
    return False


SPEC = AgentSpec("Checkpoint", is_checkpoint, nested_markers=("checkpoint.json",))
