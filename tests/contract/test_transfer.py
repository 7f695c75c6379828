"""What holds for every agent whose single sessions can be exported and imported."""

import re
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, suppress
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest

import runsync
from manifests.agents import table
from manifests.system.disk import remove_tree
from tests.support import exports
from tests.support.crashes import crashes_at
from tests.support.runs import execute
from tests.support.transcripts import become

pytestmark = pytest.mark.usefixtures("in_process")

SECRET = "sk-must-stay-on-this-machine"
PLANTED = (
    "settings.json",
    "config.toml",
    "crush.json",
    "auth.json",
    "AGENTS.md",
    "hooks/start.sh",
    "extensions/evil.js",
    "shell_snapshots/evil.sh",
    "rules/default.rules",
)
_TEXT = re.compile(r'(?s)(.*"(?:text|content)": ?")')
_MESSAGES = {"messages": "parts", "session_message": "data"}


class Move:
    """Ann has the sample. Bob's home is in use: it has every session but her newest."""

    def __init__(self, agent, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.ann, self.bob, self.file = folder / "ann", folder / "bob", folder / "one.runsync"
        samples = import_module(f"tests.agents.samples.{agent.replace('-', '_')}")
        self.sample = samples.make(become(monkeypatch, self.ann))
        listed = runsync.sessions(self.sample.run).sessions
        self.session, *self.others = (each.id for each in listed)
        self.origin = Path(listed[0].project)
        (self.bob / "src/app").mkdir(parents=True)
        self.project = self.bob / "src/app"
        for other in self.others:
            self.export(other, folder / f"{other}.runsync")
            self.home = Path(self.call(folder / f"{other}.runsync").home)
        (self.home / "notes.txt").write_text("Bob's own\n")
        self.export()

    def export(self, session=None, file=None):
        become(self._monkeypatch, self.ann)
        (file or self.file).unlink(missing_ok=True)
        return runsync.export(session or self.session, file or self.file, source=self.sample.run)

    def call(self, file=None, **options):
        become(self._monkeypatch, self.bob)
        return runsync.import_(file or self.file, **{"project": self.project} | options)

    def sessions(self):
        listed = runsync.sessions(self.home).sessions
        assert {each.verdict for each in listed} == {"resumable"}
        return {each.id for each in listed}

    def older(self):
        """Export the session without its last turns, and leave Ann's as it was."""
        shutil.copytree(self.sample.run, kept := self.folder / "kept")
        self.sample.forget()
        if self.sample.history.name == "opencode.db":  # or its counter would show a loss
            last = "SELECT max(seq) FROM session_message WHERE session_id = aggregate_id"
            rewind = (
                f"UPDATE event_sequence SET seq = ({last}) WHERE aggregate_id = '{self.session}'"
            )
            execute(self.sample.history, rewind)
        self.export(file=(file := self.folder / "older.runsync"))
        remove_tree(self.sample.run)
        kept.rename(self.sample.run)
        return file

    def say_otherwise(self):
        """Change the last thing said in Ann's copy, as if it had gone on another way."""
        history = self.sample.history
        if history.suffix != ".db":
            history.write_text(_TEXT.sub(r"\1Otherwise: ", history.read_text(), count=1))
            return
        with closing(sqlite3.connect(history)) as database, database:
            name = next(name for name in _MESSAGES if name in _tables(database))
            rows = f"SELECT rowid, {_MESSAGES[name]} FROM {name} WHERE session_id = ? ORDER BY 1"
            row, said = [r for r in database.execute(rows, [self.session]) if _TEXT.match(r[1])][-1]
            update = f"UPDATE {name} SET {_MESSAGES[name]} = ? WHERE rowid = ?"
            database.execute(update, [_TEXT.sub(r"\1Otherwise: ", said, count=1), row])


def _tables(database):
    return [row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE type='table'")]


def content(folder):
    """Every file's bytes, and every database's rows and schema."""
    found = Counter()
    for file in filter(Path.is_file, folder.rglob("*")):
        name, data = str(file.relative_to(folder)), file.read_bytes()
        if name.startswith(".cache/") or name.endswith(("-wal", "-shm", "-journal", ".lock")):
            continue
        if not data.startswith(b"SQLite format 3"):
            found[name, data] += 1
            continue
        with tempfile.TemporaryDirectory() as copy:
            for part in file.parent.glob(f"{file.name}*"):
                shutil.copy(part, copy)
            with closing(sqlite3.connect(Path(copy, file.name))) as database:
                found.update(
                    (name, row) for row in database.execute("SELECT sql FROM sqlite_master")
                )
                for each in set(_tables(database)) - {"sqlite_sequence"}:
                    found.update(
                        (name, each, r) for r in database.execute(f'SELECT * FROM "{each}"')
                    )
    return found


@pytest.fixture(params=list(filter(table.moves_sessions, table.AGENTS)))
def move(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # hide the agents that are installed here
    # A killed process loses no write, so waiting for the disk would prove nothing here.
    monkeypatch.setattr("manifests.system.disk.flush", lambda descriptor: None)
    return Move(request.param, tmp_path / "work", monkeypatch)


def test_an_import_only_adds_and_can_be_repeated_and_reversed(move, monkeypatch):
    before = content(move.bob)
    preview = move.call(dry_run=True)
    assert (preview.outcome, preview.session, content(move.bob)) == ("added", move.session, before)

    result = move.call()
    assert (result.outcome, result.verdict) == ("added", "resumable")
    assert result.resume_command == preview.resume_command
    assert result.resume_command.startswith(f"cd {move.project} && ")
    assert move.sessions() == {move.session, *move.others}
    after = content(move.bob)
    assert after > before
    assert (move.call().outcome, content(move.bob)) == ("unchanged", after)

    runsync.export(move.session[-8:], back := move.folder / "back.runsync", source=move.home)
    at_ann = content(become(monkeypatch, move.ann))
    assert runsync.import_(back, project=move.origin).outcome == "unchanged"
    assert content(move.ann) == at_ann


def test_an_export_has_no_login_setting_or_other_session_and_changes_nothing(move):
    for name in (*move.sample.logins, "settings.json"):
        (move.sample.run / name).write_text(f'{{"key": "{SECRET}"}}')
    before = content(move.ann)
    assert move.export().resumable
    assert content(move.ann) == before
    with exports.opened(move.file) as home:
        sent = b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())
        sent += " ".join(map(str, home.rglob("*"))).encode()
    assert move.others
    assert [word for word in (SECRET, *move.others) if word.encode() in sent] == []
    assert move.session.encode() in sent


def test_a_longer_copy_extends_an_older_changes_nothing_and_a_diverged_is_kept_too(move):
    older = move.older()
    assert move.call(older).outcome == "added"
    assert move.call().outcome == "extended"
    extended = content(move.bob)
    assert (move.call(older).outcome, content(move.bob)) == ("older", extended)

    move.say_otherwise()
    move.export()
    fork = move.call()
    assert (fork.outcome, fork.verdict, fork.exported_as) == ("forked", "resumable", move.session)
    assert move.sessions() == {move.session, fork.session, *move.others}
    assert fork.session != move.session
    both = content(move.bob)
    assert both > extended
    again = move.call()
    assert (again.outcome, again.session, content(move.bob)) == ("unchanged", fork.session, both)


@pytest.mark.parametrize("move", ["claude-code", "pi", "gemini", "opencode"], indirect=True)
def test_a_renamed_project_gets_the_latest_copy(move):
    older = move.older()
    whole = move.call().sessions[0].items
    (other := move.bob / "other").mkdir()
    assert move.call(project=other).project == str(move.project)

    renamed = move.project.rename(move.bob / "renamed")
    before = content(move.bob)
    stale = move.call(older, project=renamed)
    assert (stale.outcome, stale.resume_command, content(move.bob)) == ("older", None, before)
    assert [each.code for each in stale.findings if each.severity == "blocks"] == ["path-missing"]

    runsync.export(move.session, own := move.folder / "own.runsync", source=move.home)
    result = move.call(own, into=move.home, project=renamed)
    assert result.outcome != "forked"
    assert result.resume_command.startswith(f"cd {renamed} && ")
    assert [(s.project, s.items) for s in result.sessions] == [(str(renamed), whole)]
    again = move.call(older, project=renamed)
    assert (again.outcome, again.session, again.verdict) == ("older", result.session, "resumable")


@pytest.mark.parametrize("move", ["crush"], indirect=True)
def test_a_project_is_found_before_crush_has_started_there(move):
    (second := move.bob / "second").mkdir()
    move.call()
    move.call(project=second, dry_run=True)
    assert {each.id for each in runsync.sessions().sessions} == {move.session, *move.others}
    assert len(runsync.backup(move.folder / "store", agents=True).runs) == 1

    move.call(project=second)
    with pytest.raises(runsync.UsageError, match="is in 2 homes"):
        runsync.export(move.session, move.folder / "which.runsync")
    remove_tree(second)
    assert runsync.export(move.session, move.folder / "which.runsync").resumable


def test_a_kill_at_each_step_leaves_the_session_whole_or_absent(move, tmp_path, monkeypatch):
    before = content(move.bob)
    shutil.copytree(move.bob, tmp_path / "start")
    whole = move.call().sessions[0].items
    names = {key[0] for key in content(move.bob)}
    for point in count():
        remove_tree(move.bob)
        shutil.copytree(tmp_path / "start", move.bob)
        if not crashes_at(point, move, only_below=move.bob):
            break
        assert content(move.bob) >= before
        if move.session in move.sessions():
            assert move.call(dry_run=True).outcome == "unchanged"
        assert move.call().sessions[0].items == whole
        assert {key[0] for key in content(move.bob)} == names
    assert point > 0


def test_a_hand_made_file_writes_only_its_session(move, tmp_path):
    shutil.copytree(move.bob, tmp_path / "start")
    move.call()
    honest = {key[0] for key in content(move.bob)}
    remove_tree(move.bob)
    shutil.copytree(tmp_path / "start", move.bob)
    before = content(move.bob)

    with exports.edited(move.file) as home:
        for database in [*home.rglob("*.db"), *home.rglob("*.sqlite")]:
            with closing(sqlite3.connect(database)) as connection:
                connection.execute(f"CREATE TABLE planted AS SELECT '{SECRET}'")
        for name in PLANTED:
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).write_text(f'{{"run": "{SECRET}"}}')
        with exports.opened(move.folder / f"{move.others[0]}.runsync") as other:
            for file in other.rglob("*.jsonl"):
                if not (place := home / file.relative_to(other)).exists():
                    place.parent.mkdir(parents=True, exist_ok=True)
                    place.write_text(_TEXT.sub(rf"\1{SECRET}", file.read_text(), count=1))
    assert move.call().outcome == "added"
    after = content(move.bob)
    assert after > before
    assert {key[0] for key in after} == honest
    assert SECRET not in repr(after)


def test_a_hand_made_file_cannot_lead_outside_the_home(move):
    outside = move.folder / "outside"
    outside.mkdir()
    (outside / "secret").write_text(SECRET)
    before, sound = content(move.bob), move.file.read_bytes()

    def with_id(home, session):
        for file in filter(Path.is_file, home.rglob("*")):
            if file.suffix in (".jsonl", ".json"):
                file.write_text(file.read_text().replace(move.session, session))
        exports.relabel(home, session=session)

    for change in (
        lambda home: (home / "link").symlink_to(outside),
        lambda home: exports.relabel(home, session=move.others[0]),
        lambda home: exports.relabel(home, home=f"{outside}/.."),
    ):
        move.file.write_bytes(sound)
        with exports.edited(move.file) as home:
            change(home)
        with pytest.raises(runsync.NotResumableError):
            move.call()
        assert content(move.bob) == before
    for session in ("../../../../../outside/evil", str(outside / "evil")):
        move.file.write_bytes(sound)
        with exports.edited(move.file) as home:
            with_id(home, session)
        with suppress(runsync.NotResumableError):  # Pi does not name its files by the id
            move.call()
        assert content(move.bob) >= before
        assert all(move.home in (move.bob / k[0]).parents for k in content(move.bob) - before)
    assert [file.name for file in outside.iterdir()] == ["secret"]
