"""push, pull, status and log."""

from collections.abc import Sequence
from datetime import datetime

from manifests.base.errors import UsageError, disk_errors_explained
from manifests.base.progress import Meter, OnProgress
from manifests.directory.run import Run
from manifests.system.claims import refuse_if_claimed
from runsync._api.arguments import (
    Expect,
    Moves,
    StrPath,
    local_path,
    open_remote,
    open_run,
    remote_of,
    required_remote_of,
    run_options,
    setting_names,
)
from runsync._process.isolation import isolated
from syncer.inspect.status import LogResult, StatusResult, read_log
from syncer.inspect.status import status as read_status
from syncer.pull.pull import PullRequest, PullResult
from syncer.pull.pull import pull as pull_run
from syncer.push.plan import PushRequest
from syncer.push.push import PushResult
from syncer.push.push import push as push_run
from syncer.repository.nesting import refuse_overlap, refuse_store_as_run
from syncer.stores.options import StoreOptions


@isolated
def push(
    directory: StrPath,
    url: StrPath | None = None,
    *,
    agent: StrPath | None = None,
    exclude: Sequence[str] = (),
    reset_excludes: bool = False,
    include_logins: bool = False,
    accept: Sequence[str] = (),
    path_map: Moves | None = None,
    encrypt: bool = False,
    force: bool = False,
    only_resumable: bool = False,
    deep: bool = False,
    jobs: int | None = None,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> PushResult:
    """Capture the run, upload what is new, read it back, and commit a snapshot.

    A run that fails its rules is stored too, marked not resumable, unless `only_resumable`.
    Raises ConflictError if both the store and the directory have changed.
    """
    options = run_options(locals())
    run = open_run(directory, options, progress)
    refuse_store_as_run(run.directory)
    request = PushRequest(force, dry_run, encrypt, only_resumable)
    return push_run(run, required_remote_of(run, url, store, "push"), request)


@isolated
def pull(
    url: StrPath,
    directory: StrPath | None = None,
    *,
    at: int | str | datetime | None = None,
    agent: StrPath | None = None,
    session: str | None = None,
    expect: Expect | None = None,
    accept: Sequence[str] = (),
    path_map: Moves | None = None,
    as_is: bool = False,
    fallback: bool = False,
    salvage: bool = False,
    take: Sequence[str] = (),
    force: bool = False,
    deep: bool = False,
    jobs: int | None = None,
    dry_run: bool = False,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> PullResult:
    """Stage a snapshot, verify it, and put it in `directory` (by default, the URL's last part).

    Raises NotResumableError or ConflictError with the directory left as it was. If intact files
    cannot be resumed on this machine, they are installed and the result says why.
    """
    options = run_options(locals())
    remote = open_remote(url, store)
    address = remote.store.address
    place = local_path(f"./{address.name}/" if directory is None else directory).resolve()
    refuse_overlap(place, address)
    remote.store.refuse_config_inside(place)
    refuse_if_claimed(place)
    run = Run(place, options, Meter(progress))
    request = PullRequest(at, force, fallback, salvage, as_is, dry_run, setting_names(take))
    default = run.state.settings.url
    if default in (None, remote.url):
        run.remembered.update(remote.store.settings())
    else:
        run.meter.tell(f"A plain push of {place} still goes to {default}")
    return pull_run(run, remote, request)


@isolated
def status(
    directory: StrPath,
    url: StrPath | None = None,
    *,
    jobs: int | None = None,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> StatusResult:
    """Show what changed locally since the last push or pull, and whether the store is newer."""
    run = open_run(directory, run_options(locals()), progress)
    return read_status(run, remote_of(run, url, store))


def log(
    url: StrPath,
    *,
    limit: int | None = None,
    store: StoreOptions | None = None,
    progress: OnProgress | None = None,
) -> LogResult:
    """The stored snapshots, newest first."""
    if limit is not None and limit < 1:
        raise UsageError(f"limit is {limit}", "Give 1 or more.")
    Meter(progress).start("Reading the log")
    with disk_errors_explained():
        return read_log(open_remote(url, store), limit)
