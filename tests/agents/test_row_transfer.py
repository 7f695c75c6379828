"""Single sessions of Crush and opencode, which are rows of a database that all sessions share."""

import hashlib
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from manifests.agents import table
from manifests.agents.opencode.moving.projects import project_at
from manifests.agents.opencode.schema import ONE, TWO
from manifests.base.errors import ConflictError, NotFoundError, NotResumableError
from manifests.contract.transfer import Arrival, Home
from manifests.sessions import extracts
from tests.support import crush, opencode
from tests.support.runs import crash_after, query, tree


def sql(database, script):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(script)


def dump(database):
    with closing(sqlite3.connect(database)) as connection:
        return {line for line in connection.iterdump() if line.startswith("INSERT")}


class Machine(NamedTuple):
    kind: str
    database: Path
    project: Path
    session: str  # it has a sub-agent

    @property
    def agent(self):
        return self.kind.rstrip("12")

    @property
    def home(self):
        return Home(self.database.parent, self.database.parent)

    @property
    def sessions(self):
        return {"crush": "sessions", "opencode1": "session", "opencode2": "session_v2"}[self.kind]

    def extract(self, session=None):
        top = self.project.parent / "extracts"
        folder = top / str(len(list(top.glob("*"))))
        return extracts.extract(self.agent, self.home, session or self.session, folder)

    def merge(self, incoming, session=None, dry_run=False):
        to = Arrival(self.home.path, self.project, dry_run)
        return table.transfer(self.agent).merge(incoming, session or self.session, to)

    def judged(self):
        return {each.id: each for each in extracts.judge(self.agent, self.home).header.sessions}

    def prompt(self, text, session=None):
        name, session = text.encode().hex(), session or self.session
        times = "1999999999999, 1999999999999"
        user = json.dumps({"role": "user", "time": {"created": 1}})
        part = json.dumps({"type": "text", "text": text})
        parts = json.dumps([{"type": "text", "data": {"text": text}}])
        counter = f"event_sequence WHERE aggregate_id = '{session}'"
        scripts = {
            "crush": "INSERT INTO messages (id, session_id, role, parts, created_at, updated_at) "
            f"VALUES ('{name}', '{session}', 'user', '{parts}', 1999999999, 1999999999)",
            "opencode1": "INSERT INTO message "
            f"VALUES ('msg_{name}', '{session}', {times}, '{user}');"
            f"INSERT INTO part VALUES ('prt_{name}', 'msg_{name}', '{session}', {times}, '{part}')",
            "opencode2": f"UPDATE {counter.replace('WHERE', 'SET seq = seq + 1 WHERE')};"
            f"INSERT INTO session_message SELECT 'msg_{name}', '{session}', 'user', seq, {times}, "
            f"'{json.dumps({'text': text})}' FROM {counter}",
        }
        sql(self.database, scripts[self.kind])

    def delete(self):
        parent = "parent_session_id" if self.kind == "crush" else "parent_id"
        family = f"'{self.session}' IN (id, {parent})"
        sql(self.database, f"PRAGMA foreign_keys=ON; DELETE FROM {self.sessions} WHERE {family}")


def machine(kind, folder):
    if kind == "crush":
        project = crush.project(folder, "clean")
        return Machine(kind, project / crush.DATABASE, project, crush.OLDER)
    home = opencode.home(folder, int(kind[-1]))
    sql(home.database, "PRAGMA wal_checkpoint")
    return Machine(kind, home.database, home.project, home.oldest)


@pytest.fixture(params=["crush", "opencode1", "opencode2"])
def pair(request, tmp_path):
    """Two used homes, of which only the first has the session."""
    laptop, server = (machine(request.param, tmp_path / name) for name in ("laptop", "server"))
    server.delete()
    for name in ("tool-output", "shell"):
        shutil.rmtree(server.home.path / name, ignore_errors=True)
    return laptop, server


only_opencode = pytest.mark.parametrize("pair", ["opencode1", "opencode2"], indirect=True)


