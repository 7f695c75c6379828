"""A run on this machine: its directory, its state, and the choices that apply to it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from manifests.agents import table
from manifests.base.codes import CODES
from manifests.base.errors import NotFoundError, NotResumableError, UsageError
from manifests.base.findings import Finding, finding
from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.base.workers import usable_cores
from manifests.contract.agent import Agent
from manifests.directory.state import State
from manifests.model.manifest import GENERIC, Header
from manifests.system.machine import PathMap


@dataclass(frozen=True)
class RunOptions:
    agent: str | None = None
    exclude: Sequence[str] = ()
    reset_excludes: bool = False
    include_logins: bool = False
    accept: Sequence[str] = ()
    session: str | None = None
    expect: Mapping[str, Sequence[str]] = field(default_factory=dict)
    path_map: PathMap = field(default_factory=PathMap)
    deep: bool = False
    jobs: int | None = None

    def __post_init__(self) -> None:
        for code in self.accept:
            if code not in CODES or not CODES[code].waivable:
                problem = "cannot be waived" if code in CODES else "is not a finding code"
                raise UsageError(f"{code} {problem}", "Each finding shows its code in brackets.")
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"jobs is {self.jobs}", "Give 1 or more.")

    @property
    def threads(self) -> int:
        return self.jobs or usable_cores()


def agent_from(choice: str) -> Agent:
    """The agent for a value of --agent, when there is no directory with remembered settings."""
    if not _names_a_file(choice):
        return table.named(choice)
    from manifests.directory import rules_trust

    return rules_trust.given(choice)


def _names_a_file(choice: str) -> bool:
    return "\0" not in choice and (choice.lower().endswith(".toml") or "/" in choice)


class Run:
    """`directory` has its links resolved, and need not exist yet."""

    def __init__(self, directory: Path, options: RunOptions, meter: Meter) -> None:
        self.directory, self.options, self.meter = directory, options, meter
        self.state = State(directory)
        self.remembered: dict[str, str | None] = {}  # settings to save if the command succeeds

    @classmethod
    def existing(cls, directory: Path, options: RunOptions, meter: Meter) -> "Run":
        try:
            directory.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(f"There is no directory {directory}", "Check the path.") from None
        if not directory.is_dir():
            raise UsageError(f"{directory} is not a directory", "Name the run's directory.")
        return cls(directory.resolve(), options, meter)

    @cached_property
    def last_header(self) -> Header | None:
        last = self.state.intact_manifest()
        return last.header if last else None

    @cached_property
    def chosen_agent(self) -> Agent | None:
        """The agent that the user named, now or earlier."""
        settings, given = self.state.settings, self.options.agent
        if (choice := settings.agent if given is None else given) is None:
            return None
        if not _names_a_file(choice):
            agent = table.recorded(choice) if given is None else table.named(choice)
            self.remembered.update(agent=choice, rules=None)
            return agent
        from manifests.directory import rules_trust

        if given is None:
            described = rules_trust.remembered(Path(choice), settings.rules or "", self.state)
        else:
            described = rules_trust.given(choice, self.state)
        self.remembered.update(agent=str(described.rules.file), rules=described.rules.text)
        return described

    @property
    def known_agent(self) -> Agent | None:
        """The agent that was chosen or last recorded. None means that it must be detected."""
        if self.chosen_agent is not None:
            return self.chosen_agent
        if self.last_header and self.last_header.agent != GENERIC:
            logins = {left.path for left in self.last_header.left_out if left.reason == "login"}
            return table.recorded(self.last_header.agent, logins)
        return None

    @property
    def excludes(self) -> list[str]:
        last = self.last_header
        remembered = last.excludes if last and not self.options.reset_excludes else []
        # The last matching pattern decides, so one given again moves to the end.
        return [p for p in remembered if p not in self.options.exclude] + list(self.options.exclude)

    def remember_first_store(self, settings: Mapping[str, str | None]) -> None:
        """Make a store the default only if there is none, so a plain push goes where it did."""
        if self.state.settings.url is None:
            self.remembered.update(settings)

    def remember_choices(self, state: State | None = None) -> None:
        """Called by the commands that write state; `state` is for a directory being staged."""
        (state or self.state).remember(**self.remembered)

    def unfinished_pull(self) -> list[Finding]:
        if (journal := self.state.journal()) is None:
            return []
        again = command("runsync", "pull", journal.url, self.directory)
        message = "unfinished pull: the files are partly old and partly new"
        return [finding("pull-unfinished", message, remedy=f"Finish it with {again}")]

    def refuse_unfinished_pull(self) -> None:
        for found in self.unfinished_pull():
            message = f"{self.directory} holds an unfinished pull"
            raise NotResumableError(message, found.remedy, [found])

    def is_empty(self) -> bool:
        """An empty directory may be an unmounted mount point, so no state is written into it."""
        with os.scandir(self.directory) as children:
            return all(child.name == "lost+found" for child in children)
