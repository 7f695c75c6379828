"""Would Archon resume a workflow run where it lies?"""

import codecs
import shutil

import pytest

import runsync
from tests.support import cli
from tests.support.archon import RUN, TABLES, WORKFLOW, Home, write
from tests.support.crush import connected, obey_modes
from tests.support.runs import blocking, copy_run, crash_after, tree, warning
from tests.support.transcripts import NEWER, OLDER, become, edit_lines, subagent_of

pytestmark = pytest.mark.usefixtures("in_process")

OTHER = "bbbbbbbb-0000-4000-8000-000000000000"
EXACT = "could not resume the exact session"


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # an Archon that is installed here has no say
    return Home(become(monkeypatch, tmp_path / "user"))


@pytest.fixture
def home(empty):
    empty.transcript = empty.add_run()
    return empty


def reasons(result):
    return " ".join(found.message for found in result.findings if found.severity == "blocks")


@pytest.mark.parametrize("provider", ["pi", "claude"])
@pytest.mark.parametrize("status", ["failed", "paused"])
def test_an_intact_run_passes_untouched(empty, provider, status):
    empty.add_run(provider=provider)
    empty.sql(f"UPDATE @workflow_runs SET status = '{status}'")
    before = tree(empty.user)
    result = runsync.check(empty.path, expect={"provider": provider, "workflow": "demo"})
    assert (result.agent, result.verdict) == ("archon", "resumable")
    assert [(s.id, s.status) for s in result.sessions] == [(RUN, status)]
    assert warning(result) <= {"completeness-unchecked"}
    assert tree(empty.user) == before


@pytest.mark.parametrize("status", ["completed", "cancelled"])
def test_a_finished_run_needs_nothing(home, status):
    runsync.manifest(home.path)
    home.sql(f"UPDATE @workflow_runs SET status = '{status}'")
    for folder in (home.worktree(), home.artifacts(), home.repository, home.user / ".pi"):
        shutil.rmtree(folder)
    result = runsync.check(home.path)
    assert (result.resumable, result.finished) == (True, True)


def test_a_running_run_blocks_only_once_its_process_is_gone(home, store):
    work = "PRAGMA journal_mode=WAL; UPDATE remote_agent_workflow_runs SET status = 'running'"
    with connected(home.database, work):
        result = runsync.check(home.path)
        assert (result.resumable, result.live) == (True, True)
        assert runsync.push(home.path, store).resumable
    assert blocking(runsync.check(home.path)) == {"session-not-resumable"}
    pulled = runsync.pull(store, home.path)
    assert (pulled.resumable, pulled.sessions[0].status) == (True, "failed")


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda file: file.unlink(), "transcript-missing"),
        (lambda file: edit_lines(file, lambda lines: lines[1:]), "history-damaged"),
        (lambda file: edit_lines(file, lambda ls: [codecs.BOM_UTF8, *ls]), "history-damaged"),
        (lambda file: file.parent.rename(file.parents[1] / "--old--"), "transcript-misplaced"),
    ],
    ids=["missing", "no header", "byte order mark", "old folder"],
)
def test_the_exact_session_error_is_predicted(home, damage, code):
    damage(home.transcript)
    result = runsync.check(home.path)
    assert blocking(result) == {code}
    assert EXACT in reasons(result)
    assert "node plan" in reasons(result)


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda lines: lines[:1], "history-missing"),
        (lambda lines: lines[:2], "history-missing"),
        (lambda lines: [*lines[:2], b"{garbled\n", *lines[3:]], "history-damaged"),
        (lambda lines: [*lines[:-1], lines[-1][:30]], "history-rolled-back"),
    ],
    ids=["header only", "no reply", "garbled", "torn"],
)
def test_history_that_archon_would_lose_in_silence_blocks(home, damage, code):
    if code == "history-rolled-back":  # a line can be torn at the source, which only warns
        runsync.manifest(home.path)
    edit_lines(home.transcript, damage)
    assert blocking(runsync.check(home.path)) == {code}


def test_a_transcript_is_found_with_crlf_and_under_any_name(home):
    edit_lines(home.transcript, lambda lines: [line.replace(b"\n", b"\r\n") for line in lines])
    home.transcript.rename(home.transcript.with_name("renamed.jsonl"))
    assert runsync.check(home.path).resumable


def test_claude_sessions_and_their_sub_agents_are_needed(empty):
    transcript = empty.add_run(provider="claude")
    runsync.manifest(empty.path)
    subagent_of(transcript).unlink()
    assert blocking(runsync.check(empty.path)) == {"history-rolled-back"}
    transcript.unlink()
    assert blocking(runsync.check(empty.path)) == {"transcript-missing"}


@pytest.mark.parametrize("provider", ["codex", "copilot"])
def test_a_provider_that_cannot_fork_blocks_a_named_resume(empty, provider):
    empty.add_run(provider=provider)
    assert "cannot fork" in reasons(runsync.check(empty.path))


def test_a_session_that_no_node_will_resume_is_not_needed(home):
    for order, node in enumerate(["gate", "build"], 4):
        home.add_event(order, "node_completed", node, {"node_output": ""})
    home.transcript.unlink()
    assert runsync.check(home.path).resumable


