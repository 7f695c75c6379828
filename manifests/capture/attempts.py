"""What a capture learns from the attempts that fail."""

from dataclasses import dataclass, field

from manifests.contract.check_budget import CheckBudget
from manifests.directory.stat_cache import StatCache


class IndexMovedError(Exception):
    """An index was rewritten between its capture and the databases'."""


@dataclass
class Attempts:
    """What one attempt at a capture passes on to the next."""

    cache: StatCache
    budget: CheckBudget
    number: int = 0
    failed_rules: int = 0
    disturbed: int = 0  # how many failed because a database changed while it was read in place
    chunks_offered: set[str] = field(default_factory=set)  # to the sink, which then has them
    busy_databases: set[str] = field(default_factory=set)  # given up on, so not waited for again
    uncrashed_databases: set[str] = field(default_factory=set)  # seen in use, or closed cleanly
