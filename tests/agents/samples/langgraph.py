from tests.agents.samples import Sample
from tests.support.runs import execute, unpack

_LATEST = "SELECT max(checkpoint_id) FROM checkpoints"
_FORGET = f"DELETE FROM checkpoints WHERE checkpoint_id = ({_LATEST})"


def make(user):
    database = unpack("langgraph", user) / "langgraph/checkpoints.sqlite"
    return Sample(database.parent, history=database, forget=lambda: execute(database, _FORGET))
