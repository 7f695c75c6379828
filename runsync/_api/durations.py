"""Durations, as the command and the API take them."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import TypeAlias

from manifests.base.errors import UsageError

Seconds: TypeAlias = float | timedelta | str

# Few enough digits that no value overflows.
NUMBER = r"[0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800, "y": 365 * 86400}
_DURATION = rf"({NUMBER}) ?(ms|[smhdwy])"


def parse_duration(text: str) -> timedelta | None:
    if not re.fullmatch(f"(?:{_DURATION} ?)+", text.strip()):
        return timedelta(0) if text == "0" else None
    seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION, text))
    return timedelta(seconds=seconds) if seconds < 1000 * _SECONDS["y"] else None


def duration(value: Seconds, name: str) -> timedelta:
    span = None
    if isinstance(value, timedelta):
        span = value
    elif isinstance(value, str):
        span = parse_duration(value)
    else:
        with suppress(TypeError, ValueError, OverflowError):
            span = timedelta(seconds=value)
    if span is None or span < timedelta(0):
        problem = f"{value!r}, which is not a duration" if span is None else "negative"
        raise UsageError(
            f"{name} is {problem}",
            'Give seconds, a timedelta, or text with a unit such as "30s" or "2h".',
        )
    return span
