"""Move a whole run out of the way, so that an agent can start anew in its place."""

import os
from contextlib import suppress
from pathlib import Path

from manifests.base.text import timestamp
from manifests.contract.agent import Agent
from manifests.model.paths import REPLACED, STATE_FOLDER, parent_of, parents_of
from manifests.system import disk
from manifests.system.scan import scan


def set_aside(directory: Path, agent: Agent) -> Path:
    """Move the directory away, as some agents must create it. Failing that, move its contents.

    A user's project, and this machine's settings and logins, stay where they are.
    """
    when, own = timestamp(), agent.own_folder(directory)
    paths = [p for p in scan(directory, ()).stats if own in (None, p.partition("/")[0])]
    logins = filter(agent.is_login, paths) if agent.shares_directory else ()
    staying = {*filter(agent.machine_part, paths), *logins}
    if not (own or staying or Path.cwd().is_relative_to(directory)):
        with suppress(OSError):  # a mount point, or a parent that is not writable
            return directory.rename(directory.with_name(f".{directory.name}.replaced-{when}"))
    state = directory / STATE_FOLDER
    kept = state / REPLACED / when
    disk.make_folders(state)
    disk.make_folders(kept / STATE_FOLDER)
    holding = {None, *(folder for path in staying for folder in parents_of(path))}
    staying |= {*filter(None, holding), "lost+found"}
    old = [directory / p for p in paths if parent_of(p) in holding and p not in staying]
    for child in (*filter(os.path.lexists, old), *state.iterdir()):
        if child != state / REPLACED:
            disk.make_folders((place := kept / child.relative_to(directory)).parent)
            os.rename(child, place)
    return kept