@pytest.mark.parametrize("provider", ["pi", "codex"])
def test_a_session_that_archon_can_do_without_only_warns(home, provider):
    home.insert("workflow_node_sessions", "demo", "gate", RUN, provider, OLDER, RUN)
    home.insert("sessions", RUN, provider, OLDER, 1)
    result = runsync.check(home.path)
    assert result.resumable
    assert "transcript-missing" in warning(result)


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("DELETE FROM @workflow_run_node_sessions", "history-missing"),
        ("DROP TABLE @workflow_run_node_sessions", "history-missing"),
        ("UPDATE @workflow_run_node_sessions SET provider = 'claude'", "session-not-resumable"),
        ("UPDATE @workflow_run_node_sessions SET provider_session_id = x'00'", "history-missing"),
        ("DELETE FROM @conversations", "history-missing"),
        ("DELETE FROM @codebases", "history-missing"),
        ("DELETE FROM @workflow_events", "session-not-resumable"),
        ("UPDATE @workflow_events SET data = '{'", "session-not-resumable"),
        ("UPDATE @workflow_events SET step_name = 'plan'", "session-not-resumable"),
        ("UPDATE @workflow_runs SET status = 'pending'", "session-not-resumable"),
        ("UPDATE @workflow_runs SET working_path = 7", "session-not-resumable"),
        ("""UPDATE @workflow_runs SET metadata = '{"workflow_source": []}'""", "source-changed"),
        ("DROP TABLE @workflow_events", "schema-mismatch"),
    ],
)
def test_rows_that_archon_would_refuse_block(home, statement, code):
    home.sql(statement)
    assert code in blocking(runsync.check(home.path))


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE @workflow_runs SET status = 'hibernating'",
        f"INSERT INTO @workflow_node_sessions VALUES ('demo', 'a', '', 'opencode', 's', '{RUN}')",
        "ALTER TABLE @workflow_runs RENAME working_path TO place",
        """UPDATE @workflow_runs SET metadata = '{"isolation": "container"}'""",
    ],
)
def test_what_the_files_cannot_prove_is_unchecked(home, statement):
    home.sql(statement)
    result = runsync.check(home.path)
    assert (result.verdict, result.findings[0].code) == ("unchecked", "session-unchecked")


@pytest.mark.parametrize("text", ["DATABASE_URL=postgres://x\r\n", '\ufeffDATABASE_URL="pg://x"'])
def test_a_home_that_uses_postgres_is_unchecked(home, text):
    write(home.path / ".env", f"# {text.lstrip(chr(0xFEFF))}\nDATABASE_URL=\n")
    assert runsync.check(home.path).resumable
    write(home.path / ".env", text)
    assert runsync.check(home.path).verdict == "unchecked"


@pytest.mark.parametrize(
    "statements",
    [
        ["ALTER TABLE @workflow_runs ADD COLUMN novel", "CREATE TABLE @novel (a)"],
        [
            "DROP TABLE @workflow_run_node_sessions",
            "DROP TABLE @schema_version",
            "ALTER TABLE @workflow_runs DROP COLUMN output_root",
            "UPDATE @workflow_runs SET metadata = '{}'",
        ],
    ],
    ids=["newer", "0.9.0"],
)
def test_newer_and_older_schemas_pass(home, statements):
    home.sql(*statements)
    assert runsync.check(home.path).resumable


@pytest.mark.parametrize("value", ["NULL", "7.5", "x'ff00'", "CAST(x'2fff00' AS TEXT)", "'[]'"])
def test_no_value_in_any_column_defeats_the_rules(home, value):
    home.insert("workflow_node_sessions", "demo", "gate", RUN, "pi", NEWER, RUN)
    home.insert("sessions", RUN, "pi", NEWER, 1)
    # A spoilt twin of a row for each of its columns.
    for table, columns in TABLES.items():
        names = columns.split(", ")
        twins = (", ".join(value if n == spoilt else n for n in names) for spoilt in names)
        home.sql(*(f"INSERT INTO @{table} SELECT {t} FROM @{table} WHERE rowid = 1" for t in twins))
    result = runsync.check(home.path)
    assert RUN in {session.id for session in result.sessions}
    assert "rules-failed" not in {found.code for found in result.findings}


def test_a_paused_loop_needs_no_completed_node(home):
    home.sql(
        "DELETE FROM @workflow_events",
        "UPDATE @workflow_runs SET status = 'paused', "
        "metadata = json_set(metadata, '$.approval.type', 'interactive_loop')",
    )
    assert runsync.check(home.path).resumable


def test_a_wal_that_was_left_behind_blocks(home, tmp_path):
    home.database.unlink()
    crash_after(home.database, "PRAGMA journal_mode=WAL; CREATE TABLE remote_agent_codebases (id)")
    result = runsync.check(copy_run(home.path, tmp_path / "copy", "*-wal", "*-shm"))
    assert "archon.db-wal" in reasons(result)


