"""Leave out logins and excluded files, but never a file that a resume needs."""

import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from manifests.base.errors import UsageError
from manifests.base.text import as_file_name, decode_saved_text
from manifests.contract.agent import Agent
from manifests.model.manifest import LeftOut
from manifests.model.paths import is_near_top
from manifests.sqlite.header import MAGIC, read_head
from manifests.system.scan import FileStat, Listing, exclusion


def parse_patterns(data: bytes) -> list[str]:
    """The patterns of an exclude file, however an editor saved it."""
    text = as_file_name(decode_saved_text(data, strict=False))
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    patterns = (line if line.endswith("\\ ") else line.rstrip(" \t") for line in lines)
    return [pattern for pattern in patterns if pattern and not pattern.startswith("#")]


def merged_excludes(
    stored: Sequence[str], own: Sequence[str], pulled: Collection[str]
) -> list[str]:
    """Keep local patterns, which may hide secrets, unless they would hide a pulled file."""

    def hides_pulled(pattern: str) -> bool:
        excluded = exclusion([pattern])
        return excluded is not None and any(excluded(path, False) for path in pulled)

    return [*stored, *(p for p in own if p not in stored and not hides_pulled(p))]


def leave_out_logins(listing: Listing, agent: Agent) -> None:
    for path in [p for p in listing.stats if agent.is_login(p) and p not in listing.wanted]:
        if not stat.S_ISDIR(listing.stats[path].mode):
            del listing.stats[path]
            listing.left_out.append(LeftOut(path=path, reason="login"))


def hold_back(listing: Listing, may_be_login: Callable[[str], bool]) -> dict[str, FileStat]:
    """Take files out of the listing until the databases have shown whose run this is."""
    files = [p for p in filter(may_be_login, listing.stats) if stat.S_ISREG(listing.stats[p].mode)]
    return {path: listing.stats.pop(path) for path in files}


def leave_out_machine_files(listing: Listing, agent: Agent) -> None:
    if agent.is_machine_file is None:
        return
    for top in [p for p in filter(agent.is_machine_file, listing.stats) if p not in listing.wanted]:
        for path in [p for p in listing.stats if p == top or p.startswith(f"{top}/")]:
            del listing.stats[path]
        listing.left_out.append(LeftOut(path=top, reason="excluded"))


def refuse_needed_excludes(listing: Listing, agent: Agent, directory: Path) -> None:
    for left in listing.left_out:
        if left.reason != "excluded":
            continue
        for path in _files_hidden_by(left.path, directory, agent):
            if agent.needs(path) or (
                agent.is_session_database(path) and is_database(directory / path)
            ):
                raise UsageError(
                    f"The exclude patterns would drop {path}, which a resume needs",
                    "Narrow the pattern. --reset-excludes forgets the remembered ones.",
                )


def _files_hidden_by(path: str, directory: Path, agent: Agent) -> Iterator[str]:
    yield path
    # Look only one level down: walking a large excluded folder would be slow.
    if (directory / path).is_dir() and not (directory / path).is_symlink():
        if agent.needs(f"{path}/"):
            yield f"{path}/"
        if is_near_top(f"{path}/"):
            with suppress(OSError):
                yield from [f"{path}/{child.name}" for child in (directory / path).iterdir()]


def is_database(file: Path) -> bool:
    with suppress(OSError):
        return stat.S_ISREG(file.lstat().st_mode) and read_head(file, len(MAGIC)) == MAGIC
    return False
