"""Turn the API's arguments into what the other packages take."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from manifests.agents.kit.json_values import as_project
from manifests.base.errors import UsageError
from manifests.base.progress import Meter, OnProgress
from manifests.base.text import command, without_secrets
from manifests.directory.run import Run, RunOptions
from manifests.system.machine import PathMap
from syncer.stores.address import Address, is_url
from syncer.stores.options import StoreOptions

if TYPE_CHECKING:
    from syncer.repository.remote import Remote

StrPath: TypeAlias = str | os.PathLike[str]
Expect: TypeAlias = Mapping[str, str | Sequence[str]]
Moves: TypeAlias = Mapping[str, StrPath]
Seconds: TypeAlias = float | timedelta


def run_options(arguments: Mapping[str, Any]) -> RunOptions:
    """Build RunOptions from the arguments of an API function that have its fields' names."""
    given = {f.name: arguments[f.name] for f in fields(RunOptions) if f.name in arguments}
    agent, expect, moves = given.get("agent"), given.get("expect"), given.get("path_map")
    given.update(
        agent=None if agent is None else os.fspath(agent),
        exclude=_as_tuple(given.get("exclude", ())),
        accept=_as_tuple(given.get("accept", ())),
        expect={name: _as_tuple(values) for name, values in (expect or {}).items()},
        path_map=PathMap.of(_path_pair(old, new) for old, new in (moves or {}).items()),
    )
    return RunOptions(**given)


def duration(value: Seconds, name: str) -> timedelta:
    span = value if isinstance(value, timedelta) else timedelta(seconds=value)
    if span < timedelta(0):
        raise UsageError(f"{name} is negative", "Give seconds, or a timedelta.")
    return span


def local_path(directory: StrPath) -> Path:
    text = os.fspath(directory)
    if is_url(text):
        raise UsageError(
            f"{without_secrets(text)} is a URL, but a directory is expected",
            "Check the order: push DIR URL, pull URL DIR.",
        )
    if not text or "\0" in text:
        raise UsageError("The directory's name is empty or malformed", "Use . for the current one.")
    return Path(os.path.expanduser(text))


def open_run(directory: StrPath, options: RunOptions, progress: OnProgress | None) -> Run:
    run = Run.existing(local_path(directory), options, Meter(progress))
    if os.path.isdir(run.directory / "packs") and is_stored_run(run.directory):
        raise UsageError(
            f"{run.directory} is a stored run, but a run's working directory is expected",
            f"The order is push DIR URL. To check it: {command('runsync', 'verify', directory)}",
        )
    return run


def open_remote(url: StrPath, store: StoreOptions | None) -> "Remote":
    from syncer.repository.remote import Remote
    from syncer.stores.store import Store

    return Remote(Store(Address.parse(url), store or StoreOptions()))


def remote_of(run: Run, url: StrPath | None, store: StoreOptions | None) -> "Remote | None":
    """The store at `url`, or else the one that the directory remembers, with its endpoint."""
    store, settings = store or StoreOptions(), run.state.settings
    if url is None:
        if (url := settings.url) is None:
            return None
        if not (store.profile or store.endpoint_url):
            store = replace(store, profile=settings.profile, endpoint_url=settings.endpoint_url)
    remote = open_remote(url, store)
    run.remembered.update(remote.store.settings())
    return remote


def required_remote_of(
    run: Run, url: StrPath | None, store: StoreOptions | None, verb: str
) -> "Remote":
    if (remote := remote_of(run, url, store)) is None:
        known = next(iter(run.state.ledger.positions), "URL")
        raise UsageError(
            f"{run.directory} has no default URL on this machine",
            f"Name it once: {command('runsync', verb, run.directory, known)}",
        )
    return remote


def is_stored_run(target: StrPath) -> bool:
    """Whether a command that takes DIR or URL was given a store."""
    if is_url(text := os.fspath(target)):
        return True
    folder = local_path(text)
    if os.path.lexists(folder / ".runsync") or not os.path.isdir(folder / "log"):
        return False
    return any(
        name[:12].isdigit() and name.endswith(".json") for name in os.listdir(folder / "log")
    )


def _as_tuple(values: str | Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(map(str, values))


def _path_pair(old: StrPath, new: StrPath) -> tuple[str, str]:
    old = os.path.expanduser(old)
    if not as_project(old) or not os.fspath(new) or os.path.normpath(old) == "/":
        raise UsageError(
            f"Cannot map {old} to {os.fspath(new)}",
            "Give OLD=NEW, where OLD is an absolute path below / as the run recorded it.",
        )
    return os.path.normpath(old), os.path.abspath(os.path.expanduser(new))
