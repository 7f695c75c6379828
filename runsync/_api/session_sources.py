"""Where to look for sessions: this machine's homes, a folder, or a store."""

from manifests.base.errors import disk_errors_explained
from manifests.base.progress import Meter
from manifests.directory.run import Run, RunOptions
from manifests.sessions.homes import contents_of, on_this_machine
from runsync._api.arguments import StrPath, is_stored_run, local_path, open_remote
from syncer.sessions.locate import Source
from syncer.stores.options import StoreOptions


def session_source(place: StrPath | None, store: StoreOptions | None) -> Source:
    """For `sessions DIR|URL` and `export --from DIR|URL`."""
    with disk_errors_explained():
        if place is None:
            return on_this_machine()
        if is_stored_run(place):
            return open_remote(place, store)
        found = contents_of(Run.existing(local_path(place), RunOptions(), Meter()).directory)
    is_prefix_on_disk = found.has_stored_runs and not found.homes
    return open_remote(place, store) if is_prefix_on_disk else found.homes
