"""The choice among the agents' rules."""

from collections.abc import Collection
from pathlib import Path

from manifests.agents.archon import Archon
from manifests.agents.base import GENERIC, Agent, Inspection
from manifests.agents.checkpoint import Checkpoint
from manifests.agents.claude_code import ClaudeCode
from manifests.agents.codex import Codex
from manifests.agents.crush import Crush
from manifests.agents.langgraph import LangGraph
from manifests.agents.openai_agents import OpenAIAgents
from manifests.agents.pi import Pi
from manifests.agents.strix import Strix
from manifests.errors import UsageError
from manifests.findings import finding
from manifests.view import RunView

# In the order of detection: a run that holds another agent's files belongs to the outer agent.
# A checkpoint precedes Strix, whose log and report can lie beside it.
AGENTS: dict[str, Agent] = {
    agent.name: agent
    for agent in (
        Checkpoint(),
        Strix(),
        Archon(),
        Crush(),
        ClaudeCode(),
        Codex(),
        Pi(),
        OpenAIAgents(),
        LangGraph(),
        Agent(),
    )
}


class Unavailable(Agent):
    """Stands in for rules that a manifest names and this machine lacks."""

    def __init__(self, name: str, logins: Collection[str] = ()) -> None:
        self.name, self._logins = name, logins

    def is_login(self, path: str) -> bool:
        return path in self._logins or super().is_login(path)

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


def recorded(name: str, logins: Collection[str] = ()) -> Agent:
    """For a name from a manifest, which never supplies rules; `logins` are those it left out."""
    return AGENTS.get(name) or Unavailable(name, logins)


def detect(directory: Path, paths: Collection[str]) -> Agent:
    return next((a for a in AGENTS.values() if a.recognises(directory, paths)), AGENTS[GENERIC])


def detect_by_tables(view: RunView) -> Agent:
    return next((a for a in AGENTS.values() if a.recognises_tables(view)), AGENTS[GENERIC])
