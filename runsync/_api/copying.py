"""copy."""

import os
from dataclasses import replace
from functools import partial

from manifests.base.errors import UsageError, disk_errors_explained
from manifests.base.progress import Meter, OnProgress
from runsync._api.arguments import StrPath, open_remote
from runsync._api.two_stores import options_for_both
from syncer.copy.copy import CopyRequest, CopyResult
from syncer.copy.copy import copy as copy_run
from syncer.copy.destination import refuse_overlap
from syncer.many.fleet import RunsResult, for_each, require_runs
from syncer.repository.keys import read_password
from syncer.repository.remote import Counterpart, Remote
from syncer.stores.options import StoreOptions

_COPIES_AT_ONCE = 8


def copy(
    source: StrPath,
    dest: StrPath,
    *,
    new_password_file: StrPath | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    dest_store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> RunsResult[CopyResult]:
    """Copy a stored run, or every run under a prefix, to another store with its history.

    `store` serves both sides, unless `dest` has `dest_store` or is a named store.
    """
    options, dest_options = options_for_both(source, dest, store, dest_store)
    if new_password_file is not None:
        new_password_file = os.path.abspath(os.path.expanduser(new_password_file))
        password = _new_password(new_password_file) if scheduler is None else None
        dest_options = replace(dest_options, password=password, password_file=new_password_file)
    prefix, target = open_remote(source, options), open_remote(dest, dest_options)
    target.keyring.share_file_with(prefix.keyring)
    refuse_overlap(prefix.store, target.store)
    counterpart = Counterpart.of(target, for_workers=scheduler is not None)
    if new_password_file is not None:  # workers read the file themselves
        counterpart = counterpart._replace(
            options=replace(counterpart.options, password_file=new_password_file)
        )
    meter = Meter(progress)
    with disk_errors_explained():
        names = require_runs(prefix)
        at_once = min(len(names), _COPIES_AT_ONCE)
        request = CopyRequest(new_password_file is not None, dry_run, at_once)
        own_meter = meter if names == [""] and scheduler is None else None
        job = partial(_copy_one, counterpart, request, own_meter)
        return for_each(job, prefix, names, meter, _COPIES_AT_ONCE, scheduler)


def _new_password(file: str) -> str:
    if not (password := read_password(file, "--new-password-file")):
        raise UsageError(f"The first line of {file} is empty", "Write the new password there.")
    return os.fsdecode(password)


def _copy_one(
    dest: Counterpart, request: CopyRequest, meter: Meter | None, source: Remote
) -> CopyResult:
    return copy_run(source, dest.matching(source), request, meter)
