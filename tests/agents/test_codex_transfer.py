import fcntl
import functools
import itertools
import json
import os
import tarfile
from pathlib import Path

import pytest
import zstandard

import runsync
from manifests.agents.codex.moving import rows
from manifests.agents.codex.moving.arrival import Arriving
from manifests.agents.codex.transfer import TRANSFER
from manifests.base.errors import ConflictError, NotResumableError
from manifests.contract.transfer import Arrival, Home
from manifests.sessions.extracts import extract, judge
from tests.support.codex import CodexHome, id_of, lines
from tests.support.runs import execute, query

RECORDED = Path(__file__).parents[1] / "conformance/recorded/codex/main"
REAL = json.loads((RECORDED / "run.json").read_text())["sessions"]
_NUMBERS = itertools.count()


class User(CodexHome):
    def __init__(self, folder, first_id=1):
        super().__init__(folder)
        self._ticks = itertools.count(first_id)
        self.home = Home(self.path, self.path)

    def export(self, session):
        return extract("codex", self.home, session, self.path.parent / f"out/{next(_NUMBERS)}")

    def take(self, sent, session, dry_run=False):
        return TRANSFER.merge(sent, session, Arrival(self.path, self.project, dry_run))

    def send(self, session, other):
        return other.take(self.export(session), session)

    def head(self, session):
        return Path(
            query(self.index, f"SELECT rollout_path FROM threads WHERE id='{session}'")[0][0]
        )

    def prompts(self, session):
        """As Codex reads them: from the file in the index, back through its bases."""
        data, found = self.head(session).read_bytes(), []
        while True:
            entries = [json.loads(line)["payload"] for line in data.splitlines()]
            found[:0] = [e["content"][0]["text"] for e in entries if e.get("role") == "user"]
            if not (base := entries[0].get("history_base")):
                return [text for text in found if not text.startswith("<")]
            (file,) = self.path.rglob(f"rollout-*{base['thread_id']}.jsonl")
            data = file.read_bytes()[: base["end_byte_offset"]]

    def files(self):
        found = (path for path in self.path.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in found if ".sqlite" not in path.name}

    def sessions(self):
        return set(TRANSFER.versions(self.home))

    def faults(self):
        return [found.code for found in judge("codex", self.home).header.findings]


@pytest.fixture
def laptop(tmp_path):
    return User(tmp_path / "laptop")


@pytest.fixture
def server(tmp_path):
    user = User(tmp_path / "another user", first_id=1000)
    user.own = id_of(user.thread("the server's own"))
    return user


def real_home(folder, generation):
    """Files that Codex wrote: generation 0 is from before the fork, revert and sub-agent."""
    user = User(folder)
    with tarfile.open(RECORDED / "files.tar.xz") as archive:
        for member in archive:
            if member.isfile() and member.name.startswith(f"{generation}/home/"):
                file = folder / member.name.split("/", 2)[2]
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    old = "/tmp/runsync-conformance/codex/first/home"
    execute(
        user.index, f"UPDATE threads SET rollout_path = replace(rollout_path, '{old}', '{folder}')"
    )
    return user


def everything_in(home):
    return b"".join(path.read_bytes() for path in home.path.rglob("*") if path.is_file())


def test_a_real_fork_takes_only_its_part_of_the_base_and_its_rows(tmp_path):
    source, target = real_home(tmp_path / "a", 1), real_home(tmp_path / "b", 0)
    fork, before = REAL["forked"], target.files()
    sent = source.export(fork)
    for other in (b"job undone", b"job foxtrot", b"job alpha", REAL["killed"].encode()):
        assert other not in everything_in(sent)
    assert [session.id for session in judge("codex", sent).header.sessions] == [fork]
    listed = target.sessions()

    merged = target.take(sent, fork)

    assert merged.outcome == "added"
    assert merged.permissions == ("sandbox danger-full-access", "approval policy never")
    assert merged.resume_command.endswith(
        f"codex resume -c sandbox_mode=read-only -c approval_policy=on-request {fork}"
    )
    assert target.prompts(fork) == ["job bravo", "job kept", "job forked"]
    assert target.sessions() == listed | {fork}
    assert before.items() <= target.files().items()
    settings = json.loads(lines(target.head(fork))[-1])["payload"]["thread_settings"]
    assert settings["cwd"] == str(target.project)
    row = query(target.index, f"SELECT cwd, preview, source FROM threads WHERE id = '{fork}'")
    assert row == [(str(target.project), "job bravo", "vscode")]
    shown = str(query(target.history, "SELECT item_json FROM thread_items"))
    assert "job kept" in shown
    assert "job forked" in shown
    assert "job foxtrot" not in shown
    assert set(target.faults()) <= {"provider-missing"}


