"""Claude Code deletes transcripts with an old mtime, so a pull must not restore old mtimes."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from manifests.agents.kit.json_values import as_count, as_dict
from manifests.base.findings import Finding, finding
from manifests.base.text import command, count
from manifests.contract.adaptation import Adaptation
from manifests.contract.view import RunView

_DEFAULT_DAYS = 30
_SECOND_NS = 10**9
_DAY_NS = 86_400 * _SECOND_NS
# Files younger than this keep their mtimes, because their deletion is still far off.
_RENEWED_FROM_DAYS = 7


def _days_kept(home: Path) -> int:
    with suppress(OSError, ValueError, RecursionError):
        settings = as_dict(json.loads((home / "settings.json").read_bytes()))
        return as_count(settings.get("cleanupPeriodDays")) or _DEFAULT_DAYS
    return _DEFAULT_DAYS


def check_age(view: RunView, path: str, session: str, home: Path) -> list[Finding]:
    age = (time.time_ns() - view.entries[path].mtime_ns) // _DAY_NS
    if age < 1 or age < (days := _days_kept(home)):
        return []
    message = f"is {count(age, 'day')} old, and Claude Code deletes transcripts after {days}"
    remedy = f"Before you start Claude Code, run {command('touch', view.location(path))}"
    return [finding("transcript-expiring", message, path, session=session, remedy=remedy)]


def renew(adaptation: Adaptation, paths: Sequence[str]) -> None:
    """Touch all the files or none, in their old order: `claude --continue` takes the newest."""
    entries, now = adaptation.view.entries, time.time_ns()
    newest_first = sorted(paths, key=lambda path: entries[path].mtime_ns, reverse=True)
    if not paths or now - entries[newest_first[-1]].mtime_ns < _RENEWED_FROM_DAYS * _DAY_NS:
        return
    for rank, path in enumerate(newest_first):
        adaptation.touch(path, now - rank * _SECOND_NS)
    dated = count(len(paths), "session file")
    adaptation.note(newest_first[-1], f"{dated} dated today, or Claude Code would delete old ones")
