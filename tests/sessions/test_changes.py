"""The project's git state travels with a session, and its changes do if asked."""

import os
import subprocess

import pytest

import runsync
from manifests.sessions.git import repository_of, without_credentials
from syncer.sessions.parcel import PACK
from tests.support import exports
from tests.support.runs import tree
from tests.support.transcripts import NEWER, Home, become

REMOTE = "https://example.com/team/app.git"


def shell(folder, script):
    who = {
        f"GIT_{a}_{b}": "x@example.com" for a in ("AUTHOR", "COMMITTER") for b in ("NAME", "EMAIL")
    }
    settings = {**os.environ, **who, "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(
        ["sh", "-ec", script], cwd=folder, env=settings, text=True
    ).strip()


def files(project):
    found = tree(project, times=False).items()
    return {p: (mode & 0o100, data) for p, (mode, _, data) in found if p.split("/")[0] != ".git"}


class Pair:
    """Two clones. Ann has an unpushed commit on a branch, and uncommitted work."""

    def __init__(self, folder, monkeypatch):
        self._monkeypatch, self.folder, self.file = monkeypatch, folder, folder / "one.runsync"
        self.ann = Home.make("pi", become(monkeypatch, folder / "ann"), "src/app").project
        self.bob = folder / "bob/code/service"
        shell(
            self.ann,
            f"""git init -q -b main --template=; mkdir d; echo .env >.gitignore
            for name in edited gone d/inner becomes-folder; do echo old >$name; done
            git add .; git commit -qm Start; git update-ref refs/remotes/origin/main HEAD
            git remote add origin https://ann:s3cret@example.com/team/app.git
            git clone -q --template= . {self.bob}
            git -C {self.bob} remote set-url origin git@example.com:team/app
            git checkout -qb fix; echo new >committed; git add .; git commit -qm Unpushed
            echo new >edited; rm -r gone d becomes-folder; echo file >d; echo s3cret >.env
            mkdir becomes-folder; printf '\\0\\377' >'becomes-folder/é b'; chmod +x edited
            ln -s edited link; echo other >other.runsync""",
        )

    def export(self, **options):
        become(self._monkeypatch, self.folder / "ann")
        return runsync.export(NEWER, self.file, **options)

    def import_(self, **options):
        become(self._monkeypatch, self.folder / "bob")
        return runsync.import_(self.file, **{"project": self.bob} | options)

    def assert_refused(self, error, message):
        before = tree(self.folder / "bob", times=False)  # git touches objects that it has already
        with pytest.raises(error, match=message):
            self.import_(with_changes=True)
        assert tree(self.folder / "bob", times=False) == before

    def forge(self, script):
        """Replace the changes with the tree whose id `script` prints. `$blob` is some content."""
        self.export(with_changes=True)
        made = shell(self.ann, f"blob=$(echo evil | git hash-object -w --stdin); {script}")
        work = shell(self.ann, f"git commit-tree -p HEAD -m x {made}")
        with exports.edited(self.file) as home:
            packing = f"git pack-objects -q --revs --stdout >{home / PACK}"
            shell(self.ann, f"printf '{work}\\n^main\\n' | {packing}")
            exports.relabel(home, changes=exports.label_of(home)["changes"] | {"work": work})


@pytest.fixture
def pair(tmp_path, monkeypatch, in_process):
    return Pair(tmp_path, monkeypatch)


def test_without_the_flag_the_state_is_recorded_and_the_work_is_mentioned(pair, monkeypatch):
    sent, commit = pair.export(), shell(pair.ann, "git rev-parse HEAD")
    assert (sent.git.remote, sent.git.branch, sent.git.commit) == (REMOTE, "fix", commit)
    assert (sent.unpushed_commits, sent.uncommitted_files, sent.with_changes) == (1, 7, False)
    pair.assert_refused(runsync.UsageError, "exported without")
    monkeypatch.chdir(pair.folder)
    with pytest.raises(runsync.UsageError, match="not on this machine"):
        pair.import_(project=None)
    monkeypatch.chdir(pair.bob / "d")
    result = pair.import_(project=None)
    assert result.project == str(pair.bob)
    assert f"not at the session's commit, {commit[:12]} on fix" in result.notes[0]


