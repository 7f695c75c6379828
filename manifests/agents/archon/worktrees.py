"""The two files that tie a git worktree to its repository.

Git is never run: its configuration can name programs, and may have come from a store.
"""

import mmap
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from manifests.agents.kit.detection import head_of
from manifests.agents.kit.json_values import as_path
from manifests.system import disk

GITDIR = b"gitdir: "
LONGEST_LINK = 8192


def linked_path(content: bytes, prefix: bytes = b"") -> str:
    """The path in a worktree's `.git` file (after GITDIR) or in an admin folder's `gitdir`."""
    if not content.startswith(prefix) or b"\0" in content:
        return ""
    return os.fsdecode(content[len(prefix) :].rstrip(b"\r\n"))


def admin_of(worktree: str) -> str:
    """The folder that the worktree's `.git` file names, or ""."""
    return _follow(Path(worktree, ".git"), GITDIR)


def target_of(admin: str) -> str:
    """The `.git` file that an admin folder names, or ""."""
    return _follow(Path(admin, "gitdir"))


def repository_of(admin: str) -> str:
    common = os.path.dirname(os.path.dirname(admin))
    return os.path.dirname(common) if os.path.basename(common) == ".git" else common


def is_admin_folder(admin: str) -> bool:
    above = os.path.dirname(admin)
    common = os.path.dirname(above)
    return (
        os.path.basename(above) == "worktrees"
        and all(_is_plain_file(Path(admin, name)) for name in ("gitdir", "HEAD", "commondir"))
        and all(os.path.isdir(os.path.join(common, name)) for name in ("objects", "refs"))
        and is_same(_follow(Path(admin, "commondir")), common)
    )


def is_same(one: str, other: str) -> bool:
    return bool(one and other) and os.path.realpath(one) == os.path.realpath(other)


def may_repair(admin: str, name: str) -> bool:
    """Whether an admin folder (`.git/worktrees/ID`) belonged to the run's worktree `name`.

    If its worktree still exists, is locked or had another name, a repair would break that one.
    """
    if not is_admin_folder(admin) or os.path.lexists(os.path.join(admin, "locked")):
        return False
    target = target_of(admin)
    is_in_use = is_same(admin_of(os.path.dirname(target)), admin)
    return target.endswith(f"/{name}/.git") and not is_in_use


def repair(worktree: str, name: str) -> str | None:
    """Point the repository back at `worktree`, if that is safe. Returns the file that changed."""
    admin = admin_of(worktree)
    if not may_repair(admin, name):
        return None
    file = Path(admin, "gitdir")
    with suppress(OSError):  # `inspect_machine` then reports the broken link
        mode = stat.S_IMODE(file.stat().st_mode)
        disk.replace_file(file, [os.fsencode(os.path.join(worktree, ".git")), b"\n"])
        file.chmod(mode)
        return str(file)
    return None


def branch_of(admin: str) -> str | None:
    """Empty for a detached HEAD; None where the references are not kept in files."""
    if os.path.isdir(os.path.join(admin, "reftable")):
        return None
    return linked_path(_read(Path(admin, "HEAD")), b"ref: refs/heads/")


def tip_of(admin: str) -> str:
    """The commit of the worktree's branch, or ""."""
    if not (branch := branch_of(admin)):
        return ""
    common, ending = Path(admin).parent.parent, b" refs/heads/%s\n" % os.fsencode(branch)
    line = _read(common / "refs/heads" / branch)
    if not line:
        with suppress(OSError), (common / "packed-refs").open("rb") as packed:
            line = next((line for line in packed if line.endswith(ending)), b"")
    found = re.match(rb"[0-9a-f]{64}|[0-9a-f]{40}", line)
    return found[0].decode() if found else ""


def has_commit(admin: str, commit: str) -> bool:
    """A repository with alternates is assumed to have the commit: those are not searched."""
    objects = Path(admin).parent.parent / "objects"
    places = (objects / commit[:2] / commit[2:], objects / "info/alternates")
    if tip_of(admin) == commit or any(map(os.path.exists, places)):
        return True
    for index in objects.glob("pack/*.idx"):  # a pack index lists object ids in binary
        with (
            suppress(OSError, ValueError),
            index.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as names,
        ):
            if names.find(bytes.fromhex(commit)) >= 0:
                return True
    return False


def _follow(file: Path, prefix: bytes = b"") -> str:
    """A relative path starts from the folder of the file that holds it."""
    path = linked_path(_read(file), prefix)
    return as_path(os.path.normpath(file.parent / path)) if path else ""


def _read(file: Path) -> bytes:
    return head_of(file, LONGEST_LINK) if _is_plain_file(file) else b""


def _is_plain_file(file: Path) -> bool:
    return os.path.isfile(file) and not os.path.islink(file)
