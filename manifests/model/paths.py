"""The paths that a manifest may hold."""

import re
import unicodedata
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import TypeVar

from manifests.model.manifest import Entry

STATE_FOLDER = ".runsync"
REPLACED = "replaced"  # the folder in it for files that were set aside
SIDECARS = ("-wal", "-shm", "-journal")
DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3", ".db3")
MAX_PATH_LENGTH = 4096
MAX_PATH_DEPTH = 256  # shutil.rmtree and os.makedirs recurse once per level

Value = TypeVar("Value")

_DIGEST = re.compile(r"[0-9a-f]{64}")
_ROOT_NAME = re.compile(r"[a-z][a-z0-9_-]{0,63}")
_LITTER = re.compile(r"/(?:\._|(?:\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini)/)")
# What users, editors and file syncers add to the name of a copy, before or after its extension.
_COPY_MARK = re.compile(
    r"(?:\.?~\d*| ?\([^()]*\)|[._ -](?:sync-)?conflict[^.]*(?![^.])|[._ -]\d+(?:T\d+)?"
    r"|(?:[._ -]| - )(?:bak|backup|old|orig|copy|save|te?mp)\d*)+(?=\.|\Z)",
    re.IGNORECASE,
)
# A marked name matches one of these in lower case. Few do, and the search is many times quicker.
_COPY_HINT = re.compile(r"~|\(|conflict|ba[ck]|old|orig|copy|save|te?mp")
_NUMBER_HINT = re.compile(r"[._ -]\d+(?:t\d+)?(?![^.])")
_FORBIDDEN_PARTS = ("\0", "//", "/./", "/../", f"/{STATE_FOLDER}/")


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


def without_litter(by_path: dict[str, Value]) -> dict[str, Value]:
    """Without the metadata files that macOS and Windows leave beside whatever they copy."""
    # Nearly every run has none, and one search of all the names is much quicker than one of each.
    if not _LITTER.search("/".join(["", *by_path, ""])):
        return by_path
    return {path: value for path, value in by_path.items() if not _LITTER.search(f"/{path}/")}


def original_name(name: str) -> str:
    """The name of the file that a copy such as `auth.json.bak` or `auth (1).json` was made from."""
    lowered = name.lower()
    if name.isascii() and not (_COPY_HINT.search(lowered) or _NUMBER_HINT.search(lowered)):
        return name
    return _COPY_MARK.sub("", name)


def is_backup(path: str, others: Container[str]) -> bool:
    """Whether it is named as a copy of a file beside it. A number alone may mean another file."""
    folder, slash, name = path.rpartition("/")
    original = original_name(name) if _COPY_HINT.search(name.lower()) else name
    return original != name and folder + slash + original in others


def sidecar_owner(path: str) -> str | None:
    """The database that a file of this name would belong to."""
    return path.rpartition("-")[0] if path.endswith(SIDECARS) else None


def is_root_name(name: str) -> bool:
    return _ROOT_NAME.fullmatch(name) is not None


def is_plain_relative(path: str) -> bool:
    return _are_plain([path])


def first_escaping(paths: Collection[str]) -> str | None:
    """The first path that is absolute, contains `..`, is too long or lies under `.runsync`."""
    # Fast path: one search of all the names joined is much quicker than a search of each.
    if not _are_plain([path for path in paths if "://" not in path]):
        return next(path for path in paths if _escapes(path))
    return next((path for path in paths if "://" in path and _escapes(path)), None)


def _are_plain(paths: list[str]) -> bool:
    joined = "/".join(["", *paths, ""])
    is_short = max(map(len, paths), default=0) <= MAX_PATH_LENGTH
    return is_short and not any(part in joined for part in _FORBIDDEN_PARTS)


def _escapes(path: str) -> bool:
    root, below = split_root(path)
    return not is_plain_relative(below) or (below != path and not is_root_name(root))


def first_bad_name(entries: Mapping[str, Entry]) -> tuple[str, str] | None:
    """The checks of `first_unsafe` that a real directory can fail, so a push runs them too."""
    for path in [path for path in entries if len(path) > MAX_PATH_DEPTH or path.endswith(SIDECARS)]:
        if split_root(path)[1].count("/") >= MAX_PATH_DEPTH:
            return path, f"is over {MAX_PATH_DEPTH} levels deep"
        if getattr(entries.get(sidecar_owner(path) or ""), "kind", None) == "database":
            return path, "would act as a sidecar of a whole database"
    return None


def first_unsafe(entries: Mapping[str, Entry]) -> tuple[str, str] | None:
    """The first path that a pull must not write, and why."""
    if (escaping := first_escaping(entries)) is not None:
        return escaping, "is absolute, climbs, is too long or lies under .runsync"
    for path, entry in entries.items():
        parent = parent_of(path)
        if parent is not None and getattr(entries.get(parent), "kind", None) != "directory":
            return path, "lies beneath something that is not a folder"
        if not _fits_its_kind(entry):
            return path, "has a size, hash or target that does not fit its kind"
    return first_bad_name(entries)


def _fits_its_kind(entry: Entry) -> bool:
    """A file entry with a link's `identity` could make a pull change a file through that link."""
    if entry.kind == "file":
        return _DIGEST.fullmatch(entry.blake3) is not None and not (entry.content or entry.target)
    if entry.kind == "database":
        digests = (entry.blake3, entry.content)
        return all(map(_DIGEST.fullmatch, digests)) and not entry.target
    if entry.size or entry.blake3 or entry.content:
        return False
    if entry.kind == "link":
        return 0 < len(entry.target) <= MAX_PATH_LENGTH and "\0" not in entry.target
    return not entry.target


def first_collision(paths: Iterable[str], case: bool, form: bool) -> tuple[str, str] | None:
    """Two paths that are one file on a filesystem that ignores `case` or Unicode `form`."""
    seen = {STATE_FOLDER: STATE_FOLDER}
    for path in paths:
        name = unicodedata.normalize("NFD", path) if form else path
        if (other := seen.setdefault(name.casefold() if case else name, path)) != path:
            return other, path
    return None