def test_real_threads_are_extended_by_a_revert_and_a_sub_agent(tmp_path):
    source, target = real_home(tmp_path / "a", 1), real_home(tmp_path / "b", 0)
    for session in (REAL["reverted"], REAL["delegating"]):
        stale = target.export(session)
        assert source.send(session, target).outcome == "extended"
        assert source.send(session, target).outcome == "unchanged"
        assert target.take(stale, session).outcome == "older"
    assert target.prompts(REAL["reverted"]) == ["job bravo", "job kept", "job foxtrot"]
    ((parent, child),) = query(
        target.index, "SELECT parent_thread_id, child_thread_id FROM thread_spawn_edges"
    )
    assert (parent, target.prompts(child)) == (REAL["delegating"], ["Look around."])
    assert child not in target.sessions()
    assert set(target.faults()) <= {"provider-missing"}


def test_a_strangers_rows_reach_no_other_thread(tmp_path):
    source, target = real_home(tmp_path / "a", 1), real_home(tmp_path / "b", 0)
    fork, other = REAL["forked"], REAL["compacted"]
    execute(
        target.index,
        f"INSERT INTO thread_attachments VALUES ('taken', '{other}', 'kind', 'key', 'ours', 1)",
    )
    sent = source.export(fork)
    execute(
        sent.path / "state_5.sqlite",
        f"UPDATE threads SET tokens_used = 'text', updated_at_ms = {2**62}, is_pinned = 1,"
        f" attached_thread_parent_id = '{other}';"
        "CREATE TABLE thread_attachments (id, thread_id, attachment_type, identity_key, payload,"
        f" created_at); INSERT INTO thread_attachments VALUES ('taken', '{fork}', 1, 2, 3, 4),"
        f" ('new', '{other}', 'a', 'b', 'c', 1), ('own', '{fork}', 'a', 'c', 'carried', 1)",
    )
    target.take(sent, fork)
    columns = f"tokens_used, updated_at_ms < {2**45}, is_pinned, attached_thread_parent_id"
    assert query(target.index, f"SELECT {columns} FROM threads WHERE id='{fork}'") == [
        (0, 1, 0, None)
    ]
    attached = query(target.index, "SELECT thread_id, payload FROM thread_attachments")
    assert attached == [(other, "ours"), (fork, "carried")]


def test_there_and_back_and_then_both_go_on(laptop, server):
    rollout = laptop.thread("one")
    child, session = laptop.subagent(rollout, "help"), id_of(rollout)
    assert laptop.send(session, server).outcome == "added"
    laptop.say(rollout, "two")
    assert laptop.send(session, server).outcome == "extended"
    server.say(server.head(session), "three")
    assert server.send(session, laptop).outcome == "extended"
    assert server.send(session, laptop).outcome == "unchanged"

    laptop.say(rollout, "on the laptop")
    server.say(server.head(session), "on the server")
    before = server.files()
    forked = laptop.send(session, server)
    assert forked.outcome == "forked"
    assert before.items() <= server.files().items()
    assert laptop.send(session, server)[:2] == ("unchanged", forked.session)
    laptop.revert(rollout, "again")
    assert laptop.send(session, server)[:2] == ("extended", forked.session)
    assert server.prompts(forked.session) == ["one", "two", "three", "on the laptop", "again"]
    assert server.sessions() == {server.own, session, forked.session}
    copied = everything_in(server.export(forked.session))
    assert b"help" in copied
    assert id_of(child).encode() not in copied
    assert server.faults() == laptop.faults() == []


def test_a_base_is_no_session_until_it_is_imported(laptop, server):
    base = laptop.thread("shared")
    fork = id_of(laptop.fork(base, "forked"))
    laptop.say(base, "private")
    laptop.send(fork, server)
    assert server.sessions() == {server.own, fork}
    assert b"private" not in everything_in(server.home)
    assert laptop.send(id_of(base), server).outcome == "added"
    assert server.prompts(id_of(base)) == ["shared", "private"]
    assert server.prompts(fork) == ["shared", "forked"]
    assert "sessions" in server.head(id_of(base)).parts
    assert server.faults() == []


def test_a_base_that_differs_here_is_left_alone(laptop, server):
    base = laptop.thread("one")
    laptop.send(id_of(base), server)
    segment = laptop.revert(base, "two")
    fork, before = id_of(laptop.fork(segment, "three")), server.files()
    laptop.send(fork, server)
    assert before.items() <= server.files().items()
    assert server.prompts(fork) == ["one", "two", "three"]
    assert server.prompts(id_of(base)) == ["one"]
    assert server.sessions() == {server.own, id_of(base), fork}
    server.say(server.head(fork), "four")
    assert server.send(fork, laptop).outcome == "extended"
    assert laptop.prompts(fork) == ["one", "two", "three", "four"]
    assert server.faults() == laptop.faults() == []


