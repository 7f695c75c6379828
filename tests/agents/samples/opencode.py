from tests.agents.samples import Sample
from tests.support.opencode import home
from tests.support.runs import execute

_FORGET = "DELETE FROM session_message WHERE rowid = (SELECT max(rowid) FROM session_message)"


def make(user):
    made = home(user, 2)
    return Sample(
        made.data,
        history=made.database,
        forget=lambda: execute(made.database, _FORGET),
        logins=("auth.json", "mcp-auth.json"),
        outside=(made.project,),
    )
