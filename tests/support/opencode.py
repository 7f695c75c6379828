"""opencode's fixtures: a home of each line, as a kill in a tool call left it."""

from pathlib import Path
from typing import NamedTuple

from tests.support.runs import crash_after, unpack

DATA = ".local/share/opencode"
# The newest session of each is only in the WAL. The oldest has a sub-agent.
_KILLED = {1: "ses_d519e65e7ffeZiTVxx2Jjkkfpm", 2: "ses_d51a45e28ffeC8Ed84wlKV86ZN"}
_OLDEST = {1: "ses_d519eccedffevxhtNGFxOCRgZK", 2: "ses_d51ab33abffeEJLbMVwVM7PCoA"}


class Home(NamedTuple):
    data: Path
    database: Path
    project: Path
    sessions: str  # the table
    killed: str
    oldest: str


def home(user, line):
    unpack(f"opencode-v{line}-crashed", user)
    data, project, sessions = user / DATA, user / "project", {1: "session", 2: "session_v2"}[line]
    crash_after(
        data / "opencode.db",
        f"UPDATE {sessions} SET directory = '{project}';"
        f"UPDATE project SET worktree = replace(worktree, '/home/dev', '{user}')",
    )
    return Home(data, data / "opencode.db", project, sessions, _KILLED[line], _OLDEST[line])


def log_in(key, name="cred_1"):
    return (
        "INSERT OR REPLACE INTO credential (id, label, value, time_created, time_updated) "
        f"""VALUES ('{name}', 'default', '{{"type": "key", "key": "{key}"}}', 1, 1);"""
    )
