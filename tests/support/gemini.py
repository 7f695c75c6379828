"""A home that the real Gemini CLI 0.72.0 wrote, moved to a test's user and dated yesterday."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.support.runs import unpack

KILLED = "6aca8156-fac4-43e1-b7f1-172a120b46ef"  # the newest; it has a sub-agent and an output file
FINISHED = "71a41ba3-8adb-4aed-91ed-1b68e72dd573"  # the oldest; it has those too
SHORT = "7a8c7a05"


def make_home(user, days_old=1):
    home = unpack("gemini-crashed", user) / ".gemini"
    (home / "settings.json").unlink()
    day = f'"{datetime.now(UTC) - timedelta(days=days_old):%Y-%m-%d}T'.encode()
    for file in filter(Path.is_file, home.rglob("*")):
        data = file.read_bytes().replace(b"/home/dev", bytes(user))
        file.write_bytes(data.replace(b'"2026-12-25T', day))
    return home


def transcript(home, session=KILLED):
    return next(home.glob(f"tmp/*/chats/session-*-{session[:8]}.jsonl"))
