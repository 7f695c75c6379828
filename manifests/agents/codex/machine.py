"""What a resume of Codex needs from this machine: its index, settings and projects."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from manifests.agents.codex.index import (
    Row,
    as_recorded,
    index_in,
    last_used_index,
    read_rows,
    rollout_of,
)
from manifests.agents.codex.rollout import Name
from manifests.agents.kit.detection import head_of, matches
from manifests.agents.kit.home import check_writable, needs_pull
from manifests.agents.kit.json_values import as_dict, as_path, as_text
from manifests.base.findings import Finding, finding
from manifests.base.text import as_fact, command
from manifests.contract.view import RunView
from manifests.model.manifest import Header

CONFIG = "config.toml"
INSTALLATION_ID = "installation_id"
_BUILT_IN_PROVIDERS = ("openai", "ollama", "lmstudio", "amazon-bedrock", "amazon-bedrock-runtime")
_SYSTEM_SETTINGS = Path("/etc/codex")
_MAX_SETTINGS_SIZE = 2**24


def check_machine(
    view: RunView, header: Header, located: Mapping[str, list[str]]
) -> Iterator[Finding]:
    """`located` has each thread's files, with the newest segment first."""
    try:
        settings = _load_settings(view, CONFIG)
    except ValueError:
        yield _invalid_settings()
        return
    yield from _check_installation_id(view.directory)

    judged, folder = last_used_index(view), _database_folder(view, settings or {})
    if folder is None:
        message = "CODEX_SQLITE_HOME or sqlite_home puts Codex's index outside this run"
        yield finding("session-unchecked", message)
    used = judged if folder is None else index_in(view, folder)
    judged_rows = read_rows(view, judged) or {}
    rows = judged_rows if used == judged else read_rows(view, used) or {}
    for thread, paths in located.items():
        head = rollout_of(judged_rows[thread], paths) if thread in judged_rows else paths[0]
        if head:
            yield from check_writable(view, head, thread)
        if head and thread in rows:
            yield from _check_row(view, thread, rows[thread], head)
    yield from _check_projects(view, header)
    if view.has_folder("sessions") or view.has_folder("archived_sessions"):
        yield from _check_providers(view, header, settings)


def _invalid_settings() -> Finding:
    return finding("settings-invalid", "is not valid TOML, so Codex does not start", CONFIG)


def _check_installation_id(home: Path) -> Iterator[Finding]:
    try:
        head_of(home / INSTALLATION_ID).decode()
    except UnicodeError:
        message, remedy = "is not text, so Codex does not start", "Delete it; Codex makes another."
        yield finding("settings-invalid", message, INSTALLATION_ID, remedy=remedy)


def provider_mark(thread: str, provider: str) -> str:
    """The key in `marks` that records a thread's model provider, unless Codex has it built in."""
    return "" if provider in _BUILT_IN_PROVIDERS else f"provider:{thread}:{provider}"


def _load_settings(view: RunView, path: str) -> dict[str, Any] | None:
    """Settings may hold keys and be excluded from the run, but Codex still reads them here."""
    if view.has_file(path):
        return _parse_settings(view.read(path))
    file = view.directory / path
    return _parse_settings(head_of(file, _MAX_SETTINGS_SIZE)) if file.is_file() else None


def settings_of(home: Path) -> dict[str, Any] | None:
    """None if there are none, or if they are not valid."""
    with suppress(ValueError):
        if (file := home / CONFIG).is_file():
            return _parse_settings(head_of(file, _MAX_SETTINGS_SIZE))
    return None


def _parse_settings(data: bytes) -> dict[str, Any]:
    import tomli  # Codex reads TOML 1.1, and tomllib only 1.0

    return tomli.loads(data.decode("utf-8-sig"))