def test_a_session_goes_there_and_back_and_forks(pair):
    laptop, server = pair
    others, first = dump(server.database), laptop.extract()
    assert server.merge(first, dry_run=True).outcome == "added"
    assert dump(server.database) == others
    assert [server.merge(first).outcome for _ in range(2)] == ["added", "unchanged"]
    here, there = laptop.judged()[laptop.session], server.judged()[laptop.session]
    assert (there.verdict, there.project) == ("resumable", str(server.project))
    assert (there.title, there.items, there.updated) == ("Job alpha1", here.items, here.updated)
    assert here.updated.year == 2026
    assert here.size > 1000

    server.prompt("on the server")
    assert server.merge(first).outcome == "older"
    assert laptop.merge(server.extract()).outcome == "extended"
    assert laptop.judged()[laptop.session].items == here.items + 1

    server.prompt("left")
    laptop.prompt("right")
    before, fork = dump(server.database), server.merge(laptop.extract())
    assert fork.outcome == "forked"
    assert fork.session in fork.resume_command
    assert dump(server.database) > before
    assert server.merge(laptop.extract())[:2] == ("unchanged", fork.session)
    laptop.prompt("further")
    assert server.merge(laptop.extract())[:2] == ("extended", fork.session)
    forked = server.judged()[fork.session]
    assert (forked.verdict, forked.items) == ("resumable", here.items + 3)
    assert forked.title == "Job alpha1 (imported)"
    assert {row for row in others if "event" not in row} <= dump(server.database)
    parent = "parent_session_id" if laptop.kind == "crush" else "parent_id"
    assert query(
        server.database, f"SELECT 1 FROM {server.sessions} WHERE {parent} = '{fork.session}'"
    )


def test_an_extract_has_no_byte_of_another_session_or_of_a_login(pair):
    laptop, _ = pair
    if laptop.agent == "opencode":
        sql(laptop.database, opencode.log_in("SECRET") + "UPDATE project SET commands = 'SECRET'")
    if laptop.kind == "opencode1":
        share = f"'{laptop.session}', 'id', 'SECRET', 'url', 1, 1"
        sql(laptop.database, f"INSERT INTO session_share VALUES ({share})")
    before, extracted = tree(laptop.home.path), laptop.extract()
    assert tree(laptop.home.path) == before
    content = b"".join(f.read_bytes() for f in extracted.path.rglob("*") if f.is_file())
    assert b"Job alpha1" in content
    for other in ("SECRET", "Job alpha2", *(set(laptop.judged()) - {laptop.session})):
        assert other.encode() not in content
    (session,) = extracts.judge(laptop.agent, extracted).header.sessions
    assert session == laptop.judged()[laptop.session]
    with pytest.raises(NotFoundError):
        laptop.extract("unknown")


def test_an_extract_shows_a_lost_message(pair):
    laptop, _ = pair
    name = {"crush": "messages", "opencode1": "message", "opencode2": "session_message"}[
        laptop.kind
    ]
    own = f"SELECT rowid FROM {name} WHERE session_id = '{laptop.session}' ORDER BY 1 LIMIT 1, 1"
    sql(laptop.database, f"DELETE FROM {name} WHERE rowid = ({own})")
    findings = extracts.judge(laptop.agent, laptop.extract()).header.findings
    assert "history-damaged" in {found.code for found in findings}


def test_versions_and_search(pair):
    laptop, _ = pair
    transfer = table.transfer(laptop.agent)
    before = transfer.versions(laptop.home)
    assert list(before) == list(laptop.judged())
    laptop.prompt('Die Größe <of> "it", ОШИБКА')
    after = transfer.versions(laptop.home)
    assert {name for name in after if after[name] != before[name]} == {laptop.session}
    for text in ('größe <OF> "it"', "ошибка"):
        assert transfer.search(laptop.home, text) == {laptop.session}
    for text in ("type", laptop.session, "%", "Gr_ße"):
        assert transfer.search(laptop.home, text) == set()


@pytest.mark.parametrize("pair", ["crush"], indirect=True)
def test_a_view_in_place_of_a_table_is_never_run(pair):
    laptop, _ = pair
    endless = "WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT m.* FROM n, m"
    sql(laptop.database, f"ALTER TABLE sessions RENAME TO m; CREATE VIEW sessions AS {endless}")
    with pytest.raises(NotResumableError, match="cannot be used"):
        table.transfer("crush").versions(laptop.home)
    with pytest.raises(NotFoundError):
        laptop.extract()


def test_a_home_without_a_database_gets_no_code_from_the_file(pair):
    laptop, server = pair
    shutil.rmtree(server.home.path)
    incoming = laptop.extract()
    trigger = f"CREATE TRIGGER planted AFTER INSERT ON {server.sessions} BEGIN SELECT 1; END"
    sql(incoming.path / laptop.database.name, trigger)
    assert server.merge(incoming, dry_run=True).outcome == "added"
    assert not server.home.path.exists()
    assert server.merge(incoming).outcome == "added"
    assert [each.verdict for each in server.judged().values()] == ["resumable"]
    names = "SELECT m.name, c.name FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c"
    assert set(query(server.database, names)) == set(query(laptop.database, names))


