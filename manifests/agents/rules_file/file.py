"""Read the TOML file in which a user describes their own agent."""

import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from manifests.agents.rules_file.globs import Glob
from manifests.agents.rules_file.read_only_sql import NotAQueryError, refuse_unless_query
from manifests.base.errors import UsageError
from manifests.model.paths import is_plain_relative, is_root_name, split_root, under_root

PLACEHOLDER = re.compile(r"\{(\w+)\}")

_PATH_LISTS = ("required", "json", "append_only", "logins")
_MAX_SIZE = 2**20


class Query(NamedTuple):
    key: str
    database: Glob
    sql: str
    message: str


class Root(NamedTuple):
    location: str  # absolute, or from ~
    files: list[Glob]


@dataclass(frozen=True)
class Rules:
    file: Path
    text: str
    required: list[Glob]
    json: list[Glob]
    append_only: list[Glob]
    logins: list[Glob]
    queries: list[Query]
    roots: dict[str, Root]
    resume: list[str]


class _KeyMistakeError(Exception):
    """Its arguments are the key and what is wrong with it."""


def mistake(file: Path, key: str, problem: str) -> UsageError:
    return UsageError(f"{file}: {key} {problem}", "Mend the file; docs/agents.md lists its keys.")


def read_text(file: Path) -> str:
    """The same text however an editor saved it."""
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_SIZE + 1)
        is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        if len(data) > _MAX_SIZE:
            raise UsageError(f"{file} is too large for a rules file", "Check the path.")
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        message = f"The rules file {file} cannot be read: {error.strerror}"
        raise UsageError(message, "Check the path given to --agent.") from None
    except UnicodeError:
        raise UsageError(f"The rules file {file} is not UTF-8", "Save it as UTF-8.") from None
    return "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", text)).rstrip() + "\n"


def parse_rules(file: Path, text: str) -> Rules:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise mistake(file, "the file", f"is not valid TOML: {error}") from None
    try:
        _table(document, "", (*_PATH_LISTS, "sql", "roots", "resume"))
        roots = _roots(document.get("roots", {}))
        paths = {key: _globs(document.get(key, []), key, roots) for key in _PATH_LISTS}
        queries = _queries(document.get("sql", []), roots)
        resume = _resume(document.get("resume", []))
    except _KeyMistakeError as error:
        raise mistake(file, *error.args) from None
    return Rules(file, text, queries=queries, roots=roots, resume=resume, **paths)


def _table(value: object, key: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _KeyMistakeError(key, "must be a table")
    for name in value:
        if name not in known:
            problem = f"is not a known key; here they are {', '.join(known)}"
            if key and name in (*_PATH_LISTS, "resume"):
                problem = "must come before the first [table]"
            raise _KeyMistakeError(f"{key}.{name}" if key else name, problem)
    return value


def _text(value: object, key: str) -> str:
    if value is None:
        raise _KeyMistakeError(key, "is missing")
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise _KeyMistakeError(key, "must be a string with some text")
    return value


def _texts(value: object, key: str) -> list[str]:
    if not isinstance(value, list):
        raise _KeyMistakeError(key, 'must be a list of strings, such as ["a", "b"]')
    return [_text(item, f"{key}[{number}]") for number, item in enumerate(value, 1)]


def _glob(text: str, key: str, roots: dict[str, Root]) -> Glob:
    root, below = split_root(text)
    if below != text and root not in roots:
        raise _KeyMistakeError(key, f"names the root {root!r}, but there is no [roots.{root}]")
    below = below.removeprefix("./").removesuffix("/")
    if not is_plain_relative(below) or below.startswith("~/"):
        raise _KeyMistakeError(key, "must be a relative path without .. or .runsync")
    return Glob(under_root(root, below))


def _globs(value: object, key: str, roots: dict[str, Root]) -> list[Glob]:
    return [_glob(text, f"{key}[{n}]", roots) for n, text in enumerate(_texts(value, key), 1)]


def _roots(value: object) -> dict[str, Root]:
    if not isinstance(value, dict):
        raise _KeyMistakeError("roots", "must be written as [roots.NAME]")
    roots = {}
    for name, fields in value.items():
        key = f"roots.{name}"
        if not is_root_name(name):
            raise _KeyMistakeError(key, "must be named with a-z, then a-z, 0-9, _ or -")
        table = _table(fields, key, ("location", "files"))
        location = _text(table.get("location"), f"{key}.location")
        if not (os.path.isabs(location) or location.partition("/")[0] == "~"):
            raise _KeyMistakeError(f"{key}.location", "must be absolute or begin with ~/")
        if not (files := _globs(table.get("files", []), f"{key}.files", {})):
            raise _KeyMistakeError(f"{key}.files", "must list the files that belong to the run")
        roots[name] = Root(location, files)
    return roots


def _queries(value: object, roots: dict[str, Root]) -> list[Query]:
    if not isinstance(value, list):
        raise _KeyMistakeError("sql", "must be written as [[sql]]")
    queries = []
    for number, fields in enumerate(value, 1):
        key = f"sql[{number}]"
        table = _table(fields, key, ("database", "query", "message"))
        database = _glob(_text(table.get("database"), f"{key}.database"), f"{key}.database", roots)
        sql = _text(table.get("query"), f"{key}.query")
        try:
            refuse_unless_query(sql)
        except NotAQueryError as error:
            raise _KeyMistakeError(f"{key}.query", str(error)) from None
        message = _text(table.get("message", "the query does not hold"), f"{key}.message")
        queries.append(Query(key, database, sql, message.strip()))
    return queries


def _resume(value: object) -> list[str]:
    words = _texts(value, "resume")
    for number, word in enumerate(words, 1):
        if unknown := sorted(set(PLACEHOLDER.findall(word)) - {"directory", "name"}):
            problem = f"has {{{unknown[0]}}}; the placeholders are {{directory}} and {{name}}"
            raise _KeyMistakeError(f"resume[{number}]", problem)
    return words
