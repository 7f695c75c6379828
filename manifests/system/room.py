"""Leave free space on a disk for the agent, which may be writing to it too."""

import shutil
from pathlib import Path

from manifests.base.errors import UnavailableError

_MOST_LEFT_FREE = 256 * 2**20


def free_bytes(folder: Path) -> float:
    """Infinite on a filesystem that reports no size, as some FUSE ones do."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else float("inf")


def reserve(folder: Path, taken: int) -> int:
    """What to leave free after writing `taken` bytes. A small write fits on a nearly full disk."""
    return min(taken, shutil.disk_usage(folder).total // 8, _MOST_LEFT_FREE)


def has_room(folder: Path, size: int, earlier: int = 0) -> bool:
    """`earlier` is what the same command has already written there."""
    return size + reserve(folder, earlier + size) <= free_bytes(folder)


def require_room(folder: Path, size: int, what: str, remedy: str, earlier: int = 0) -> None:
    if not has_room(folder, size, earlier):
        raise UnavailableError(
            f"{what} needs {size:,} bytes and leaves {reserve(folder, earlier + size):,} for other "
            f"programs, but {free_bytes(folder):,} bytes are free in {folder}",
            remedy,
        )
