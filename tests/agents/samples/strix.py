from tests.agents.samples import Sample
from tests.support.runs import execute, strix_run

_OF_NEWEST_AGENT = "session_id = (SELECT session_id FROM agent_messages ORDER BY id DESC LIMIT 1)"


def make(user):
    run = strix_run(user)
    database = run / ".state/agents.db"
    # Compaction also shortens a history, so only the loss of a whole one can be noticed.
    forget = f"DELETE FROM agent_messages WHERE {_OF_NEWEST_AGENT}"
    return Sample(run, history=database, forget=lambda: execute(database, forget))
