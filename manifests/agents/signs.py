"""What each agent is recognised by. Any one sign is enough: the others may be what was lost.

Every command on a new run asks these, so they load none of the agents' rules, and compile a
pattern only when some path could match it.
"""

import json
import os
import re
import sqlite3
from collections.abc import Collection, Container
from contextlib import suppress
from pathlib import Path

from manifests.model.paths import SIDECARS
from manifests.sqlite.header import read_head
from manifests.sqlite.health import column_names, table_names

STRIX_RECORD = "run.json"
STRIX_GRAPH = ".state/agents.json"
STRIX_DATABASE = ".state/agents.db"
_STRIX_FILES = (STRIX_GRAPH, STRIX_DATABASE, "strix.log", "penetration_test_report.md")


def is_strix(directory: Path, paths: Collection[str]) -> bool:
    if any(sign in paths for sign in _STRIX_FILES):
        return True
    return STRIX_RECORD in paths and b'"targets_info"' in _head(directory / STRIX_RECORD)


CHECKPOINT_HEAD_SIZE = 2**20
_CHECKPOINT_KEYS = (b'"scan_config"', b'"agent_state"')


def is_checkpoint(directory: Path, paths: Collection[str]) -> bool:
    if STRIX_GRAPH in paths or STRIX_DATABASE in paths:
        return False
    for path in filter(is_named_like_checkpoint, paths):
        file = directory / path
        with suppress(OSError):
            if file.is_file() and could_be_checkpoint(read_head(file, CHECKPOINT_HEAD_SIZE)):
                return True
    return False


def is_named_like_checkpoint(path: str) -> bool:
    return path.endswith(".json") and "/" not in path and "checkpoint" in path.lower()


def could_be_checkpoint(head: bytes) -> bool:
    """It has the keys, or is too damaged to show them. Other programs use the name too."""
    if any(key in head.replace(b"\0", b"") for key in _CHECKPOINT_KEYS):
        return True
    if len(head) == CHECKPOINT_HEAD_SIZE:
        return not head.strip(b"\0")
    try:
        json.loads(head)
    except json.JSONDecodeError as error:
        return error.msg != "Extra data"  # that would be JSON lines
    except (ValueError, RecursionError):
        return True
    return False


ARCHON_DATABASE = "archon.db"
ARCHON_DATABASE_FILES = tuple(ARCHON_DATABASE + end for end in ("", *SIDECARS))
ARCHON_ARTIFACTS = r"workspaces/[^/]+/[^/]+/artifacts/runs/[^/]+"
ARCHON_SOURCE = "workflow-source"


def is_archon(directory: Path, paths: Collection[str]) -> bool:
    if any(name in paths for name in ARCHON_DATABASE_FILES):
        return True
    return "workspaces" in paths and any(map(is_archon_source, paths))


def is_archon_source(path: str) -> bool:
    return f"/{ARCHON_SOURCE}/" in path and _matches(f"{ARCHON_ARTIFACTS}/{ARCHON_SOURCE}/.*", path)


CRUSH_FOLDER = ".crush"
CRUSH_DATABASE = "crush.db"
CRUSH_LOCK = "crush.lock"
_CRUSH_FILES = (CRUSH_DATABASE, "crush.db-wal", "crush.db-shm", "logs/crush.log", CRUSH_LOCK)


def is_crush(directory: Path, paths: Collection[str]) -> bool:
    in_project = (f"{CRUSH_FOLDER}/{sign}" in paths for sign in _CRUSH_FILES)
    return is_crush_folder(directory, paths) or any(in_project)


def is_crush_folder(directory: Path, paths: Container[str]) -> bool:
    return directory.name == CRUSH_FOLDER or any(sign in paths for sign in _CRUSH_FILES)


UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
# A home is the variable that sets it, and its default below the user's.
CLAUDE_HOME = ("CLAUDE_CONFIG_DIR", ".claude")
CLAUDE_FOLDER = r"(?:projects/[^/]+|-[^/]*)"
CLAUDE_NAME = rf"(?P<id>{UUID})\.jsonl"
CODEX_HOME = ("CODEX_HOME", ".codex")
CODEX_INDEX = r"state_\d{1,9}\.sqlite"
CODEX_NAME = rf"rollout-[\dT-]+-(?P<id>{UUID})\.jsonl(?:\.zst)?"
PI_HOME = ("PI_CODING_AGENT_DIR", ".pi/agent")
PI_FOLDER = r"(?:(?:agent/)?sessions/)?--[^/]*--"
PI_NAME = r"\d{4}-\d\d-\d\dT[\d-]+Z_(?P<id>[^/]+)\.jsonl"