@only_opencode
def test_an_unknown_schema_does_not_become_a_new_homes(pair):
    laptop, server = pair
    sql(laptop.database, f"ALTER TABLE {laptop.sessions} ADD COLUMN mode DEFAULT 'all'")
    assert f"{laptop.sessions}.mode" in server.merge(laptop.extract()).notes[0]
    shutil.rmtree(server.home.path)
    with pytest.raises(NotResumableError, match="does not exist"):
        server.merge(laptop.extract())
    assert not server.home.path.exists()


def test_a_sub_agent_with_the_id_of_another_session_leaves_that_alone(pair):
    laptop, server = pair
    victim = next(name for name in server.judged())
    parent = "parent_session_id" if laptop.kind == "crush" else "parent_id"
    adopt = f"UPDATE {laptop.sessions} SET {parent} = '{laptop.session}' WHERE id = '{victim}'"
    sql(laptop.database, adopt)
    laptop.prompt("planted", victim)
    before = dump(server.database)
    assert server.merge(laptop.extract()).outcome == "forked"
    assert dump(server.database) > before
    assert not [row for row in dump(server.database) - before if f",'{victim}'," in row]


@pytest.mark.parametrize("pair", ["opencode1"], indirect=True)
def test_a_part_cannot_join_another_sessions_message(pair):
    laptop, server = pair
    ((message,),) = query(server.database, "SELECT min(id) FROM message")
    sql(laptop.database, f"UPDATE part SET message_id = '{message}' WHERE rowid = 1")
    before = dump(server.database)
    with pytest.raises(NotResumableError, match="not its own"):
        server.merge(laptop.extract())
    assert dump(server.database) == before


@contextmanager
def running(database, *words):
    """A process with the database open, whose first argument is the name of its script."""
    code = f"import sqlite3; c = sqlite3.connect({str(database)!r})\n"
    code += "c.execute('SELECT * FROM sqlite_master').fetchall(); print(flush=True); input()"
    (script := database.parent.parent / words[0]).write_text(code)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *words], cwd=script.parent, **pipes) as process:
        assert process.stdout.readline()
        try:
            yield
        finally:
            process.communicate(b"\n")


def test_a_session_that_may_be_open_is_not_changed(pair):
    laptop, server = pair
    other = next(iter(server.judged()))
    with running(server.database, "serve"):
        assert server.merge(laptop.extract()).outcome == "added"
    laptop.prompt("more")
    longer = laptop.extract()
    for words in (["serve"], ["run", "--continue"], ["run", "--session", laptop.session]):
        with running(server.database, *words), pytest.raises(ConflictError, match="may be open"):
            server.merge(longer)
    with running(server.database, "run", "--session", other):
        assert server.merge(longer).outcome == "extended"