def test_the_changes_arrive_whole_and_once(pair):
    at_ann, at_bob = tree(pair.ann, times=False), tree(pair.bob, times=False)
    assert pair.export(with_changes=True).uncommitted_files == 7
    assert tree(pair.ann, times=False) == at_ann
    assert pair.import_(with_changes=True, dry_run=True).changes == "applied"
    assert pair.import_().changes == "available"
    assert tree(pair.bob, times=False) == at_bob

    result = pair.import_(with_changes=True)
    assert (result.changes, result.notes, len(result.changed_files)) == ("applied", [], 8)
    stayed = (".env", "other.runsync")
    assert files(pair.bob) == {p: v for p, v in files(pair.ann).items() if p not in stayed}
    state = "git log --format=%H; git branch --show-current; git status -s | grep -v runsync"
    assert shell(pair.bob, f"git fsck --no-dangling; {state}") == shell(pair.ann, state)
    assert pair.import_(with_changes=True).changes == "already-applied"


def test_an_import_that_was_killed_among_the_files_is_finished(pair):
    pair.export(with_changes=True)
    shell(pair.bob, "rm gone; echo new >committed")
    assert pair.import_(with_changes=True).changes == "applied"
    assert (pair.bob / "edited").read_text() == "new\n"


def test_a_file_that_was_untracked_and_ignored_stays_behind(pair):
    shell(pair.ann, "git rm -qf --cached edited; echo edited >>.gitignore; echo s3cret >edited")
    pair.export(with_changes=True)
    assert pair.import_(with_changes=True).changes == "applied"
    assert not (pair.bob / "edited").exists()


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
@pytest.mark.parametrize("work", ["echo new >d/inner", "mv d/inner d/renamed"])
def test_only_uncommitted_work_is_written_outside_a_sparse_checkout(pair, work, index):
    commit = "mkdir far; echo new >far/file; git add far; git commit -qm Far"
    shell(pair.ann, f"git reset -q --hard; git clean -qfd; {commit}; {work}")
    shell(pair.bob, f"git sparse-checkout set {index} elsewhere; test ! -e d")
    pair.export(with_changes=True)
    outcomes = [pair.import_(with_changes=True).changes for _ in range(2)]
    assert outcomes == ["applied", "already-applied"]
    assert shell(pair.bob, "git status -suall") == shell(pair.ann, "git status -suall")
    assert (files(pair.bob / "d"), (pair.bob / "far").exists()) == (files(pair.ann / "d"), False)


def test_an_unfinished_merge_is_named(pair):
    shell(pair.ann, "git rev-parse main >.git/MERGE_HEAD")
    assert "unfinished merge" in pair.export(with_changes=True).notes[0]


def test_a_failure_puts_the_files_back(pair):
    pair.export(with_changes=True)
    before, lock = files(pair.bob), pair.bob / ".git/refs/heads/fix.lock"
    lock.touch()
    with pytest.raises(runsync.UnavailableError, match="changes were not applied"):
        pair.import_(with_changes=True)
    assert (files(pair.bob), shell(pair.bob, "git status -sb")) == (before, "## main...origin/main")
    lock.unlink()
    assert pair.import_(with_changes=True).changes == "applied"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo mine >edited", "uncommitted changes"),
        ("echo mine >untracked", "uncommitted changes"),
        ("echo mine >edited; git add .; echo old >edited", "uncommitted changes"),
        ("mkdir .git/info; echo link >.git/info/exclude; echo mine >link", "would overwrite"),
        ("echo mine >d/.env", "would overwrite"),
        ("git update-index --assume-unchanged edited; echo mine >edited", "would overwrite"),
        ("git update-index --skip-worktree edited; echo mine >edited", "would overwrite"),
        ("git checkout -qb fix; git commit -q --allow-empty -m Mine", "has commits"),
        ("git checkout -q --detach; git commit -q --allow-empty -m Mine", "leave behind"),
        ("rm -rf .git; git init -q --template=; git add .; git commit -qm Other", "lacks commit"),
    ],
)
def test_work_here_is_never_lost(script, message, pair):
    pair.export(with_changes=True)
    shell(pair.bob, script)
    pair.assert_refused(runsync.ConflictError, message)


