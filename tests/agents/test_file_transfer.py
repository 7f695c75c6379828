"""Moving one session of the agents that keep it in files."""

from manifests.agents import table
from manifests.contract.transfer import Arrival, Home
from manifests.sessions import extracts
from tests.support import transcripts
from tests.support.transcripts import NEWER, OLDER


def test_a_session_moves(tmp_path):
    made = transcripts.Home.make("claude-code", tmp_path / "a")
    transfer, home = table.transfer("claude-code"), Home(made.path, made.path)
    assert set(transfer.versions(home)) == {OLDER, NEWER} == transfer.search(home, "HELLO")
    taken = extracts.extract("claude-code", home, OLDER, tmp_path / "x")
    [session] = extracts.judge("claude-code", taken).header.sessions
    assert (session.title, session.project) == ("hello", str(made.project))
    to = Arrival(tmp_path / "b/.claude", tmp_path, dry_run=False)
    assert [transfer.merge(taken, OLDER, to).outcome for _ in "12"] == ["added", "unchanged"]
    [session] = extracts.judge("claude-code", Home(to.home, to.home)).header.sessions
    assert (session.verdict, session.project) == ("resumable", str(tmp_path))