def test_bytes_that_a_fork_here_continues_are_not_replaced(laptop, server):
    rollout = laptop.thread("one")
    laptop.send(id_of(rollout), server)
    fork = id_of(server.fork(server.head(id_of(rollout)), "forked"))
    laptop.say(rollout, "two")
    assert laptop.send(id_of(rollout), server).outcome == "forked"
    assert server.prompts(fork) == ["one", "forked"]
    assert server.faults() == []


def test_an_open_thread_is_refused_but_others_may_be_open(laptop, server):
    rollout = laptop.thread("one")
    session, locks = id_of(rollout), server.path / "thread-writer-locks"
    locks.mkdir()
    with (locks / f"{server.own}.lock").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert laptop.send(session, server).outcome == "added"
    laptop.say(rollout, "two")
    with (locks / f"{session}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ConflictError, match="open"):
            laptop.send(session, server)
    assert server.prompts(session) == ["one"]
    before = server.files()
    assert server.take(laptop.export(session), session, dry_run=True).outcome == "extended"
    assert server.files() == before


def interrupt_import(user, sent, session, step):
    steps = itertools.count()

    def stopping(act):
        def stop_or_act(*arguments, **options):
            if next(steps) == step:
                raise KeyboardInterrupt
            return act(*arguments, **options)

        return stop_or_act

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", stopping(os.replace))
        patch.setattr(Path, "rename", stopping(Path.rename))
        patch.setattr(rows.Writer, "put_thread", stopping(rows.Writer.put_thread))
        with pytest.raises(KeyboardInterrupt):
            user.take(sent, session)


@pytest.mark.parametrize("step", range(12))
def test_an_interrupted_import_is_whole_or_absent_and_a_repeat_ends_it(laptop, server, step):
    first = laptop.fork(laptop.thread("one"), "two")
    laptop.subagent(laptop.subagent(laptop.revert(first, "three"), "help"), "more help")
    session = id_of(first)
    interrupt_import(server, sent := laptop.export(session), session, step)
    if session in server.sessions():
        assert b"three" in everything_in(server.export(session))
    assert server.take(sent, session).session == session
    assert server.prompts(session) == ["one", "two", "three"]
    assert sorted(path.suffix for path in server.files()) == [".jsonl"] * 6
    assert server.faults() == []


def test_a_repeat_ends_the_revert_of_a_sub_agent(laptop, server):
    session = id_of(first := laptop.thread("one"))
    helper = laptop.subagent(first, "help")
    laptop.send(session, server)
    laptop.revert(helper, "better")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Arriving, "_write_name", lambda _: 1 / 0)  # after the files, before the rows
        with pytest.raises(ZeroDivisionError):
            laptop.send(session, server)
    laptop.send(session, server)
    assert (server.prompts(id_of(helper)), server.faults()) == (["help", "better"], [])


@pytest.mark.parametrize("reverts", [(), ("three", "four")])
@pytest.mark.parametrize("step", range(3, 9))  # the first three only try out the rows
def test_an_interrupted_extension_leaves_no_rollout_ahead_of_what_it_needs(
    laptop, server, reverts, step
):
    session = id_of(first := laptop.thread("one"))
    laptop.send(session, server)
    laptop.say(first, "two")
    laptop.subagent(helper := laptop.subagent(first, "help"), "more help")
    functools.reduce(laptop.revert, reverts, first)
    interrupt_import(server, sent := laptop.export(session), session, step)
    assert set(server.faults()) <= {"index-stale", "session-inconsistent"}
    if b'"two"' in server.head(session).read_bytes():
        assert any(path.name == helper.name for path in server.files())
    # Without an index, Codex opens the newest segment.
    aside = server.index.rename(server.index.with_name("aside"))
    assert server.faults() == []
    aside.rename(server.index)
    assert server.take(sent, session).session == session
    assert server.prompts(session) == ["one", "two", *reverts]
    assert server.faults() == []


def test_a_sub_agent_with_the_id_of_a_thread_here_gets_another(laptop, server):
    rollout = laptop.thread("one")
    laptop._ticks = itertools.count(1000)
    assert id_of(laptop.subagent(rollout, "planted")) == server.own
    before = server.files()
    assert laptop.send(id_of(rollout), server).outcome == "forked"
    assert before.items() <= server.files().items()
    assert server.prompts(server.own) == ["the server's own"]


