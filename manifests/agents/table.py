"""The table of built-in agents. An agent's rules are imported only once it is chosen."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from manifests.base.errors import UsageError
from manifests.base.findings import finding
from manifests.contract.agent import Agent, AgentSpec, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import GENERIC
from manifests.model.paths import original_name

if TYPE_CHECKING:
    from manifests.contract.transfer import SessionTransfer

# Each name is a folder here, with _ for -. Detection takes the first match, so an agent comes
# before any agent whose files its runs can contain.
AGENTS = (
    "checkpoint",  # a Strix log and report can lie beside its file
    "strix",
    "archon",
    "crush",
    "opencode",
    "claude-code",
    "codex",
    "pi",
    "gemini",
    "adk",
    "openai-agents",
    "langgraph",
)


class Unavailable(Agent):
    """Stands in for rules that a manifest names and this machine lacks."""

    def __init__(self, name: str, logins: Collection[str] = ()) -> None:
        self.name, self.logins = name, logins

    def is_login(self, path: str) -> bool:
        return self.is_own_login(path)  # the manifest has listed the copies too

    def inspect(self, view: RunView) -> Inspection:
        return Inspection([finding("rules-unavailable", f"the rules {self.name} are not here")])


def specs() -> Iterator[tuple[str, AgentSpec]]:
    """Lazy, so that detection imports no detect.py after the first match."""
    return ((name, import_module(_module(name, "detect")).SPEC) for name in AGENTS)


def named(name: str) -> Agent:
    """The agent for a name that the user typed."""
    if isinstance(agent := recorded(name), Unavailable):
        names = ", ".join([*sorted(AGENTS), GENERIC])
        remedy = f"Use one of {names}, or the path of a rules file ending in .toml."
        raise UsageError(f"There is no agent called {name}", remedy)
    return agent


def recorded(name: str, logins: Collection[str] = ()) -> Agent:
    """The agent for a name in a manifest. `logins` are the paths that the manifest left out."""
    if name in AGENTS:
        return _load(name)
    return Agent() if name == GENERIC else Unavailable(name, logins)


def detect(directory: Path, paths: Collection[str]) -> Agent:
    return first_of(fitting_files(directory, paths))


def fitting_files(directory: Path, paths: Collection[str]) -> Iterator[str]:
    """The names of all the agents that recognise these files. Each test may go through them all."""
    return (name for name, spec in specs() if spec.by_files and spec.by_files(directory, paths))


def first_of(names: Iterable[str]) -> Agent:
    return recorded(next(iter(names), GENERIC))


def detect_by_tables(view: RunView, paths: Iterable[str]) -> Agent:
    """Detect an agent that only its schema identifies. The databases must be pinned by now."""
    tests = {name: spec.by_tables for name, spec in specs() if spec.by_tables}
    databases = filter(None, map(view.database, paths))
    fitting = {name for database in databases for name, fits in tests.items() if fits(database)}
    return recorded(next(filter(fitting.__contains__, tests), GENERIC))


def moves_sessions(name: str) -> bool:
    return name in AGENTS and import_module(_module(name, "detect")).SPEC.moves_sessions


def transfer(name: str) -> "SessionTransfer":
    """For an agent that `moves_sessions`."""
    found: SessionTransfer = import_module(_module(name, "transfer")).TRANSFER
    return found


def is_known_by_files(agent: Agent) -> bool:
    return agent.name in AGENTS and dict(specs())[agent.name].by_files is not None


def may_be_login(path: str) -> bool:
    """Whether an agent that only its tables identify would leave this file out."""
    for name, test in _login_tests():
        # The name rules out nearly every path, in a fraction of the time.
        if name in path and (test(path) or test(original_name(path.rpartition("/")[2]))):
            return True
    return False


@cache
def _login_tests() -> list[tuple[str, Callable[[str], bool]]]:
    return [(n, s.may_be_login) for _, s in specs() if s.may_be_login for n in s.login_names]


@cache
def _load(name: str) -> Agent:
    spec: AgentSpec = import_module(_module(name, "detect")).SPEC
    agent: Agent = getattr(import_module(_module(name, "rules")), spec.rules)()
    return agent


def _module(agent: str, module: str) -> str:
    return f"{__package__}.{agent.replace('-', '_')}.{module}"
