"""Claude Code deletes transcripts with an old mtime, so a pull must not restore old mtimes."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from manifests.agents.claude_code.provider import CLAUDE
from manifests.agents.kit.json_values import as_count, as_dict
from manifests.base.findings import Finding, finding
from manifests.base.text import command, count
from manifests.contract.adaptation import Adaptation
from manifests.contract.view import RunView

_SETTINGS = ("settings.json", "settings.local.json")
_DEFAULT_DAYS = 30
_SECOND_NS = 10**9
_DAY_NS = 86_400 * _SECOND_NS
_HOUR_NS = 3_600 * _SECOND_NS
# Files keep their mtimes while their deletion is far off: for a week, or a quarter of the period.
_RENEWED_FROM_DAYS = 7


def _days_kept(read_settings: Callable[[], bytes]) -> int:
    with suppress(OSError, ValueError, RecursionError):
        settings = as_dict(json.loads(read_settings()))
        return as_count(settings.get("cleanupPeriodDays")) or _DEFAULT_DAYS
    return _DEFAULT_DAYS


def _shortest_period(adaptation: Adaptation) -> int:
    """Of the settings that are pulled, and those of this machine's home and projects."""
    view, recorded = adaptation.view, adaptation.header.workdirs.values()
    projects = {Path(cwd, ".claude") for cwd in (*recorded, *map(adaptation.to.move, recorded))}
    # The run may be the home, its `projects` folder, one project's folder, or Archon's.
    folders = {view.directory, *view.directory.parents[:2], CLAUDE.store().parent, *projects}
    files = (folder / name for folder in folders for name in _SETTINGS)
    readers: list[Callable[[], bytes]] = [file.read_bytes for file in files if os.path.isfile(file)]
    readers += [partial(view.read, name) for name in _SETTINGS if view.has_file(name)]
    return min(map(_days_kept, readers), default=_DEFAULT_DAYS)


def check_age(view: RunView, path: str, session: str, home: Path) -> list[Finding]:
    age = (time.time_ns() - view.entries[path].mtime_ns) // _DAY_NS
    if age < 1 or age < (days := _days_kept((home / "settings.json").read_bytes)):
        return []
    message = f"is {count(age, 'day')} old, and Claude Code deletes transcripts after {days}"
    remedy = f"Before you start Claude Code, run {command('touch', view.location(path))}"
    return [finding("transcript-expiring", message, path, session=session, remedy=remedy)]


def renew(adaptation: Adaptation, paths: Sequence[str]) -> None:
    """Touch all the files or none, in their old order: `claude --continue` takes the newest."""
    entries, now = adaptation.view.entries, time.time_ns()
    newest_first = sorted(paths, key=lambda path: entries[path].mtime_ns, reverse=True)
    young_ns = min(_RENEWED_FROM_DAYS * _DAY_NS, _shortest_period(adaptation) * _DAY_NS // 4)
    if not paths or now - entries[newest_first[-1]].mtime_ns < young_ns:
        return
    step_ns = min(_SECOND_NS, _HOUR_NS // len(paths))
    for rank, path in enumerate(newest_first):
        adaptation.touch(path, now - rank * step_ns)
    dated = count(len(paths), "session file")
    adaptation.note(newest_first[-1], f"{dated} dated today, or Claude Code would delete old ones")
