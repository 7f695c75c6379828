"""A sound run of each agent, for the tests of the contract.

Each agent has a module here, named like its folder, with `make(user) -> Sample`. `user` is an
empty home directory, and $HOME already points to it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Sample(NamedTuple):
    run: Path  # below `user`
    history: Path  # the file with the newest session's history
    # Removes that session's last turns and leaves the files well formed.
    forget: Callable[[], object]
    logins: tuple[str, ...] = ()  # the agent's own login files, as paths in the run
    outside: tuple[Path, ...] = ()  # folders below `user` that a user copies to the new machine
