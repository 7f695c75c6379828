"""Carry a project's unpushed commits and uncommitted files as one git pack.

The files travel as one more commit, which no branch ever gets. Until `apply`, git writes only in
a scratch folder.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from manifests.base.documents import Model, StoredList
from manifests.base.errors import ConflictError, NotResumableError, UsageError
from manifests.base.text import command, count
from manifests.model.paths import parents_of
from manifests.sessions.git import Checkout, Git, GitError, ObjectId

MAX_FILES = 50_000
MAX_SIZE = 4 * 2**30

_SUBMODULE, _ABSENT = "160000", "000000"
_FILTER_FILES = (".gitattributes", ".lfsconfig")
_AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "runsync"), ("EMAIL", "runsync"), ("DATE", "@0 +0000"))
}


class Changes(Model):
    """Describes the pack. `bases` are the pushed commits that it builds on."""

    work: ObjectId
    bases: Annotated[StoredList[ObjectId], Field(max_length=1000)] = []
    commits: Annotated[int, Field(ge=0, lt=2**31)]
    files: Annotated[int, Field(ge=0, lt=2**31)]


class Difference(NamedTuple):
    old_mode: str
    new_mode: str
    blob: str
    path: str


class Plan(NamedTuple):
    """Checked changes. `scratch` has the pack's objects, and the working files as its index."""

    git: Git
    scratch: Git
    pack: Path
    before: str  # the tree of the working files
    after: str
    commit: str | None
    branch: str | None  # None leaves HEAD detached
    paths: list[str]

    @property
    def is_done(self) -> bool:
        return not self.paths and (self.git.commit(), self.git.branch()) == (
            self.commit,
            self.branch,
        )


def collect(git: Git, paths: Mapping[str, bool], pack: Path, folder: Path) -> Changes:
    """Write `pack`. `paths` are the uncommitted files, and `folder` is new and temporary."""
    scratch, head = _in_scratch(git, folder), git.commit()
    tree = _working_tree(scratch, paths)
    parent = ["-p", head] if head else []
    work = scratch.run("commit-tree", "--no-gpg-sign", *parent, "-m", "Uncommitted work", tree)
    listed = scratch.run("rev-list", "--boundary", work, "--not", "--remotes", "--").split()
    bases = [line[1:] for line in listed if line.startswith("-")]
    wanted = "".join(f"{line}\n" for line in [work, *(f"^{base}" for base in bases)])
    with pack.open("xb") as file:
        # Without deltas, a reader needs no more memory for a large file than for a small one.
        words = ("pack-objects", "--revs", "--stdout", "--window=0", "--no-reuse-delta", "-q")
        scratch.run(*words, stdin=wanted.encode(), into=file)
    files = len(_differences(scratch, head, tree))
    return Changes(work=work, bases=bases, commits=len(listed) - len(bases) - 1, files=files)


