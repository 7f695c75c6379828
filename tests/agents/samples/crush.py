from tests.agents.samples import Sample
from tests.support.crush import project
from tests.support.runs import execute

_FORGET = "DELETE FROM messages WHERE rowid = (SELECT max(rowid) FROM messages)"


def make(user):
    run = project(user, "clean")
    database = run / ".crush/crush.db"
    logins = ("crush.json", ".crush/crush.json")
    return Sample(run, history=database, forget=lambda: execute(database, _FORGET), logins=logins)
