"""Ask git about a session's project, without running its hooks or writing in it."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

from pydantic import Field

from manifests.base.documents import Model, Text
from manifests.base.errors import UnavailableError
from manifests.base.text import as_fact

ObjectId = Annotated[str, Field(pattern=r"^(?:[0-9a-f]{40}|[0-9a-f]{64})$")]
Name = Annotated[Text, Field(max_length=4096)]

_MAX_OUTPUT = 16 * 2**20
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.splitIndex": "false",
    "core.protectHFS": "true",
    "core.protectNTFS": "true",
    "core.bigFileThreshold": "16m",
    "submodule.recurse": "false",
    "protocol.allow": "never",  # a partial clone would otherwise fetch the objects that it lacks
    "pack.threads": "1",
}
_UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
# These would point git at another repository, as they do inside one of its hooks.
_LOCATIONS = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|PREFIX|\w*OBJECT_DIRECTOR\w+)")
_LOGIN = re.compile(r"(?<=://)[^/]*@|^[^/@:]*:[^/@]*@(?=[^/]*:)")
_ADDRESS = re.compile(r"\w[\w+.-]*://([^/:]*)(?::\d*)?(/.*)|(?:[^/@]*@)?([^/:]+):(.*)", re.DOTALL)


class GitError(UnavailableError):
    """git failed, or printed more than runsync reads."""


class Checkout(Model):
    """Where a project stood. `folder` is the project's place in its repository."""

    remote: Name | None = None
    branch: Name | None = None
    commit: ObjectId | None = None
    folder: Name = ""


class Git(NamedTuple):
    top: Path
    environment: Mapping[str, str] = {}
    settings: Mapping[str, str] = {}

    @classmethod
    def at(cls, folder: Path) -> "Git | None":
        """None if `folder` is not in a working tree, or git is not installed."""
        if not (os.path.isdir(folder) and shutil.which("git")):
            return None
        top = cls(folder).ask("rev-parse", "--show-toplevel")
        return cls(Path(top)) if top else None

    def run(self, *words: str, stdin: bytes | BinaryIO = b"", into: BinaryIO | None = None) -> str:
        """What git printed, without the last line end, unless it goes `into` a file."""
        with tempfile.TemporaryFile() as typed, tempfile.TemporaryFile() as complaints:
            if isinstance(stdin, bytes):
                typed.write(stdin)
                typed.seek(0)
            with subprocess.Popen(
                ["git", "-C", self.top, *words],
                stdin=typed if isinstance(stdin, bytes) else stdin,
                stdout=into or subprocess.PIPE,
                stderr=complaints,
                env=self._variables(),
            ) as process:
                output = process.stdout.read(_MAX_OUTPUT) if process.stdout else b""
                if len(output) == _MAX_OUTPUT:
                    process.kill()
                    raise GitError(f"git {words[0]} lists too many files in {self.top}")
            if process.returncode:
                complaints.seek(0)
                said = as_fact(" ".join(os.fsdecode(complaints.read(2000)).split()))
                raise GitError(f"git {words[0]} failed in {self.top}: {said}")
        return os.fsdecode(output).removesuffix("\n")

    def ask(self, *words: str) -> str | None:
        """None if git answers by failing."""
        try:
            return self.run(*words)
        except GitError:
            return None

    def items(self, *words: str) -> list[str]:
        """For a command that is given -z."""
        return self.run(*words).split("\0")[:-1]

    def own_path(self, name: str) -> Path:
        return self.top / self.run("rev-parse", "--git-path", name)

    def commit(self, name: str = "HEAD") -> str | None:
        return self.ask("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")

    def branch(self) -> str | None:
        return (self.ask("symbolic-ref", "-q", "HEAD") or "").removeprefix("refs/heads/") or None

    def remotes(self) -> list[str]:
        """Their URLs without credentials: the branch's own first, then origin's."""
        listed = self.ask("config", "-z", "--get-regexp", r"^remote\..*\.url$") or ""
        pairs = [item.partition("\n")[::2] for item in listed.split("\0")[:-1]]
        own = self.ask("config", f"branch.{self.branch()}.remote")
        pairs.sort(
            key=lambda pair: (pair[0] != f"remote.{own}.url", pair[0] != "remote.origin.url")
        )
        return [without_credentials(url) for _, url in pairs]

    def checkout(self, project: Path) -> Checkout:
        return Checkout(
            remote=next(iter(self.remotes()), None),
            branch=self.branch(),
            commit=self.commit(),
            folder=(Git(project).ask("rev-parse", "--show-prefix") or "").rstrip("/"),
        )

    def has_remote(self, url: str) -> bool:
        return repository_of(url) in map(repository_of, self.remotes())

    def changed_paths(self, homes: Sequence[Path]) -> dict[str, bool]:
        """Edited files, and untracked ones that git does not ignore.

        The value is true of one that `git rm` took out, although an ignored file may have its name.
        Exports and the agent's `homes` are not the project's work, and hold other sessions.
        """
        lines = self.items("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
        work = (line for line in lines if not re.fullmatch(r"(?s)\?\? .*\.runsync", line))
        paths = {line[3:]: line[:2] == "D " for line in work}  # untracked files are listed last
        return {path: is_gone for path, is_gone in paths.items() if not self.is_below(path, homes)}

    def is_mid_merge(self) -> bool:
        return any(self.own_path(name).exists() for name in _UNFINISHED)

    def is_below(self, path: str, folders: Sequence[Path]) -> bool:
        """Ignores case, as the usual filesystem of macOS does."""
        inner = (f for f in map(Path.resolve, folders) if self.top in f.parents)
        return f"{self.top / path}/".casefold().startswith(tuple(f"{f}/".casefold() for f in inner))

    def unpushed_commits(self) -> int:
        return int(self.ask("rev-list", "--count", "HEAD", "--not", "--remotes", "--") or 0)

    def _variables(self) -> dict[str, str]:
        variables = {name: v for name, v in os.environ.items() if not _LOCATIONS.fullmatch(name)}
        number = int(variables.get("GIT_CONFIG_COUNT") or 0)
        for key, value in {**_SETTINGS, **self.settings}.items():
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
            number += 1
        own = {"GIT_CONFIG_COUNT": str(number), "GIT_OPTIONAL_LOCKS": "0"}
        return {**variables, **own, **self.environment}


def without_credentials(url: str) -> str:
    url = _LOGIN.sub("", url)
    return re.split(r"[?#]", url)[0] if "://" in url else url


def repository_of(url: str) -> str:
    """The same for the SSH and HTTPS addresses of one repository."""
    if match := _ADDRESS.fullmatch(url):
        host, path = match[1] or match[3] or "", match[2] or match[4] or ""
        url = f"{host}/{path.lstrip('/')}".lower() if host else path
    return url.rstrip("/").removesuffix(".git").rstrip("/")