def plan(
    git: Git, stood: Checkout, changes: Changes, pack: Path, homes: Sequence[Path], folder: Path
) -> Plan:
    """Refuse unless all of the untrusted pack can be applied with no loss."""
    if missing := next((base for base in changes.bases if not git.commit(base)), None):
        raise ConflictError(
            f"Not imported: {git.top} lacks commit {missing[:12]}, which the changes build on",
            f"Run {command('git', '-C', git.top, 'fetch')}, and import again.",
        )
    scratch, head = _in_scratch(git, folder), git.commit()
    before = _working_tree(scratch, uncommitted := git.changed_paths(homes))
    try:
        _take_pack(scratch, pack)
        if scratch.run("rev-parse", f"{changes.work}^@") != (stood.commit or ""):
            raise GitError("they do not follow the session's commit")
        after = scratch.run("rev-parse", f"{changes.work}^{{tree}}")
        _refuse_expansion(scratch, before, [after, stood.commit])
        differences = _differences(scratch, before, after)
        _check_content(scratch, differences, [*homes, _hooks_folder(git)])
        # The commit's tree becomes the index, so it is held to the same limits.
        _check_content(scratch, _differences(scratch, head, stood.commit), [])
    except GitError as error:
        raise NotResumableError(
            f"Not imported: the carried changes are refused: {error.message}",
            "Nothing was written. Import without --with-changes.",
        ) from None
    paths = [each.path for each in differences]
    if not paths and head == stood.commit and uncommitted:  # an earlier import has applied them
        return Plan(git, scratch, pack, before, after, head, git.branch(), paths)
    _require_clean(git, uncommitted, differences, stood)
    if any(path.rpartition("/")[2].casefold() in _FILTER_FILES for path in paths):
        scratch = _without_filters(scratch)  # or the pack could choose which of them run
    try:
        _try_out(scratch, before, after)
    except GitError as error:
        raise ConflictError(
            f"Not imported: the changes would overwrite a file here: {error.message}",
            "Move it away, or import without --with-changes.",
        ) from None
    return Plan(git, scratch, pack, before, after, stood.commit, _branch(scratch, stood), paths)


def _try_out(scratch: Git, before: str, after: str) -> None:
    """Raises if an edit is in the way, even one that --assume-unchanged hides from `git status`."""
    scratch.ask("update-index", "-q", "--refresh")
    scratch.run("read-tree", "-n", "-m", "-u", before, after)


def apply(planned: Plan) -> None:
    """A failure puts the files back. After a kill, the same plan can be made again to finish."""
    git, scratch, pack, before, after, commit, branch, _ = planned
    if planned.is_done:
        return
    _take_pack(git, pack)
    _try_out(scratch, before, after)  # again, or putting the files back could undo a new edit
    head = git.commit()
    try:
        scratch.run("read-tree", "-m", "-u", before, after)
        if commit:
            git.run("read-tree", "--reset", commit)
            moved = [f"refs/heads/{branch}"] if branch else ["--no-deref", "HEAD"]
            _settle_sparse_checkout(planned)
            git.run("update-ref", "-m", "runsync import", *moved, commit)
        if branch and branch != git.branch():
            git.run("symbolic-ref", "-m", "runsync import", "HEAD", f"refs/heads/{branch}")
    except GitError:
        scratch.run("read-tree", "--reset", after)
        scratch.run("read-tree", "--reset", "-u", before)
        git.ask("read-tree", *_index_of(head))
        raise


def _settle_sparse_checkout(planned: Plan) -> None:
    """Outside it, uncommitted work must show, and a new commit's files must not look deleted."""
    git, scratch = planned.git, planned.scratch
    if git.ask("config", "--type=bool", "core.sparseCheckout") != "true":
        return
    work = _differences(scratch, planned.commit, planned.after)
    tracked = [each.path for each in work if each.old_mode != _ABSENT]
    files = (each.path for each in work if each.new_mode not in (_ABSENT, _SUBMODULE))
    unwritten = _listed(path for path in files if not os.path.lexists(git.top / path))
    scratch.run("update-index", "--no-skip-worktree", "-z", "--stdin", stdin=unwritten)
    scratch.run("checkout-index", "-u", "-z", "--stdin", stdin=unwritten)
    committed = _differences(scratch, git.commit(), planned.commit)
    new = (each.path for each in committed if each.new_mode != _ABSENT)
    outside = [path for path in new if not os.path.lexists(git.top / path)]
    for flag, paths in (("--skip-worktree", outside), ("--no-skip-worktree", tracked)):
        git.run("update-index", flag, "-z", "--stdin", stdin=_listed(paths))