_BESIDE_CLAUDE_SESSIONS = rf".*\.jsonl|{UUID}|memory|sessions-index\.json"
_BESIDE_CODEX_INDEX = r"(?:thread_history|logs|goals|memories|queue)_\d+\.sqlite"


def provider_home(variable: str, default: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(os.environ.get(variable) or f"~/{default}")))


def is_claude_code(directory: Path, paths: Collection[str]) -> bool:
    named = _transcripts(paths, CLAUDE_FOLDER, CLAUDE_NAME)
    if directory == provider_home(*CLAUDE_HOME) or _are_in_store(directory, named, "projects"):
        return True
    # Other programs name their logs after a UUID too.
    return _fill_folder(named, paths, _BESIDE_CLAUDE_SESSIONS) and any(
        b'"parentUuid"' in _head(directory / path) for path in named[:20]
    )


def is_pi(directory: Path, paths: Collection[str]) -> bool:
    if provider_home(*PI_HOME) in (directory, directory / "agent"):
        return True
    named = _transcripts(paths, PI_FOLDER, PI_NAME)
    return _are_in_store(directory, named, "sessions") or _fill_folder(named, paths, r".*\.jsonl")


def is_codex(directory: Path, paths: Collection[str]) -> bool:
    if directory == provider_home(*CODEX_HOME):
        return True
    databases = [path for path in paths if path.endswith(".sqlite")]
    if all(any(_matches(n, p) for p in databases) for n in (CODEX_INDEX, _BESIDE_CODEX_INDEX)):
        return True
    return _fill_folder(list(filter(is_codex_rollout, paths)), paths, CODEX_NAME)


def is_codex_rollout(path: str) -> bool:
    folder = r"(?:(?:archived_)?sessions/)?(?:\d+/){0,3}"
    return "rollout-" in path and _matches(folder + CODEX_NAME, path)


def _transcripts(paths: Collection[str], folder: str, name: str) -> list[str]:
    logs = (path for path in paths if path.endswith(".jsonl") and "-" in path)
    return [path for path in logs if _matches(f"(?:{folder}/)?{name}", path)]


def _are_in_store(directory: Path, transcripts: list[str], store: str) -> bool:
    folders = ((directory / path).parent for path in transcripts)
    return any(folder.parent.name == store and folder.name[:1] == "-" for folder in folders)


def _fill_folder(transcripts: list[str], paths: Collection[str], beside: str) -> bool:
    """A project that merely keeps an exported session at its top is no folder of sessions."""
    tops = (path for path in paths if "/" not in path and not path.startswith("."))
    return bool(transcripts) and (
        any("/" in path for path in transcripts) or all(_matches(beside, top) for top in tops)
    )


SDK_SESSION_COLUMNS = {"session_id", "created_at", "updated_at"}
LANGGRAPH_KEY = {"thread_id", "checkpoint_ns", "checkpoint_id"}
_SDK_MESSAGE_COLUMNS = {"id", "session_id", "message_data", "created_at"}


def has_sdk_tables(database: sqlite3.Connection) -> bool:
    has_sessions = column_names(database, "agent_sessions") == SDK_SESSION_COLUMNS
    return has_sessions or bool(sdk_message_tables(database))


def sdk_message_tables(database: sqlite3.Connection) -> list[str]:
    return [t for t in table_names(database) if column_names(database, t) >= _SDK_MESSAGE_COLUMNS]


def has_langgraph_tables(database: sqlite3.Connection) -> bool:
    return any(column_names(database, t) >= LANGGRAPH_KEY for t in ("checkpoints", "writes"))


def _matches(pattern: str, path: str) -> bool:
    return re.fullmatch(pattern, path, re.DOTALL) is not None


def _head(file: Path) -> bytes:
    with suppress(OSError):
        return read_head(file, 2**16)
    return b""
