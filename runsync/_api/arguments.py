"""Turn the API's arguments into what the other packages take."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from manifests.agents.kit.json_values import as_project
from manifests.base.errors import UsageError
from manifests.base.progress import Meter, OnProgress
from manifests.base.text import command, from_json_text, to_json_text, without_secrets
from manifests.directory.run import Run, RunOptions
from manifests.system.machine import PathMap
from runsync._api.lookalikes import expand, expand_remembered, is_shorthand, refuse_lookalike
from syncer.stores.address import Address, is_url
from syncer.stores.options import StoreOptions

if TYPE_CHECKING:
    from syncer.repository.remote import Remote

StrPath: TypeAlias = str | os.PathLike[str]
Expect: TypeAlias = Mapping[str, str | Sequence[str]]
Moves: TypeAlias = Mapping[str, StrPath]


def run_options(arguments: Mapping[str, Any]) -> RunOptions:
    """Build RunOptions from the arguments of an API function that have its fields' names."""
    given = {f.name: arguments[f.name] for f in fields(RunOptions) if f.name in arguments}
    agent, expect, moves = given.get("agent"), given.get("expect"), given.get("path_map")
    given.update(
        agent=None if agent is None else os.fspath(agent),
        # As they will be remembered: in the C locale, an accent becomes the bytes of a file's name.
        exclude=tuple(from_json_text(to_json_text(p)) for p in _as_tuple(given.get("exclude", ()))),
        accept=_as_tuple(given.get("accept", ())),
        expect={name: _as_tuple(values) for name, values in (expect or {}).items()},
        path_map=PathMap.of(_path_pair(old, new) for old, new in (moves or {}).items()),
    )
    return RunOptions(**given)


def setting_names(take: str | Sequence[str]) -> list[str]:
    return [os.path.normpath(name) for name in _as_tuple(take)]


def local_path(directory: StrPath) -> Path:
    text = os.fspath(directory)
    if is_url(text) or is_shorthand(text):
        raise UsageError(
            f"{without_secrets(text)} is a URL, but a directory is expected",
            "Check the order: push DIR URL, pull URL DIR.",
        )
    if not text or "\0" in text:
        raise UsageError("The directory's name is empty or malformed", "Use . for the current one.")
    path = Path(os.path.expanduser(text))
    refuse_lookalike(text, lambda: os.path.isdir(path), is_store=False)
    return path


def open_run(directory: StrPath, options: RunOptions, progress: OnProgress | None) -> Run:
    run = Run.existing(local_path(directory), options, Meter(progress))
    if os.path.isdir(run.directory / "packs") and is_stored_run(run.directory):
        raise UsageError(
            f"{run.directory} is a stored run, but a run's working directory is expected",
            f"The order is push DIR URL. To check it: {command('runsync', 'verify', directory)}",
        )
    return run


def open_remote(url: StrPath, store: StoreOptions | None) -> "Remote":
    """The store at a URL, or a NAME:PATH, that the user gave."""
    url, named = expand(url)
    address, store = Address.parse(url), (store or StoreOptions()).with_named(named)

    def is_folder() -> bool:
        if not address.service:
            return os.path.isdir(address.path)
        return bool(reopen_remote(url, store).store.children(limit=1))

    refuse_lookalike(url, is_folder, is_store=True)
    return reopen_remote(url, store)


def reopen_remote(url: StrPath, store: StoreOptions | None) -> "Remote":
    """The store at a URL that `open_remote` has accepted, given that store's own options."""
    from syncer.repository.remote import Remote
    from syncer.stores.store import Store

    return Remote(Store(Address.parse(url), store or StoreOptions()))


def remote_of(run: Run, url: StrPath | None, store: StoreOptions | None) -> "Remote | None":
    """The store at `url`, or else the one that the directory remembers, with its endpoint."""
    store, settings = store or StoreOptions(), run.state.settings
    if url is None:
        if settings.url is None:
            return None
        if not (store.profile or store.endpoint_url):
            store = replace(store, profile=settings.profile, endpoint_url=settings.endpoint_url)
        place, named = expand_remembered(settings.url, settings.shorthand)
        remote = reopen_remote(place, store.with_named(named))
    else:
        remote = open_remote(url, store)
    remote.store.refuse_config_inside(run.directory)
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
    if is_url(text := os.fspath(target)) or expand(text).named:
        return True
    refuse_lookalike(text, lambda: os.path.isdir(os.path.expanduser(text)), is_store=True)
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
