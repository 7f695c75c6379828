"""Whether ADK on this machine would open a session, and the command that continues it."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from manifests.agents.adk.detect import DATABASE, FOLDER
from manifests.agents.adk.store import Key
from manifests.agents.kit.detection import head_of
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.system.machine import is_read_only

_CLI_USER = "test_user"  # `adk run` knows no other
_FORCE, _DISABLE = "ADK_FORCE_LOCAL_STORAGE", "ADK_DISABLE_LOCAL_STORAGE"
_HOSTED = ("K_SERVICE", "KUBERNETES_SERVICE_HOST")
_NAMES_APP = re.compile(rb"\bApp\s*\(|\bapp_name\s*=")
_CODE_SIZE = 2**20
_CLOCK_SLACK_SECONDS = 60


def is_default_store(database: Path) -> bool:
    return (database.parent.name, database.name) == (FOLDER, DATABASE)


def check_store(database: Path, path: str) -> Iterator[Finding]:
    places, is_default = [database, database.parent], is_default_store(database)
    # ADK keeps sessions in memory if it cannot write to the folder that holds the agents.
    places += database.parents[2:3] if is_default else ()
    if place := next(filter(is_read_only, places), None):
        yield finding("not-writable", f"{place} is read-only for this user", path)
    if is_default and (variable := _storage_switch(database.parent.parent)):
        message = f"{variable} is set, so ADK would ignore this file and start afresh"
        remedy = f"Unset {_DISABLE}." if variable == _DISABLE else f"Set {_FORCE}=1."
        yield finding("storage-off", message, path, remedy=remedy)


def check_name(database: Path, app: str, path: str) -> Iterator[Finding]:
    """ADK files sessions under the name of the agent's folder, unless its code gives another."""
    agent = database.parent.parent
    if not is_default_store(database) or agent.name == app.rpartition(".")[2]:
        return
    code = [head_of(file, _CODE_SIZE) for file in agent.glob("*.py")]
    if any(map(_NAMES_APP.search, code)):
        return
    message = f"the session belongs to the app {app}, so in {agent.name} ADK would start afresh"
    remedy = f"Rename the agent's folder to {command(app)}, or pull into a folder of that name."
    found = finding("transcript-misplaced", message, path, remedy=remedy)
    yield found if _is_agent(agent) else found.as_warning()


def check_clock(updated: int, path: str) -> Iterator[Finding]:
    if updated > time.time() + _CLOCK_SLACK_SECONDS:
        message = "has events later than this machine's clock, so new turns would sort before them"
        remedy = "Correct the clock, or wait until it has passed them."
        yield finding("session-inconsistent", message, path, remedy=remedy)


def resume_command(directory: Path, key: Key, *, uses_sqlalchemy: bool) -> str | None:
    """None if only the user's own program can open the database."""
    database = directory / key.path
    near = database.parent.parent if database.parent.name == FOLDER else database.parent
    if (agent := next(filter(_is_agent, (near, near / os.path.basename(key.app))), None)) is None:
        return None
    store = []
    if uses_sqlalchemy or not is_default_store(database):
        scheme = "sqlite+aiosqlite" if uses_sqlalchemy else "sqlite"
        store = [f"--session_service_uri={scheme}:///{database}"]
    if key.user != _CLI_USER:
        return command("adk", "web", *store, agent.parent)
    # Without a prompt, `adk run` ignores the id and starts a new session.
    return command("adk", "run", *store, f"--session_id={key.id}", agent, "Continue.")


def _is_agent(folder: Path) -> bool:
    return any(
        os.path.exists(folder / name) for name in ("agent.py", "root_agent.yaml", "__init__.py")
    )


def _storage_switch(agent: Path) -> str | None:
    """The environment variable that turns ADK's local storage off, if one does."""
    dotenv = next(filter(os.path.isfile, (each / ".env" for each in (agent, *agent.parents))), None)
    text = head_of(dotenv).decode(errors="replace") if dotenv else ""

    def is_on(name: str) -> bool:
        saved = re.findall(rf"""(?m)^\s*(?:export\s+)?{name}\s*=\s*["']?(\w*)""", text)
        return os.environ.get(name, saved[-1] if saved else "").lower() in ("1", "true")

    if is_on(_DISABLE):
        return _DISABLE
    return None if is_on(_FORCE) else next(filter(os.environ.get, _HOSTED), None)