def _database_folder(view: RunView, settings: dict[str, Any]) -> str | None:
    """Where Codex looks for its databases, as a prefix of the run's paths; None if outside it."""
    setting = as_text(settings.get("sqlite_home")) or os.environ.get("CODEX_SQLITE_HOME")
    if not setting:
        return ""
    folder = view.inside(str(view.directory / os.path.expanduser(setting)))
    return folder and f"{folder}/"


def _check_row(view: RunView, thread: str, row: Row, head: str) -> Iterator[Finding]:
    file = os.path.realpath(as_recorded(view, head, row))
    if os.path.realpath(row.rollout_path or "/") == file:
        return
    message = f"is not the file that the index sends Codex to, {row.rollout_path or 'none'}"
    if os.path.realpath(view.path_map(row.rollout_path) or "/") == file:
        yield needs_pull(message, head, thread)
        return
    remedy = "Push this home and pull it, which rewrites the index."
    if Name.of(row.rollout_path).segment != Name.of(head).segment:
        remedy = "Set CODEX_SQLITE_HOME to the folder of the index that Codex used last."
    yield finding("transcript-misplaced", message, head, session=thread, remedy=remedy)


def _check_projects(view: RunView, header: Header) -> Iterator[Finding]:
    """Only a warning, because the thread resumes. One for each project, on its newest thread."""
    seen = set()
    for session in header.sessions:
        recorded = as_path(header.workdirs.get(session.id))
        if recorded and recorded not in seen and not os.path.isdir(cwd := view.path_map(recorded)):
            message = f"the project {cwd} is not on this machine, so shell commands will fail"
            remedy = f"Put it there, or pull with {command('--map', f'{recorded}=NEW')}."
            yield finding(
                "path-missing", message, session=session.id, remedy=remedy, severity="warns"
            )
        seen.add(recorded)


def _check_providers(
    view: RunView, header: Header, settings: dict[str, Any] | None
) -> Iterator[Finding]:
    needed = [mark.split(":", 2)[1:] for mark in header.marks if matches("provider:.*:.*", mark)]
    if not needed:
        return
    profiles = []
    for profile in view.files(r"[^/]+\.config\.toml"):
        with suppress(ValueError):
            profiles.append(_load_settings(view, profile))
    yield from _missing_providers(needed, settings, profiles)


def check_arrival(home: Path, thread: str, provider: str) -> Iterator[Finding]:
    """What a thread that is imported needs of the settings in `home`."""
    if (settings := settings_of(home)) is None and (home / CONFIG).is_file():
        yield _invalid_settings()
        return
    yield from _check_installation_id(home)
    if not (provider and provider_mark(thread, provider)):
        return
    profiles: list[dict[str, Any] | None] = []
    for file in home.glob("*.config.toml"):
        with suppress(ValueError):
            profiles.append(_parse_settings(head_of(file, _MAX_SETTINGS_SIZE)))
    yield from _missing_providers([[thread, provider]], settings, profiles)


def _missing_providers(
    needed: list[list[str]], settings: dict[str, Any] | None, profiles: list[dict[str, Any] | None]
) -> Iterator[Finding]:
    layers = [settings, *profiles]
    for file in _SYSTEM_SETTINGS.glob("*.toml"):
        with suppress(ValueError):
            layers.append(_parse_settings(head_of(file, _MAX_SETTINGS_SIZE)))
    configured = {name for each in layers for name in as_dict(as_dict(each).get("model_providers"))}
    missing = [(thread, provider) for thread, provider in needed if provider not in configured]
    if settings is None:
        # A user with no settings at all passes them on the command line.
        for provider in sorted({provider for _, provider in missing}):
            message = f"no settings here define the model provider {as_fact(provider, 60)}"
            remedy = f"Define it in {CONFIG}, or with `codex -c`."
            yield finding("provider-missing", message, remedy=remedy, severity="warns")
        return
    for thread, provider in missing:
        message = f"does not define the thread's model provider, {as_fact(provider, 60)}"
        yield finding("provider-missing", message, CONFIG, session=thread)
