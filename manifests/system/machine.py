"""The machine that a run is on, and how paths recorded elsewhere translate to it."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

_MACHINE_ID_FILES = ("/etc/machine-id", "/var/lib/dbus/machine-id")
_NETWORK_FS_TYPES = ("nfs", "cifs", "smb", "9p", "ceph", "afs", "lustre", "fuse.sshfs", "gluster")


def relative_to(path: str, folder: str) -> str | None:
    """The part of `path` below `folder` ("" for the folder itself), or None."""
    folder = folder.rstrip("/")
    if path == folder:
        return ""
    return path[len(folder) + 1 :] if path.startswith(folder + "/") else None


@dataclass(frozen=True)
class PathMap:
    """Prefix replacements. The longest match wins; among equals, the first."""

    pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> "PathMap":
        return cls(tuple(sorted(pairs, key=lambda pair: -len(pair[0]))))

    def __bool__(self) -> bool:
        return any(old != new for old, new in self.pairs)

    def __call__(self, path: str) -> str:
        for old, new in self.pairs:
            if (below := relative_to(path, old)) is not None:
                return os.path.join(new, below) if below else new
        return path

    def covers(self, path: str) -> bool:
        return any(relative_to(path, old) is not None for old, _ in self.pairs)

    def after(self, first: "PathMap") -> "PathMap":
        """The map that applies `first` and then this one."""
        # If `first` maps /a to /b and this maps /b/run to /c, then /a/run must map to /c.
        deeper = [
            (os.path.join(old, below), last)
            for old, new in first.pairs
            for middle, last in self.pairs
            if (below := relative_to(middle, new)) and first(os.path.join(old, below)) == middle
        ]
        return PathMap.of([*((old, self(new)) for old, new in first.pairs), *deeper, *self.pairs])


def host_name() -> str:
    return os.uname().nodename


def machine_id() -> str:
    """Outlasts a change of the host name, if the system has an id. Containers may share one."""
    # systemd asks that its id be kept private, so only a hash leaves this function.
    secret = _system_id() or os.fsencode(host_name())
    return blake3(secret, derive_key_context="runsync machine id").hexdigest(16)


def _system_id() -> bytes:
    if sys.platform == "darwin":
        from manifests.system import darwin

        return darwin.hardware_uuid()
    for file in _MACHINE_ID_FILES:
        with suppress(OSError):
            if (found := Path(file).read_bytes().strip()) not in (b"", b"uninitialized"):
                return found
    return b""


def is_read_only(place: Path | str) -> bool:
    """False for a place that does not exist."""
    return not os.access(place, os.W_OK, effective_ids=True) and os.path.exists(place)


def is_on_network_filesystem(directory: Path) -> bool:
    if sys.platform == "darwin":
        from manifests.system import darwin

        return darwin.is_remote(directory)
    with suppress(OSError):
        mounts = Path("/proc/self/mounts").read_text(errors="surrogateescape")
        return filesystem_of(str(directory), mounts).startswith(_NETWORK_FS_TYPES)
    return False


def filesystem_of(directory: str, mounts: str) -> str:
    """The type of the innermost, latest mount that holds `directory`."""
    depth, kind = -1, ""
    for fields in map(str.split, mounts.splitlines()):
        point = fields[1].replace("\\040", " ")
        if len(point) >= depth and relative_to(directory, point) is not None:
            depth, kind = len(point), fields[2]
    return kind