def _listed(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def _in_scratch(git: Git, folder: Path) -> Git:
    """The same repository, but its index and any new objects are in `folder`."""
    (folder / "objects/info").mkdir(parents=True)
    (folder / "objects/info/alternates").write_bytes(bytes(git.own_path("objects")) + b"\n")
    with suppress(FileNotFoundError):  # its timestamps spare git from reading every file
        shutil.copy2(git.own_path("index"), folder / "index")
    places = {"GIT_OBJECT_DIRECTORY": f"{folder}/objects", "GIT_INDEX_FILE": f"{folder}/index"}
    return git._replace(environment=places | _AUTHOR)


def _without_filters(git: Git) -> Git:
    keys = (git.ask("config", "-z", "--name-only", "--get-regexp", r"^filter\.") or "").split("\0")
    return git._replace(settings={k: "false" if k.endswith(".required") else "" for k in keys[:-1]})


def _working_tree(scratch: Git, paths: Mapping[str, bool]) -> str:
    """Unfiltered, because a filter such as Git LFS would keep the content on this machine."""
    scratch.run("read-tree", *_index_of(scratch.commit()))
    # Removals come first, since a file may have taken the place of a folder.
    files = [p for p, is_gone in paths.items() if not is_gone and _is_file(scratch.top, p)]
    removed = [p for p in sorted(paths.keys() - files) if not is_repository(scratch, p)]
    for flags, names in ((["--force-remove"], removed), (["--add", "--replace"], files)):
        _without_filters(scratch).run("update-index", *flags, "-z", "--stdin", stdin=_listed(names))
    return scratch.run("write-tree")


def _index_of(commit: str | None) -> list[str]:
    return ["--reset", commit] if commit else ["--empty"]


def _is_file(top: Path, path: str) -> bool:
    if any((top / parent).is_symlink() for parent in parents_of(path)):
        return False
    return (top / path).is_symlink() or (top / path).is_file()


def is_repository(git: Git, path: str) -> bool:
    """A submodule or a nested repository, whose own changes are not carried."""
    return not (git.top / path).is_symlink() and os.path.lexists(git.top / path / ".git")


def _take_pack(git: Git, pack: Path) -> None:
    """--strict refuses a tree that has `.git`, `..` or the same name twice."""
    bounded = git._replace(environment={**git.environment, "GIT_ALLOC_LIMIT": "64m"})
    with pack.open("rb") as file:
        bounded.run("index-pack", "--strict", "--stdin", stdin=file)


def _refuse_expansion(git: Git, own: str, carried: Sequence[str | None]) -> None:
    """A few trees that name each other can hold a billion paths.

    diff-tree would gather them all before it prints any. ls-tree prints as it goes, so the limit on
    git's output stops it, and with -t that holds for empty folders too.
    """

    def paths_in(tree: str) -> int:
        return git.run("ls-tree", "-r", "-t", "-z", "--name-only", tree).count("\0")

    if max(map(paths_in, filter(None, carried))) > paths_in(own) + 2 * MAX_FILES:
        raise GitError(f"they change over {MAX_FILES:,} files")


def _differences(git: Git, old: str | None, new: str | None) -> list[Difference]:
    ends = [end or git.run("mktree") for end in (old, new)]
    fields = git.items("diff-tree", "-r", "-z", "--no-renames", *ends, "--")
    heads = (head[1:].split() for head in fields[::2])
    return [Difference(h[0], h[1], h[3], p) for h, p in zip(heads, fields[1::2], strict=True)]


def _hooks_folder(git: Git) -> Path:
    """A project may keep its hooks among its files, as husky does."""
    values = git.run("config", "-z", "--type=path", "--get-all", "core.hooksPath").split("\0")
    return git.top / (values[-3] if len(values) > 2 else ".git")  # the last value is runsync's own


def _check_content(git: Git, differences: Sequence[Difference], barred: Sequence[Path]) -> None:
    if len(differences) > MAX_FILES:
        raise GitError(f"they change over {MAX_FILES:,} files")
    for each in differences:
        if git.is_below(each.path, barred):
            raise GitError(f"{each.path} is among the agent's own files or git's hooks")
    blobs = "".join(f"{d.blob}\n" for d in differences if d.new_mode not in (_ABSENT, _SUBMODULE))
    sizes = git.run("cat-file", "--batch-check=%(objectsize)", stdin=blobs.encode()).split()
    if not all(map(str.isdigit, sizes)) or sum(map(int, sizes)) > MAX_SIZE:
        raise GitError(f"their files are incomplete, or over {MAX_SIZE:,} bytes")


def _require_clean(
    git: Git, uncommitted: Collection[str], differences: Sequence[Difference], stood: Checkout
) -> None:
    """Files that are already as the changes would leave them are those of a killed import."""
    changing = {each.path for each in differences}
    dirty = [path for path in uncommitted if path in changing]
    staged = git.ask("diff-index", "--cached", "--name-only", "-z", "HEAD", "--")
    if staged and git.ask("diff-index", "--cached", "--quiet", stood.commit or "HEAD") is None:
        dirty += staged.split("\0")[:-1]
    if dirty:
        raise ConflictError(
            f"Not imported: {git.top} has uncommitted changes in "
            f"{count(len(set(dirty)), 'file')}, such as {dirty[0]}",
            "--with-changes needs a clean tree. Commit or stash them, or import without it.",
        )
    if git.is_mid_merge():
        raise ConflictError(
            f"Not imported: {git.top} is in the middle of a merge or a rebase",
            "Finish or abort it, or import without --with-changes.",
        )
    for each in differences:
        if ignored := _in_the_way(git.top, each, changing):
            raise ConflictError(
                f"Not imported: the changes would overwrite {git.top / ignored}, "
                "which git does not track",
                "Move it away, or import without --with-changes.",
            )


def _in_the_way(top: Path, each: Difference, changing: set[str]) -> str | None:
    """git itself overwrites ignored files without asking."""
    if each.old_mode != _ABSENT:
        return None
    for parent in reversed(list(parents_of(each.path))):
        if _is_file(top, parent):
            return None if parent in changing else parent
    if _is_file(top, each.path):
        return each.path
    inside = (str(file.relative_to(top)) for file in (top / each.path).rglob("*"))
    return next((path for path in inside if _is_file(top, path) and path not in changing), None)


def _branch(scratch: Git, stood: Checkout) -> str | None:
    """The session's branch, if it can be created or moved forward here."""
    head, name, ref = scratch.commit(), stood.branch, f"refs/heads/{stood.branch}"

    def is_carried_on(old: str | None) -> bool:
        words = ("merge-base", "--is-ancestor", old or "", stood.commit or "")
        return old is None or scratch.ask(*words) is not None

    if not is_carried_on(head) and not (
        stood.commit and scratch.run("for-each-ref", "--count=1", "--contains", "HEAD")
    ):
        raise ConflictError(
            f"Not imported: {scratch.top} is on commits that the changes would leave behind",
            "Put them on a branch, or import without --with-changes.",
        )
    if name is None:
        return scratch.branch() if head == stood.commit else None
    if scratch.ask("check-ref-format", "--branch", name) != name:
        raise UsageError(f"Not imported: {name} is not a branch name", "Leave out --with-changes.")
    worktrees = scratch.run("worktree", "list", "--porcelain").split("\n")
    is_elsewhere = f"branch {ref}" in worktrees and scratch.branch() != name
    if is_carried_on(scratch.commit(ref)) and not is_elsewhere:
        return name
    if head == stood.commit:
        return scratch.branch()
    if is_elsewhere:
        raise ConflictError(
            f"Not imported: another worktree of {scratch.top} has the branch {name}",
            "Name that one with --project.",
        )
    raise ConflictError(
        f"Not imported: the branch {name} in {scratch.top} has commits that the session's lacks",
        f"Keep them with {command('git', '-C', scratch.top, 'branch', '-m', name, f'{name}-here')}"
        ", and import again.",
    )