def test_a_kill_before_the_commit_leaves_no_row(pair):
    laptop, server = pair
    before, incoming = dump(server.database), laptop.extract()
    code = f"""
import os
from pathlib import Path, PosixPath
from manifests.agents import table
from manifests.agents.kit.session_rows import RowMerge
from manifests.contract.transfer import Arrival, Home
write = RowMerge._write
RowMerge._write = lambda *arguments: (write(*arguments), os._exit(9))
to = {Arrival(server.home.path, server.project, False)!r}
table.transfer({laptop.agent!r}).merge({incoming!r}, {laptop.session!r}, to)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 9
    assert dump(server.database) == before
    assert server.merge(incoming).outcome == "added"
    assert not list(server.home.path.glob("runsync-*"))


@only_opencode
def test_tool_output_comes_along_and_replaces_no_file(pair):
    laptop, server = pair
    incoming = laptop.extract()
    (output,) = (f for f in incoming.path.rglob("*_*") if f.is_file())
    (taken := server.home.path / output.relative_to(incoming.path)).parent.mkdir(parents=True)
    taken.write_text("another session's")
    server.merge(incoming)
    (added,) = set(taken.parent.iterdir()) - {taken}
    assert (taken.read_text(), added.read_bytes()) == ("another session's", output.read_bytes())
    assert any(str(added) in row for row in dump(server.database))
    assert laptop.merge(server.extract()).outcome == "unchanged"


@only_opencode
def test_permissions_are_named_and_only_denials_arrive(pair):
    laptop, server = pair
    names = ("permission", "pattern", "action")
    names = names if laptop.kind == "opencode1" else ("action", "resource", "effect")
    allow, deny = (dict(zip(names, ("bash", "*", it), strict=True)) for it in ("allow", "deny"))
    sql(laptop.database, f"UPDATE {laptop.sessions} SET permission = '{json.dumps([deny, allow])}'")
    assert server.merge(laptop.extract()).permissions == ("bash * allow",)
    own = f"SELECT permission FROM {server.sessions} WHERE id = '{laptop.session}'"
    assert json.loads(query(server.database, own)[0][0]) == [deny]


@pytest.mark.parametrize("pair", ["opencode1"], indirect=True)
def test_undo_is_given_no_file_to_delete(pair):
    laptop, server = pair
    patches = "SELECT json_array_length(data, '$.files') FROM part WHERE data ->> 'type' = 'patch'"
    patches += f" AND session_id = '{laptop.session}'"
    server.merge(laptop.extract())
    server.prompt("more")
    assert laptop.merge(server.extract()).outcome == "extended"
    assert (query(laptop.database, patches), query(server.database, patches)) == ([(1,)], [(0,)])


@pytest.mark.parametrize("pair", ["opencode2"], indirect=True)
def test_nothing_arrives_that_would_run_by_itself_or_reach_other_sessions(pair):
    laptop, server = pair
    session, picture = laptop.session, hashlib.sha256(b"picture").hexdigest()
    sql(
        laptop.database,
        f"""UPDATE session_v2 SET time_suspended = 1 WHERE id = '{session}';
        INSERT INTO session_inbox VALUES ('msg_q', '{session}', 'user', '{{}}', 'queue', 99, 1);
        INSERT INTO blob VALUES ('{picture}', 'image/png', 7, 1, 1, CAST('picture' AS BLOB), 1);
        INSERT INTO blob_ref VALUES ('{session}', 'msg_1', '{picture}', 1);
        UPDATE instruction_blob SET value = '"planted"'""",
    )
    sql(server.database, "DELETE FROM instruction_state; DELETE FROM instruction_blob")
    assert "left out 1 queued prompt" in server.merge(laptop.extract()).notes[0]
    assert server.judged()[session].status == ""
    assert query(server.database, "SELECT data FROM blob") == [(b"picture",)]
    assert not [row for row in dump(server.database) if "planted" in row or "msg_q" in row]
    sql(laptop.database, "UPDATE blob SET data = x'00'")
    with pytest.raises(NotResumableError, match="does not match its hash"):
        server.merge(laptop.extract())


def test_a_session_of_the_other_line_is_refused(tmp_path):
    one, two = (machine(kind, tmp_path / kind) for kind in ("opencode1", "opencode2"))
    for source, target in ((one, two), (two, one)):
        with pytest.raises(NotResumableError, match="would not read it"):
            target.merge(source.extract(), source.session)


def test_a_project_gets_the_id_that_opencode_gives_it(tmp_path):
    def sha1(text):
        return hashlib.sha1(text.encode()).hexdigest()

    def git(line):
        return subprocess.check_output(["git", "-C", tmp_path, *line.split()], text=True).strip()

    (folder := tmp_path / "src").mkdir()
    assert project_at(folder, ONE).id == "global"
    assert project_at(folder, TWO).id == sha1(f"directory:{folder}")
    git("init -q")
    git("-c user.name=A -c user.email=a@example.invalid commit -q --allow-empty -m Start")
    assert project_at(folder, ONE).id == git("rev-parse HEAD")
    for url in ("git@Example.invalid:team/app.git", "https://me@example.invalid:8443/team/app/"):
        git(f"config remote.origin.url {url}")
        assert project_at(folder, TWO).id == sha1("git-remote:example.invalid/team/app")
    assert project_at(folder, ONE).session_columns()["path"] == "src"


@pytest.mark.parametrize("pair", ["crush"], indirect=True)
def test_crush_keeps_its_counter_and_text_that_is_not_utf8(pair):
    laptop, server = pair
    crash_after(laptop.database, "UPDATE files SET content = CAST(x'e9' AS TEXT)")
    server.merge(laptop.extract())
    own = f"WHERE session_id = '{laptop.session}'"
    files = query(server.database, f"SELECT hex(content), typeof(content) FROM files {own}")
    assert set(files) == {("E9", "text")}
    counted = "SELECT message_count - (SELECT count(*) FROM messages WHERE session_id = s.id)"
    assert set(query(server.database, f"{counted} FROM sessions s")) == {(0,)}


def test_crushs_homes_are_its_listed_projects_and_the_current_one(
    tmp_path, scratch_home, monkeypatch
):
    (listing := scratch_home / ".local/share/crush/projects.json").parent.mkdir(parents=True)
    projects = [{"path": "/a", "data_dir": "/a/.crush"}, {"path": "/b", "data_dir": "/data"}, 7]
    listing.write_text(json.dumps({"projects": projects}))
    for name in (".git", ".crush", "src"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "src")
    homes = dict(table.specs())["crush"].homes()
    assert homes == [Path("/a/.crush"), Path("/data"), tmp_path / ".crush"]
    assert table.transfer("crush").home_for(Path("/b")) == Path("/data")
