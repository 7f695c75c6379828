"""Durations, rates, times and pairs, as people type them and read them."""

import re
from datetime import UTC, datetime
from typing import Any

import click

from runsync._api.durations import NUMBER, parse_duration

_NOTICEABLE_SKEW = 300
_RATE = re.compile(rf"({NUMBER}) ?([kmg]?)(i?)b?(?:/s)?", re.IGNORECASE | re.ASCII)


class _Text(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    expected: str

    def parse(self, text: str) -> object:
        raise NotImplementedError

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        parsed = self.parse(value) if isinstance(value, str) else value
        if parsed is None:
            self.fail(f"{value} is not {self.expected}.", param, ctx)
        return parsed


class Duration(_Text):
    name, expected = "duration", "a duration such as 0.5s, 5m, 2h or 30d"

    def parse(self, text: str) -> object:
        return parse_duration(text)


class Rate(_Text):
    name, expected = "rate", "bytes per second, such as 500K or 10M"

    def parse(self, text: str) -> object:
        if (match := _RATE.fullmatch(text.strip())) is None:
            return None
        power = " kmg".index(match[2].lower() or " ")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


class Percent(_Text):
    name, expected = "percent", "a percentage such as 10"

    def parse(self, text: str) -> object:
        return float(text.rstrip("%")) if re.fullmatch(f"({NUMBER})%?", text) else None


class Moment(_Text):
    name = "snapshot"
    expected = "a snapshot's number or id, a time such as 2026-03-01T14:00, or an age such as 2h"

    def parse(self, text: str) -> object:
        if re.fullmatch(r"[0-9]{1,7}", text):
            return int(text)
        if re.fullmatch(r"[0-9a-f]{8,32}", text):
            return text
        if (age := parse_duration(text.removesuffix(" ago"))) is not None:
            return datetime.now(UTC) - age
        try:
            # A date without a time means the end of that day.
            is_day = re.fullmatch(r"\d{4}-\d\d-\d\d", text)
            return datetime.fromisoformat(
                f"{text}T23:59:59.999999" if is_day else text
            ).astimezone()
        except (ValueError, OverflowError, OSError):
            return None


class Since(_Text):
    name, expected = "since", "an age such as 2d, or a time such as 2026-03-01"

    def parse(self, text: str) -> object:
        if (age := parse_duration(text.removesuffix(" ago"))) is not None:
            return age
        try:
            return datetime.fromisoformat(text).astimezone()
        except (ValueError, OverflowError, OSError):
            return None


class Pair(_Text):
    def __init__(self, shape: str) -> None:
        self.name, self.expected = shape, f"of the form {shape}"

    def parse(self, text: str) -> object:
        left, _, right = text.partition("=")
        return (left, right) if left and right else None


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.95:
            return f"{amount:.0f} B" if unit == "B" else f"{amount:.1f} {unit}"
        amount /= 1000
    return f"{amount:,.1f} TB"


def age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if seconds < -_NOTICEABLE_SKEW:
        return f"in the future ({local_time(moment)})"
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


def local_time(moment: datetime) -> str:
    try:
        return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
    except (OverflowError, ValueError):
        return moment.isoformat()
