from tests.agents.samples import Sample
from tests.support.runs import execute, unpack

_FORGET = """
DELETE FROM events WHERE rowid = (SELECT max(rowid) FROM events);
UPDATE sessions SET update_time = (SELECT max(timestamp) FROM events) WHERE id = 'beta1';
"""


def make(user):
    run = unpack("adk-crashed", user) / "agents/notes"
    database = run / ".adk/session.db"
    logins = (".env", ".env.local")
    return Sample(run, history=database, forget=lambda: execute(database, _FORGET), logins=logins)