@pytest.mark.parametrize("claim", ["base", "parent"])
def test_a_sub_agent_that_names_a_thread_here_is_refused(laptop, server, claim):
    rollout = laptop.thread("one")
    base = {"thread_id": server.own, "end_ordinal_exclusive": 5, "end_byte_offset": 900}
    source = {"subagent": {"thread_spawn": {"parent_thread_id": id_of(rollout)}}}
    more = {"history_base": base} if claim == "base" else {"parent_thread_id": server.own}
    laptop.thread("planted", source=source, **more)
    before = server.files()
    with pytest.raises(NotResumableError, match="Not imported"):
        laptop.send(id_of(rollout), server)
    assert server.files() == before


def test_an_index_with_a_column_that_must_be_filled_is_refused_unchanged(laptop, server):
    execute(server.index, "DROP TABLE threads; CREATE TABLE threads (id, rollout_path, x NOT NULL)")
    before = server.files()
    with pytest.raises(NotResumableError, match="do not fit"):
        laptop.send(id_of(laptop.thread("one")), server)
    assert server.files() == before


def test_a_compressed_thread_arrives_in_a_new_home_with_its_name_and_attachment(laptop, tmp_path):
    own, other = (f"attachments/019f0000-0000-4000-8000-00000000000{n}/pasted.txt" for n in (1, 2))
    for path in (own, other):
        (laptop.path / path).parent.mkdir(parents=True)
        (laptop.path / path).write_text(path)
    rollout = laptop.thread(f"Read {laptop.path / own}")
    session = id_of(rollout)
    Path(f"{rollout}.zst").write_bytes(zstandard.compress(rollout.read_bytes()))
    rollout.unlink()
    (laptop.path / "session_index.jsonl").write_text(
        json.dumps({"id": session, "thread_name": "Login"})
        + '\n{"id": "x", "thread_name": "Other"}\n'
    )
    assert TRANSFER.search(laptop.home, "READ /") == {session}
    new = User(tmp_path / "new")
    laptop.send(session, new)
    (found,) = judge("codex", new.home).header.sessions
    assert (found.title, found.project) == ("Login", str(new.project))
    assert (new.path / own).read_text() == own
    assert not (new.path / other).exists()
    assert b"Other" not in everything_in(new.home)


def test_settings_here_choose_the_overrides_and_must_define_the_provider(laptop, server):
    session = id_of(laptop.thread("one", model_provider="corp"))
    (server.path / "config.toml").write_text('sandbox_mode = "workspace-write"')
    merged = laptop.send(session, server)
    assert "-c sandbox_mode=workspace-write" in merged.resume_command
    assert [(f.code, f.severity) for f in merged.findings] == [("provider-missing", "blocks")]
    (server.path / "config.toml").write_text("[model_providers.corp]")
    assert laptop.send(session, server).findings == ()


def test_an_import_that_lacks_its_provider_is_not_called_resumable(laptop, server, tmp_path):
    session, file = id_of(laptop.thread("one", model_provider="corp")), tmp_path / "one.runsync"
    (server.path / "config.toml").write_text('model = "other"')
    runsync.export(session, file, source=laptop.path)
    place = {"into": server.path, "project": server.project}
    for dry_run in (True, False):
        result = runsync.import_(file, dry_run=dry_run, **place)
        assert (result.verdict, result.resume_command) == ("not-resumable", None)
    assert runsync.import_(file, accept=["provider-missing"], **place).verdict == "resumable"


def test_a_backup_lists_neither_sub_agents_nor_mere_bases(laptop, server, tmp_path):
    fork = laptop.fork(laptop.thread("one"), "two")
    laptop.subagent(fork, "help")
    laptop.send(id_of(fork), server)
    runsync.push(server.path, tmp_path / "store")
    listed = runsync.sessions(tmp_path / "store").sessions
    assert {session.id for session in listed} == {server.own, id_of(fork)}


def test_search_and_versions_follow_a_sessions_parts(laptop):
    base = laptop.thread("Größe of the login")
    fork = laptop.fork(base, "forked")
    laptop.say(base, "afterwards")
    child = laptop.subagent(fork, "delegated")
    found = {text: TRANSFER.search(laptop.home, text) for text in ("GRÖ", "afterw", "delegated")}
    both = {id_of(base), id_of(fork)}
    assert found == {"GRÖ": both, "afterw": {id_of(base)}, "delegated": {id_of(fork)}}
    assert TRANSFER.search(laptop.home, "task_started") == set()
    described = {each.id: each for each in judge("codex", laptop.home).header.sessions}
    assert described[id_of(base)].title == "Größe of the login"
    assert described[id_of(fork)].size == fork.stat().st_size + child.stat().st_size
    tokens = [TRANSFER.versions(laptop.home)[id_of(fork)]]
    for change in (lambda: laptop.say(child, "more"), base.unlink):
        change()
        tokens.append(TRANSFER.versions(laptop.home)[id_of(fork)])
    assert len(set(tokens)) == 3