def test_a_home_without_its_database_is_still_known(home):
    home.database.unlink()
    result = runsync.check(home.path)
    assert (result.agent, blocking(result)) == ("archon", {"database-missing"})


@pytest.mark.parametrize(
    ("name", "change", "passes"),
    [
        ("extra.txt", lambda old: b"x", False),
        ("project/.archon/workflows/demo.yaml", lambda old: old.replace(b"\n", b"\r\n"), False),
        ("manifest.json", lambda old: b"{}", False),
        ("manifest.json", lambda old: old.replace(b'"digest"', b'"other"'), False),
        ("manifest.json", lambda old: old.replace(b"\n", b"\r\n"), True),
    ],
)
def test_the_captured_workflow_must_match_its_digest(home, name, change, passes):
    file = home.artifacts() / "workflow-source" / name
    file.write_bytes(change(file.read_bytes() if file.exists() else b""))
    assert blocking(runsync.check(home.path)) == (set() if passes else {"source-changed"})


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + WORKFLOW, WORKFLOW.replace("\n", "\r\n"), WORKFLOW + "description: 計画 🙂\n"],
    ids=["byte order mark", "CRLF", "other scripts"],
)
def test_workflows_are_read_as_editors_save_them(empty, text):
    empty.add_run(text=text)
    assert runsync.check(empty.path).resumable
    empty.sql("DELETE FROM @workflow_run_node_sessions")
    assert "node build resumes node plan" in reasons(runsync.check(empty.path))


def test_a_workflow_that_cannot_be_read_is_unchecked(empty):
    empty.add_run(text="name: demo\nnodes: [")
    assert runsync.check(empty.path).verdict == "unchecked"


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda h: shutil.rmtree(h.artifacts() / "workflow-source"), "file-missing"),
        (lambda h: shutil.rmtree(h.artifacts() / ".archon"), "file-missing"),
        (lambda h: write(next(h.artifacts().rglob("*.nodeoutput")), "x"), "history-damaged"),
        (lambda h: shutil.rmtree(h.worktree()), "file-missing"),
        (lambda h: (h.worktree() / ".git").unlink(), "worktree-broken"),
        (lambda h: shutil.rmtree(h.admin()), "worktree-broken"),
        (lambda h: write(h.admin() / "gitdir", "/elsewhere/.git\n"), "worktree-broken"),
        (lambda h: write(h.admin() / "HEAD", "ref: refs/heads/main\n"), "worktree-broken"),
        (lambda h: shutil.rmtree(h.repository / ".git/refs/heads"), "worktree-broken"),
        (lambda h: shutil.rmtree(h.repository), "path-missing"),
    ],
    ids=[
        "source",
        "spill",
        "short-spill",
        "worktree",
        "link",
        "admin",
        "back-link",
        "head",
        "branch",
        "repository",
    ],
)
def test_lost_files_and_broken_git_links_block(home, damage, code):
    damage(home)
    assert blocking(runsync.check(home.path)) == {code}


def test_a_lost_artifact_shows_against_the_manifest_and_a_lost_log_is_harmless(home):
    log = write(home.workspace / f"logs/{RUN}.jsonl", "{}\n")
    runsync.manifest(home.path)
    log.unlink()
    assert runsync.check(home.path).resumable
    (home.artifacts() / "report.md").unlink()
    assert blocking(runsync.check(home.path)) == {"file-missing"}


def test_lost_events_block_and_a_deleted_run_warns(home):
    home.add_run(OTHER, session=OLDER, day=1)
    runsync.manifest(home.path)
    home.sql(f"DELETE FROM @workflow_runs WHERE id = '{OTHER}'")
    result = runsync.check(home.path)
    assert (result.resumable, "session-gone" in warning(result)) == (True, True)
    home.sql("DELETE FROM @workflow_events WHERE event_order = 3")
    assert blocking(runsync.check(home.path)) == {"history-rolled-back"}


def test_each_run_has_its_own_verdict(home):
    home.add_run(OTHER, session=OLDER, day=1).unlink()
    result = runsync.check(home.path)
    assert result.resumable
    assert [s.verdict for s in result.sessions] == ["resumable", "not-resumable"]
    assert blocking(runsync.check(home.path, session="bbbb")) == {"transcript-missing"}


def test_what_stops_a_child_stops_its_parent(home):
    home.add_run(OTHER, session=OLDER, parent=RUN, day=3).unlink()
    result = runsync.check(home.path)
    assert (result.sessions[0].id, blocking(result)) == (RUN, {"transcript-missing"})


def test_another_engine_version_warns(home):
    home.sql("UPDATE @schema_version SET app_version = '1.0.0'")
    result = runsync.check(home.path)
    assert (result.resumable, "version-differs" in warning(result)) == (True, True)


def test_what_this_user_cannot_write_blocks(home):
    for place in (home.database, home.transcript):
        place.chmod(0o444)
    found = cli.runsync_json("check", home.path, code=1, preexec_fn=obey_modes)["findings"]
    assert [f["code"] for f in found if f["severity"] == "blocks"] == ["not-writable"] * 2
