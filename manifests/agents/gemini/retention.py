"""Each start of Gemini CLI deletes the project's old sessions, by the date inside each file."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from manifests.agents.gemini.detect import HOME, configured_home
from manifests.agents.gemini.sessions import Found
from manifests.agents.kit.detection import head_of
from manifests.agents.kit.json_values import as_dict, as_text
from manifests.base.findings import Finding, finding
from manifests.base.text import count
from manifests.contract.adaptation import Adaptation
from manifests.contract.view import RunView

_DAY = 86_400
_UNITS = {"h": 3600, "d": _DAY, "w": 7 * _DAY, "m": 30 * _DAY}
_DEFAULT = 30 * _DAY
_NEAR = 0.75  # the share of its time after which a session is about to be deleted
_SETTINGS = "settings.json"
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def seconds_kept(view: RunView) -> int | None:
    """None if the user's settings turn the cleanup off."""
    own = next(filter(view.has_file, (f"{HOME}/{_SETTINGS}", _SETTINGS)), None)
    data = view.read(own) if own else head_of(configured_home() / _SETTINGS, 2**20)
    try:
        settings = json.loads(_STRING_OR_COMMENT.sub(r"\1", data.decode(errors="replace")))
    except (ValueError, RecursionError):
        return _DEFAULT
    retention = as_dict(as_dict(as_dict(settings).get("general")).get("sessionRetention"))
    if retention.get("enabled") is False:
        return None
    age = re.fullmatch(r"([1-9][0-9]{0,8})([hdwm])", as_text(retention.get("maxAge")))
    return int(age[1]) * _UNITS[age[2]] if age else _DEFAULT


def check_age(path: str, updated: int, kept: int) -> Iterator[Finding]:
    if (age := int(time.time()) - updated) > _NEAR * kept:
        old = count(age // _DAY, "day")
        message = f"is {old} old, and Gemini CLI deletes sessions after {kept / _DAY:g}"
        remedy = (
            "Resume it first, or set general.sessionRetention.enabled to false in settings.json."
        )
        yield finding("transcript-expiring", message, path, remedy=remedy)


def renewal(session: str, now: float) -> bytes:
    """The line that dates a session anew."""
    today = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds")
    # The id tells this line from a stamp, which would suggest that a message was lost.
    fields = {"sessionId": session, "lastUpdated": today.replace("+00:00", "Z")}
    return json.dumps({"$set": fields}).encode() + b"\n"


def renew(adaptation: Adaptation, newest_first: Sequence[Found]) -> None:
    """Date all the sessions today or none, so that they stay in order."""
    view, now = adaptation.view, time.time()
    # Nothing can be appended to a JSON document, or to half a line.
    sessions = [s for s in newest_first if s.read and s.read.id and s.path.endswith(".jsonl")]
    sessions = [s for s in sessions if s.read and not s.read.is_torn]
    if not sessions or (kept := seconds_kept(view)) is None:
        return
    if now - sessions[-1].time <= _NEAR * kept:
        return
    now -= now % (kept // 30)  # rounded, so that pulling again writes the same bytes
    for rank, session in enumerate(sessions):
        data = b"".join(view.blocks(session.path)).removesuffix(b"\n")
        adaptation.write(session.path, b"%b\n%b" % (data, renewal(session.id, now - rank)))
    dated = count(len(sessions), "session")
    adaptation.note(sessions[-1].path, f"{dated} dated today, or Gemini CLI would delete old ones")
