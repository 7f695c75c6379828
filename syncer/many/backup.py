"""Push every run under a folder, and pull every run under a prefix."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from manifests.agents import table
from manifests.base.errors import NotFoundError, NotResumableError, UnavailableError, UsageError
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.directory.run import Run, RunOptions
from manifests.model.paths import is_plain_relative, parents_of
from manifests.system.claims import refuse_if_claimed
from syncer.many.fleet import DEEPEST_NAME, RunsResult, for_each, remote_at, require_runs
from syncer.pull.pull import PullRequest, PullResult, pull
from syncer.push.plan import PushRequest
from syncer.push.push import PushResult, push
from syncer.repository.keys import Keyring, WrongPasswordError
from syncer.repository.log import is_run
from syncer.repository.nesting import refuse_overlap
from syncer.repository.pack_writer import Budget
from syncer.repository.remote import Remote
from syncer.repository.repository import open_repository
from syncer.stores.address import Address
from syncer.stores.options import StoreOptions
from syncer.stores.store import Store

_RUNS_AT_ONCE = 4
_RUNS_TRIED_FOR_A_KEY = 8


def local_runs(root: Path, pattern: str, store: Address) -> tuple[list[str], set[str]]:
    """The names of the runs, and which of them are unreadable folders that may hide runs."""
    if not is_plain_relative(pattern := pattern.removeprefix("./").rstrip("/")):
        raise UsageError(f"The pattern {pattern} is not below ROOT", "Give one such as '*/.crush'.")
    markers = (marker for _, spec in table.specs() for marker in spec.run_markers)
    if pattern == "*" and any(os.path.exists(root / marker) for marker in markers):
        raise UsageError(
            f"{root} is one run, and a backup of its subfolders would miss its history",
            f"Name the folder that holds it, or use {command('runsync', 'push', root, 'URL')}",
        )
    os.listdir(root)  # glob would take an unreadable folder for an empty one
    names = {name for name in _folders(root, pattern) if not _is_only_store(root / name, store)}
    unreadable, parts = set(), pattern.split("/")
    for depth, part in enumerate(parts):
        # glob silently skips the folders that it has no permission to enter.
        needed = os.X_OK | (os.R_OK if glob.escape(part) != part else 0)
        above = _folders(root, "/".join(parts[: depth + (part == "**")]))
        unreadable |= {name for name in above if not os.access(root / name, needed)} - names
    if not (found := names | unreadable):
        raise NotFoundError(
            f"No folder in {root} matches {pattern}",
            "Check ROOT and --glob, and that it is mounted.",
        )
    return sorted(name for name in found if found.isdisjoint(parents_of(name))), unreadable


def _folders(root: Path, pattern: str) -> set[str]:
    found = {name.rstrip("/") for name in glob.glob(pattern, root_dir=root, recursive=True)}
    return {name for name in found - {"", "lost+found"} if os.path.isdir(root / name)}


def _is_only_store(folder: Path, store: Address) -> bool:
    """If the folder has files of its own beside the store, it is a run and must be reported."""
    folder, place = folder.resolve(), Path(store.path)
    if store.service or not place.is_relative_to(folder):
        return False
    return folder == place or all(child.is_dir() for child in folder.iterdir())


def backup(
    root: Path,
    prefix: Address,
    pattern: str,
    options: RunOptions,
    store: StoreOptions,
    request: PushRequest,
    meter: Meter,
) -> RunsResult[PushResult]:
    (names, unreadable), keyring = local_runs(root, pattern, prefix), Keyring(store)
    # This first request also makes an unreachable store fail once, rather than once per run.
    if is_run(Store(prefix, store)):
        raise UsageError(
            f"{prefix} is one run, and a backup needs a prefix",
            f"Choose another URL, or use {command('runsync', 'push', 'DIR', prefix)}",
        )
    if request.encrypt:
        keyring.require_password(str(prefix))
        _try_password(prefix, store, keyring)

    request = request._replace(budget=Budget(options.threads))

    def push_one(remote: Remote, name: str) -> PushResult:
        if name in unreadable:
            raise UnavailableError(
                f"{root / name} cannot be read, and may hold a run",
                "Fix its permissions, or narrow --glob.",
            )
        if name.count("/") >= DEEPEST_NAME:
            raise UsageError(
                f"{name} is over {DEEPEST_NAME} folders deep, where `restore` would not find it",
                "Give a ROOT that is nearer to it.",
            )
        run = Run.existing(root / name, options, meter.notices_only())
        run.remembered.update(remote.store.settings())
        # Beside encrypted runs, a new run is encrypted even if --encrypt was forgotten.
        if keyring.is_given and not request.encrypt and not is_run(remote.store):
            return push(
                run, remote, request._replace(encrypt=_try_password(prefix, store, keyring))
            )
        return push(run, remote, request)

    at_once = min(options.jobs or _RUNS_AT_ONCE, _RUNS_AT_ONCE)
    return for_each(push_one, prefix, names, store, meter, at_once=at_once, keyring=keyring)


def _try_password(prefix: Address, store: StoreOptions, keyring: Keyring) -> bool:
    """Whether the password opens a stored run. Raises if it is wrong for all that were tried."""
    wrong = None
    level = [""]
    for _ in range(_RUNS_TRIED_FOR_A_KEY):
        if not level:
            break
        with suppress(UsageError):
            remote = remote_at(prefix, name := level.pop(), store, keyring)
            try:
                repository = open_repository(remote)
            except WrongPasswordError as error:
                wrong = error
                continue
            if repository.is_encrypted:
                return True
            if not repository.head.number:
                level += [f"{name}/{c}".strip("/") for c in remote.store.children() if c[-1] == "/"]
    if wrong is not None:
        raise wrong
    return False


def restore_all(
    prefix: Address,
    root: Path,
    pattern: str | None,
    options: RunOptions,
    store: StoreOptions,
    request: PullRequest,
    meter: Meter,
) -> RunsResult[PullResult]:
    names = require_runs(prefix, store)
    if names == [""]:
        raise UsageError(
            f"{prefix} is one run, not a prefix", f"Use {command('runsync', 'pull', prefix, root)}"
        )
    if pattern is not None and not Path(pattern).parts:
        raise UsageError("--glob is empty", "Give a pattern, or drop it.")
    if pattern is not None:
        names = [name for name in names if _fits(name.split("/"), Path(pattern).parts)]
    if not names:
        raise NotFoundError(f"No run under {prefix} matches {pattern}", "Check --glob.")

    def pull_one(remote: Remote, name: str) -> PullResult:
        if not is_plain_relative(name) or any((root / p).is_symlink() for p in parents_of(name)):
            raise NotResumableError(
                f"The name {name} would lead out of {root}", "Pull it by itself."
            )
        run = Run((root / name).resolve(), options, meter.notices_only())
        refuse_overlap(run.directory, remote.store.address)
        refuse_if_claimed(run.directory)
        run.remembered.update(remote.store.settings())
        return pull(run, remote, request)

    at_once = min(options.jobs or _RUNS_AT_ONCE, _RUNS_AT_ONCE)
    return for_each(pull_one, prefix, names, store, meter, at_once=at_once)


def _fits(name: Sequence[str], pattern: Sequence[str]) -> bool:
    """Matches one path component at a time, as the glob of `backup` does."""
    if pattern and pattern[0] == "**":
        return any(_fits(name[skip:], pattern[1:]) for skip in range(len(name) + 1))
    if not (name and pattern):
        return not (name or pattern)
    return fnmatchcase(name[0], pattern[0]) and _fits(name[1:], pattern[1:])
