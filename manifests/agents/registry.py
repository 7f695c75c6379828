"""The choice among the agents' rules."""

from collections.abc import Collection
from pathlib import Path

from manifests.agents.base import GENERIC, Agent, Inspection
from manifests.agents.strix import Strix
from manifests.errors import UsageError
from manifests.findings import finding
from manifests.view import RunView

# In the order of detection: a run that holds another agent's files belongs to the outer agent.
AGENTS: dict[str, Agent] = {agent.name: agent for agent in (Strix(), Agent())}


class Unavailable(Agent):
    """Stands in for rules that a manifest names and this machine lacks."""

    def __init__(self, name: str) -> None:
        self.name = name

    def inspect(self, view: RunView) -> Inspection:
        return Inspection([finding("rules-unavailable", f"the rules {self.name} are not here")])


def named(name: str) -> Agent:
    """For a name that the user typed."""
    if name not in AGENTS:
        raise UsageError(
            f"There is no agent called {name}",
            f"Use one of {', '.join(AGENTS)}, or the path of a rules file ending in .toml.",
        )
    return AGENTS[name]


def recorded(name: str) -> Agent:
    """For a name from a manifest, which never supplies rules."""
    return AGENTS.get(name) or Unavailable(name)


def detect(directory: Path, paths: Collection[str]) -> Agent:
    return next((a for a in AGENTS.values() if a.recognises(directory, paths)), AGENTS[GENERIC])


def detect_by_tables(view: RunView) -> Agent:
    return next((a for a in AGENTS.values() if a.recognises_tables(view)), AGENTS[GENERIC])
