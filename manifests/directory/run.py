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
    backup_url: str | None = None  # set by a backup, whose `exclude` is remembered for it alone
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


def _followed_by(patterns: Sequence[str], given: Sequence[str]) -> list[str]:
    """The last matching pattern decides, so one given again moves to the end."""
    return [*(pattern for pattern in patterns if pattern not in given), *given]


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
        if self.options.reset_excludes:
            return list(self.options.exclude)
        remembered = self.last_header.excludes if self.last_header else []
        if self._url is not None:
            remembered = [
                *self._own_excludes,
                *self.state.ledger.backup_excludes.get(self._url, ()),
            ]
        return _followed_by(remembered, self.options.exclude)

    @property
    def _url(self) -> str | None:
        """The store that this command works with, if it has one."""
        return self.options.backup_url or self.remembered.get("url")

    @cached_property
    def _own_excludes(self) -> list[str]:
        """The remembered patterns that apply to every store."""
        if self.last_header is None or self.options.reset_excludes:
            return []
        of_backups = {p for each in self.state.ledger.backup_excludes.values() for p in each}
        return [pattern for pattern in self.last_header.excludes if pattern not in of_backups]

    def _next_backup_excludes(self, pulled: Sequence[str]) -> dict[str, list[str]]:
        by_url, given = dict(self.state.ledger.backup_excludes), self.options.exclude
        if self.options.reset_excludes and self._url:
            by_url.pop(self._url, None)
        if url := self.options.backup_url:
            added = [pattern for pattern in given if pattern not in self._own_excludes]
            by_url[url] = _followed_by(by_url.get(url, []), added)
        else:  # a pattern given to any other command becomes the directory's own
            here = by_url.get(self._url or "", ())
            own = {*given, *(pattern for pattern in pulled if self._url and pattern not in here)}
            by_url = {url: [p for p in each if p not in own] for url, each in by_url.items()}
        return {url: patterns for url, patterns in by_url.items() if patterns}

    def remember_first_store(self, settings: Mapping[str, str | None]) -> None:
        """Make a store the default only if there is none, so a plain push goes where it did."""
        if self.state.settings.url is None:
            self.remembered.update(settings)

    def remember_choices(self, state: State | None = None, pulled: Sequence[str] = ()) -> None:
        """Called by the commands that write state.

        `state` is for a directory being staged, and `pulled` are the excludes of its snapshot.
        """
        (state or self.state).remember(**self.remembered)
        (state or self.state).update(backup_excludes=self._next_backup_excludes(pulled))

    def unfinished_pull(self) -> list[Finding]:
        if (journal := self.state.journal()) is None:
            return []
        again = command("runsync", "pull", journal.as_typed or journal.url, self.directory)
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
