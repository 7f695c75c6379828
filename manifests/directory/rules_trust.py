"""A rules file controls where a pull writes, so never load one that a pull could have written."""

import os
from pathlib import Path

from blake3 import blake3

from manifests.agents.rules_file.file import parse_rules, read_text
from manifests.agents.rules_file.rules import Described
from manifests.base.errors import UsageError
from manifests.directory.state import State
from manifests.model.paths import STATE_FOLDER, under_root
from manifests.system.machine import relative_to


def given(choice: str, state: State | None = None) -> Described:
    """Load the file that --agent names in this command."""
    file = Path(os.path.realpath(os.path.expanduser(choice)))
    text = read_text(file)
    if state and state.settings.rules not in (None, text) and _is_as_synced(file, state):
        # A script may pass --agent RUN/rules.toml every time, so nobody has reviewed the new text.
        raise UsageError(
            f"{file} differs from the remembered rules, and may have come from a store",
            "Read it, copy it out of the run, and give the copy to --agent.",
        )
    return _described(file, text)


def remembered(file: Path, text: str, state: State) -> Described:
    """Load a file named earlier. Use the remembered `text` if a pull could have edited it."""
    earlier = Described(parse_rules(file, text))
    # The path was saved with its links resolved, so any link in it now was added later.
    is_safe = os.path.realpath(file) == str(file) and not (
        earlier.covers(file)
        or _name_in_run(file, state) is not None
        or any(os.path.isdir(folder / STATE_FOLDER) for folder in file.parents)
    )
    if is_safe and os.path.isfile(file) and (now := read_text(file)) != text:
        text = now
    return _described(file, text)


def _described(file: Path, text: str) -> Described:
    rules = parse_rules(file, text)
    if not any(value for _, value in rules.declared):
        raise UsageError(
            f"The rules file {file} declares no rule, so it would call any folder resumable",
            'Add one, such as required = ["state.db"], or give --agent generic.',
        )
    return Described(rules)


def _name_in_run(file: Path, state: State) -> str | None:
    last = state.intact_manifest()
    places = {**(last.header.roots if last else {}), "": str(state.directory)}
    for root, place in places.items():
        if (below := relative_to(str(file), place)) is not None:
            return under_root(root, below)
    return None


def _is_as_synced(file: Path, state: State) -> bool:
    """Whether it is a file of the run that nobody here has edited since a push or pull."""
    if (path := _name_in_run(file, state)) is None:
        return False
    if (journal := state.journal()) and path in journal.states:
        return True
    digest = blake3(file.read_bytes()).hexdigest()
    manifests = (state.kept_manifest(each.manifest) for each in state.ledger.positions.values())
    return any(
        manifest and path in manifest.entries and manifest.entries[path].blake3 == digest
        for manifest in (state.intact_manifest(), *manifests)
    )
