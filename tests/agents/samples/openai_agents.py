from tests.agents.samples import Sample
from tests.support.runs import execute, unpack

# An application may pop items, so the loss shows only in the row counter, as in an older copy.
_FORGET = """
    DELETE FROM agent_messages WHERE id = (SELECT max(id) FROM agent_messages);
    UPDATE sqlite_sequence SET seq = seq - 1;
"""


def make(user):
    database = unpack("openai-agents", user) / "openai-agents/sessions.db"
    return Sample(database.parent, history=database, forget=lambda: execute(database, _FORGET))
