"""check, manifest and verify."""

import os
from collections.abc import Sequence
from datetime import datetime

from manifests import local
from manifests.base.errors import UsageError
from manifests.base.progress import Meter, OnProgress
from manifests.directory.run import agent_from
from manifests.local import CheckResult, ManifestResult, VerifyResult
from runsync._api.arguments import (
    Expect,
    Moves,
    StrPath,
    is_stored_run,
    open_remote,
    open_run,
    run_options,
)
from runsync._process.isolation import isolated
from syncer.stores.options import StoreOptions


@isolated
def check(
    directory: StrPath,
    *,
    agent: StrPath | None = None,
    session: str | None = None,
    expect: Expect | None = None,
    accept: Sequence[str] = (),
    path_map: Moves | None = None,
    deep: bool = False,
    progress: OnProgress | None = None,
) -> CheckResult:
    """Could the agent resume this run, as it is now? Needs no manifest and writes nothing."""
    options = run_options(locals())
    return local.check(open_run(directory, options, progress))


@isolated
def manifest(
    directory: StrPath,
    *,
    agent: StrPath | None = None,
    exclude: Sequence[str] = (),
    reset_excludes: bool = False,
    include_logins: bool = False,
    accept: Sequence[str] = (),
    path_map: Moves | None = None,
    deep: bool = False,
    jobs: int | None = None,
    dry_run: bool = False,
    progress: OnProgress | None = None,
) -> ManifestResult:
    """Write the manifest into `.runsync/`, so that a copy made by any tool can be verified."""
    options = run_options(locals())
    return local.write_manifest(open_run(directory, options, progress), dry_run=dry_run)


@isolated
def verify(
    target: StrPath,
    *,
    at: int | str | datetime | None = None,
    quick: bool = False,
    agent: StrPath | None = None,
    session: str | None = None,
    expect: Expect | None = None,
    accept: Sequence[str] = (),
    path_map: Moves | None = None,
    deep: bool = False,
    jobs: int | None = None,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> VerifyResult:
    """Do what `check` does and compare every byte with the manifest, for a directory or a URL."""
    options = run_options(locals())
    if not is_stored_run(target):
        if at is not None or quick or (store and store.s3):
            raise UsageError(
                f"{os.fspath(target)} is a directory; --at, --quick and S3 options need a store",
                "Drop them, or give the store's URL.",
            )
        return local.verify(open_run(target, options, progress))
    if path_map or (quick and (deep or agent)):
        raise UsageError(
            "--map does not apply to a stored run, and --quick excludes --deep and --agent",
            "Drop one of them.",
        )
    from syncer.inspect.verify import verify_stored

    rules = agent_from(options.agent) if options.agent else None
    return verify_stored(
        open_remote(target, store), at, rules, options, Meter(progress), quick=quick
    )
