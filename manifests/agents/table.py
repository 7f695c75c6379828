"""The choice among the agents' rules, which are imported only once chosen."""

from collections.abc import Collection
from functools import cache
from importlib import import_module
from pathlib import Path

from manifests.agents import signs
from manifests.base.errors import UsageError
from manifests.base.findings import finding
from manifests.contract.agent import GENERIC, Agent, Inspection
from manifests.contract.view import RunView

# Each one's class.
AGENTS = {
    "archon": "manifests.agents.archon.rules:Archon",
    "checkpoint": "manifests.agents.checkpoint.rules:Checkpoint",
    "claude-code": "manifests.agents.claude_code.rules:ClaudeCode",
    "codex": "manifests.agents.codex.rules:Codex",
    "crush": "manifests.agents.crush.rules:Crush",
    "langgraph": "manifests.agents.langgraph.rules:LangGraph",
    "openai-agents": "manifests.agents.openai_agents.rules:OpenAIAgents",
    "pi": "manifests.agents.pi.rules:Pi",
    "strix": "manifests.agents.strix.rules:Strix",
    GENERIC: "manifests.contract.agent:Agent",
}
# In order: a run that holds another agent's files belongs to the outer agent.
# A checkpoint precedes Strix, whose log and report can lie beside it.
_BY_FILES = {
    "checkpoint": signs.is_checkpoint,
    "strix": signs.is_strix,
    "archon": signs.is_archon,
    "crush": signs.is_crush,
    "claude-code": signs.is_claude_code,
    "codex": signs.is_codex,
    "pi": signs.is_pi,
}
_BY_TABLES = {"openai-agents": signs.has_sdk_tables, "langgraph": signs.has_langgraph_tables}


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
    return _load(name)


def recorded(name: str, logins: Collection[str] = ()) -> Agent:
    """For a name from a manifest, which never supplies rules; `logins` are those it left out."""
    return _load(name) if name in AGENTS else Unavailable(name, logins)


def detect(directory: Path, paths: Collection[str]) -> Agent:
    return _load(
        next((name for name, fits in _BY_FILES.items() if fits(directory, paths)), GENERIC)
    )


def detect_by_tables(view: RunView) -> Agent:
    """For agents known only by their schema; asked once the databases are pinned."""
    # A folder of Strix runs is no application of the SDK that Strix uses.
    paths = (path for path in view.databases if not path.endswith(signs.STRIX_DATABASE))
    databases = list(filter(None, map(view.database, paths)))
    fitting = (name for name, fits in _BY_TABLES.items() if any(map(fits, databases)))
    return _load(next(fitting, GENERIC))


@cache
def _load(name: str) -> Agent:
    module, _, attribute = AGENTS[name].partition(":")
    agent: Agent = getattr(import_module(module), attribute)()
    return agent