def _below(name):
    inner = '$(printf "100755 blob $blob\\tconfig" | git mktree)'
    return f'printf "040000 tree {inner}\\t{name}" | git mktree'


_BOMB = """id=$(printf "100644 blob $blob\\tf" | git mktree)
for level in 1 2 3 4 5 6 7 8 9; do
  id=$(for name in 0 1 2 3 4 5 6 7 8 9; do printf "040000 tree $id\\t$name\\n"; done | git mktree)
done; echo $id"""


@pytest.mark.parametrize(
    "script", [*map(_below, (".git", ".GIT", "..", "hooks")), _BOMB], ids=range(5)
)
def test_hand_made_changes_stay_out_of_git_and_inside_the_project(script, pair):
    shell(pair.bob, "git config core.hooksPath hooks")
    pair.forge(script)
    pair.assert_refused(runsync.NotResumableError, "changes are refused")


def test_nothing_is_run_and_no_link_is_followed(pair):
    (outside := pair.folder / "outside").mkdir()
    shell(pair.ann, "echo '* filter=x' >.gitattributes; mkdir out; echo new >out/file")
    pair.export(with_changes=True)
    shell(
        pair.bob,
        f"""ln -s {outside} out; git add .; git commit -qm Link
        git config filter.x.smudge 'touch {outside}/filter'; mkdir .git/hooks; cd .git/hooks
        for hook in post-checkout post-index-change reference-transaction; do
          printf '#!/bin/sh\\ntouch {outside}/hook' >$hook; chmod +x $hook
        done""",
    )
    assert pair.import_(with_changes=True).changes == "applied"
    assert (pair.bob / "out/file").read_text() == "new\n"
    assert list(outside.iterdir()) == []


def test_settings_among_the_changes_are_named_and_the_users_own_are_out_of_reach(pair):
    shell(pair.ann, "mkdir .claude; echo {} >.claude/settings.json")
    pair.export(with_changes=True)
    assert ".claude/settings.json" in pair.import_(with_changes=True, dry_run=True).notes[0]
    shell(pair.bob, "mv .git .gitignore * ../..; rm -r ../../code")
    with exports.edited(pair.file) as home:
        exports.relabel(home, project_under_home="")
    with pytest.raises(runsync.UsageError, match="holds your home folder"):
        pair.import_(project=None, with_changes=True)


def test_a_project_with_no_commit_yet(pair):
    for project in (pair.ann, pair.bob):
        shell(project, "rm -rf .git ./* .gitignore .env; git init -q -b main --template=")
    shell(pair.ann, "echo new >first")
    assert pair.export(with_changes=True).git.commit is None
    assert pair.import_(with_changes=True).changed_files == ["first"]
    assert shell(pair.bob, "git status -s") == "?? first"


@pytest.mark.parametrize(
    "url",
    [
        "https://s3cret@example.com/team/app",
        "https://ann:s3@cret@Example.com:8443/team/app.git/?token=s3cret",
        "ssh://git@example.com:22/team/app.git",
        "git@example.com:team/app.git",
    ],
)
def test_remotes_lose_their_credentials_and_compare_by_repository(url):
    assert "cret" not in without_credentials(url)
    assert repository_of(without_credentials(url)) == repository_of(REMOTE)
    assert repository_of(url) != repository_of("https://example.com/team/other")
