"""Push every run under a folder, and pull every run under a prefix."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from manifests.base.errors import (
    NotFoundError,
    NotResumableError,
    RunsyncError,
    UnavailableError,
    UsageError,
)
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.capture.exclusions import is_database
from manifests.directory.run import Run, RunOptions
from manifests.model.paths import is_plain_relative, parents_of
from manifests.system.claims import refuse_if_claimed
from syncer.many.fleet import RunsResult, for_each, require_runs
from syncer.many.local_runs import local_runs, store_refusal
from syncer.many.neighbours import holds_encrypted_run
from syncer.pull.pull import PullRequest, PullResult, pull
from syncer.push.plan import PushRequest
from syncer.push.push import PushResult, push
from syncer.repository.log import is_run
from syncer.repository.nesting import DEEPEST_NAME, refuse_overlap
from syncer.repository.pack_writer import Budget
from syncer.repository.remote import Remote

_AT_ONCE = 4


def backup(
    root: Path,
    prefix: Remote,
    patterns: Sequence[str],
    options: RunOptions,
    request: PushRequest,
    meter: Meter,
) -> RunsResult[PushResult]:
    names, unreadable, stores, top_files = local_runs(root, patterns, prefix.store.address, meter)
    folders = {name: root / name for name in names}
    refusals: dict[str, RunsyncError] = {name: store_refusal(root / name) for name in stores}
    for name in unreadable:
        refusals[name] = UnavailableError(
            f"{root / name} cannot be read, and may hold a run",
            "Fix its permissions, or narrow --glob.",
        )
    result = push_all(folders, refusals, prefix, options, request, meter)
    databases = [name for name in top_files if is_database(Path(os.path.realpath(root / name)))]
    return result.model_copy(update={"not_stored": top_files, "databases_not_stored": databases})


def push_all(
    folders: Mapping[str, Path],
    refusals: Mapping[str, RunsyncError],
    prefix: Remote,
    options: RunOptions,
    request: PushRequest,
    meter: Meter,
) -> RunsResult[PushResult]:
    """Push each folder to its name below `prefix`, but report those in `refusals` as failed."""
    for folder in folders.values():
        prefix.store.refuse_config_inside(folder)
    # This first request also makes an unreachable store fail once, rather than once per run.
    if is_run(prefix.store):
        raise UsageError(
            f"{prefix.url} is one run, and a backup needs a prefix",
            "Choose another URL, or use "
            f"{command('runsync', 'push', 'DIR', prefix.store.as_typed)}",
        )
    request = request._replace(encrypt=request.encrypt or prefix.store.options.must_encrypt)
    if request.encrypt:
        prefix.keyring.require_password(prefix.url)
        holds_encrypted_run(prefix)

    at_once = min(options.jobs or _AT_ONCE, _AT_ONCE)
    request = request._replace(budget=Budget(options.threads, min(at_once, len(folders))))

    def push_one(remote: Remote) -> PushResult:
        if (name := remote.name) in refusals:
            raise refusals[name]
        if name.count("/") >= DEEPEST_NAME:
            raise UsageError(
                f"{name} is over {DEEPEST_NAME} folders deep, where `restore` would not find it",
                "Give a ROOT that is nearer to it.",
            )
        own = replace(options, backup_url=remote.url)
        run = Run.existing(folders[name], own, meter.notices_only())
        run.remember_first_store(remote.store.settings())
        # Beside encrypted runs, a new run is encrypted even if --encrypt was forgotten.
        if prefix.keyring.is_given and not request.encrypt and not is_run(remote.store):
            return push(run, remote, request._replace(encrypt=holds_encrypted_run(prefix)))
        return push(run, remote, request)

    return for_each(push_one, prefix, sorted(folders), meter, at_once)


def restore_all(
    prefix: Remote,
    root: Path,
    patterns: Sequence[str],
    options: RunOptions,
    request: PullRequest,
    meter: Meter,
) -> RunsResult[PullResult]:
    names = require_runs(prefix)
    if names == [""]:
        raise UsageError(
            f"{prefix.url} is one run, not a prefix",
            f"Use {command('runsync', 'pull', prefix.store.as_typed, root)}",
        )
    if patterns:
        names = _matching(names, patterns, prefix.url, meter)

    at_once = min(options.jobs or _AT_ONCE, _AT_ONCE, len(names))

    def pull_one(remote: Remote) -> PullResult:
        name = remote.name
        if not is_plain_relative(name) or any((root / p).is_symlink() for p in parents_of(name)):
            raise NotResumableError(
                f"The name {name} would lead out of {root}", "Pull it by itself."
            )
        run = Run((root / name).resolve(), options, meter.notices_only())
        refuse_overlap(run.directory, remote.store.address)
        remote.store.refuse_config_inside(run.directory)
        refuse_if_claimed(run.directory)
        run.remember_first_store(remote.store.settings())
        return pull(run, remote, replace(request, at_once=at_once))

    return for_each(pull_one, prefix, names, meter, at_once)


def _matching(names: Sequence[str], patterns: Sequence[str], url: str, meter: Meter) -> list[str]:
    if not all(Path(pattern).parts for pattern in patterns):
        raise UsageError("--glob is empty", "Give a pattern, or drop it.")
    matches = {
        p: [name for name in names if _fits(name.split("/"), Path(p).parts)] for p in patterns
    }
    if not any(matches.values()):
        raise NotFoundError(f"No run under {url} matches {' or '.join(patterns)}", "Check --glob.")
    for pattern in (pattern for pattern, found in matches.items() if not found):
        meter.tell(f"No run under {url} matches {pattern}")
    return sorted({name for found in matches.values() for name in found})


def _fits(name: Sequence[str], pattern: Sequence[str]) -> bool:
    """Matches one path component at a time, as the glob of `backup` does."""
    if pattern and pattern[0] == "**":
        return any(_fits(name[skip:], pattern[1:]) for skip in range(len(name) + 1))
    if not (name and pattern):
        return not (name or pattern)
    return fnmatchcase(name[0], pattern[0]) and _fits(name[1:], pattern[1:])
