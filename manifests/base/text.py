"""Make names and messages safe for JSON, terminals and shells."""

import codecs
import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_BYTE = re.compile("\0([89a-f][0-9a-f])")
# Azure's CONTAINER@ACCOUNT is no login.
_URL_LOGIN = re.compile(r"(?<=://)(?![\w$-]+@\w+\.(?:dfs|blob)\.core\.windows\.net)[^/\s]*@")
# The keyword is matched in a lookahead, which never backtracks, so a long name takes linear time.
_URL_SECRET = re.compile(
    r"(?i)([?&](?=[\w.-]*?(?:token|key|secret|pass|sig|auth))[\w.-]*=)[^&#\s]*"
)


def to_json_text(text: str) -> str:
    """JSON cannot hold non-UTF-8 bytes. Write each as NUL and hex, as no file name has a NUL."""
    if text.isascii():
        return text
    with suppress(UnicodeError):
        text = os.fsencode(text).decode("utf-8", "surrogateescape")
    return _SURROGATE.sub(_escape_surrogate, text)


def _escape_surrogate(match: re.Match[str]) -> str:
    byte = ord(match[0]) - 0xDC00
    return f"\0{byte:02x}" if 0x80 <= byte <= 0xFF else "\ufffd"


def from_json_text(text: str) -> str:
    if text.isascii() and "\0" not in text:
        return text
    return as_file_name(_ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), text))


def as_file_name(text: str) -> str:
    """A name from a UTF-8 document, as this process sees it on disk, even in the C locale."""
    with suppress(UnicodeError):
        return os.fsdecode(text.encode("utf-8", "surrogateescape"))
    return text


def decode_saved_text(data: bytes, *, strict: bool = True) -> str:
    """A file that an editor saved: UTF-16 if its BOM says so, else UTF-8. The BOM is dropped."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "strict" if strict else "replace")
    return data.decode("utf-8-sig", "strict" if strict else "surrogateescape")


def printable(text: str) -> str:
    """Escape control characters, which a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escaped(c) for c in text)


def _escaped(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def command(*words: object) -> str:
    """A command line that is safe to print and means the same when pasted into a shell."""
    return " ".join(_shell_word(str(word)) for word in words)


def _shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    is_file_name = all("\udc80" <= found <= "\udcff" for found in _SURROGATE.findall(word))
    raw = word.encode("utf-8", "surrogateescape" if is_file_name else "replace")
    plain = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in raw)
    return f"$'{''.join(plain)}'"


def without_secrets(text: str) -> str:
    """Drop logins and tokens from the URLs in `text`."""
    if "@" in text:
        text = _URL_LOGIN.sub("", text)
    return _URL_SECRET.sub(r"\1***", text) if "=" in text else text


def as_fact(text: str, limit: int = 300) -> str:
    """An agent's text without secrets or invalid Unicode, cut short enough to store and show."""
    text = without_secrets(text)[:limit]
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def closest(word: str, known: Iterable[str]) -> str | None:
    """What a mistyped word was probably meant to be."""
    from difflib import get_close_matches

    by_lowercase = {each.lower(): each for each in known}
    return next((by_lowercase[m] for m in get_close_matches(word.lower(), by_lowercase, 1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return f" (did you mean {meant}?)" if (meant := closest(word, known)) else ""


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def timestamp() -> str:
    """Now, for the name of a folder."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
