"""A machine's files in memory, as {path from its root: Entry}, and in archives."""

import io
import os
import shutil
import stat
import tarfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    kind: bytes  # A type of tarfile.
    content: bytes  # For a link, its target.
    mode: int
    mtime: float

    @property
    def is_file(self):
        return self.kind == tarfile.REGTYPE


def read(root):
    tree = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                kind, content = tarfile.SYMTYPE, os.fsencode(os.readlink(path))
            elif stat.S_ISDIR(status.st_mode):
                kind, content = tarfile.DIRTYPE, b""
            elif stat.S_ISREG(status.st_mode):
                kind, content = tarfile.REGTYPE, path.read_bytes()
            else:
                continue
            entry = Entry(kind, content, stat.S_IMODE(status.st_mode), status.st_mtime)
            tree[str(path.relative_to(root))] = entry
    return dict(sorted(tree.items()))


def write(tree, root):
    """Make `root` hold exactly `tree`."""
    if root.exists():
        shutil.rmtree(root)
    add(tree, root)


def add(tree, root):
    for name, entry in tree.items():
        path = root / name
        if entry.kind == tarfile.DIRTYPE:
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.is_file:
            path.write_bytes(entry.content)
            path.chmod(entry.mode)
            os.utime(path, (entry.mtime, entry.mtime))
        else:
            path.symlink_to(os.fsdecode(entry.content))


def save(trees, file):
    """Several trees in one archive, where xz finds what they share."""
    with tarfile.open(file, "w:xz") as archive:
        for number, tree in enumerate(trees):
            for name, entry in tree.items():
                member = tarfile.TarInfo(f"{number}/{name}")
                member.type, member.mode, member.mtime = entry.kind, entry.mode, entry.mtime
                if entry.is_file:
                    member.size = len(entry.content)
                else:
                    member.linkname = os.fsdecode(entry.content)
                archive.addfile(member, io.BytesIO(entry.content))


def load(file):
    trees = {}
    with tarfile.open(file, "r|xz") as archive:
        for member in archive:
            number, name = member.name.split("/", 1)
            content = (
                archive.extractfile(member).read()
                if member.isreg()
                else os.fsencode(member.linkname)
            )
            entry = Entry(member.type, content, member.mode, member.mtime)
            trees.setdefault(number, {})[name] = entry
    return list(trees.values())
