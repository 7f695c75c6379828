"""The paths that a manifest may hold."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping

from manifests.model import Entry

STATE_FOLDER = ".runsync"
SIDECARS = ("-wal", "-shm", "-journal")
DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3", ".db3")
MAX_PATH_LENGTH = 4096

_ROOT_NAME = re.compile(r"[a-z][a-z0-9_-]{0,63}")
_FORBIDDEN_PART = re.compile(r"(?:^|/)(?:\.{0,2}|\.runsync)(?:/|\Z)|\0")


def split_root(path: str) -> tuple[str, str]:
    """The attached root ("" for the run itself) and the path below it."""
    root, separator, below = path.partition("://")
    return (root, below) if separator else ("", path)


def under_root(root: str, path: str) -> str:
    return f"{root}://{path}" if root else path


def parent_of(path: str) -> str | None:
    """None for a path at the top of the run or of an attached root."""
    parent = path.rpartition("/")[0]
    return parent if parent and not (parent.endswith(":/") and "://" in path) else None


def parents_of(path: str) -> Iterator[str]:
    parent = parent_of(path)
    while parent is not None:
        yield parent
        parent = parent_of(parent)


def is_near_top(path: str) -> bool:
    """In the top two levels of the run itself."""
    return path.count("/") < 2


def sidecar_owner(path: str) -> str | None:
    """The database that a file of this name would belong to."""
    return path.rpartition("-")[0] if path.endswith(SIDECARS) else None


def is_root_name(name: str) -> bool:
    return _ROOT_NAME.fullmatch(name) is not None


def is_plain_relative(path: str) -> bool:
    return len(path) <= MAX_PATH_LENGTH and not _FORBIDDEN_PART.search(path)


def first_unsafe(entries: Mapping[str, Entry]) -> tuple[str, str] | None:
    """A path that must not be written, and why."""
    for path, entry in entries.items():
        root, below = split_root(path)
        if not is_plain_relative(below) or (below != path and not is_root_name(root)):
            return path, "is absolute, climbs, is too long or lies under .runsync"
        parent = parent_of(path)
        if parent is not None and getattr(entries.get(parent), "kind", None) != "directory":
            return path, "lies beneath something that is not a folder"
        owner = sidecar_owner(path)
        if owner and owner in entries and entries[owner].kind == "database":
            return path, "would act as a sidecar of a whole database"
        if entry.kind == "link" and (not entry.target or "\0" in entry.target):
            return path, "is a link without a valid target"
        if entry.has_bytes != bool(entry.blake3) or (entry.size and not entry.has_bytes):
            return path, "has a size or hash that does not fit its kind"
    return None


def folding(ignores_case: bool, ignores_form: bool) -> Callable[[str], str]:
    def fold(path: str) -> str:
        path = unicodedata.normalize("NFD", path) if ignores_form else path
        return path.casefold() if ignores_case else path

    return fold


def first_collision(paths: Iterable[str], fold: Callable[[str], str]) -> tuple[str, str] | None:
    """Two paths that a filesystem which folds names would take for one."""
    seen = {STATE_FOLDER: STATE_FOLDER}
    for path in paths:
        if (other := seen.setdefault(fold(path), path)) != path:
            return other, path
    return None
