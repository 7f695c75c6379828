"""Read the TOML file in which a user describes their own agent."""

import re
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationError

from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.rules_file.globs import Glob
from manifests.agents.rules_file.read_only_sql import checked_query
from manifests.base.errors import UsageError
from manifests.base.text import as_file_name, decode_saved_text
from manifests.base.validation import Table, first_mistake, require
from manifests.model.paths import is_plain_relative, is_root_name, split_root, under_root

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MAX_SIZE = 2**20

_text = require(lambda v: as_text(v).strip() and "\0" not in v, "must be a string with some text")
_root_name = require(is_root_name, "must be named with a-z, then a-z, 0-9, _ or -")
_location = require(lambda v: f"{v}/".startswith(("/", "~/")), "must be absolute or begin with ~/")
_some_files = require(bool, "must list the files that belong to the run")
_root_tables = require(lambda v: isinstance(v, dict), "must be written as [roots.NAME]")
_sql_tables = require(lambda v: isinstance(v, list), "must be written as [[sql]]")


def _glob(value: object, roots: Container[str]) -> Glob:
    value = as_file_name(_text(value))
    root, below = split_root(value)
    if below != value and root not in roots:
        raise ValueError(f"names the root {root!r}, but there is no [roots.{root}]")
    below = below.removeprefix("./").removesuffix("/")
    if not is_plain_relative(below) or below.startswith("~/"):
        raise ValueError("must be a relative path without .. or .runsync")
    return Glob(under_root(root, below))


def _command_word(word: str) -> str:
    if unknown := set(PLACEHOLDER.findall(word)) - {"directory", "name"}:
        raise ValueError(f"has {{{min(unknown)}}}; the placeholders are {{directory}} and {{name}}")
    return as_file_name(word)


_Text = Annotated[str, BeforeValidator(_text)]
_Pattern = Annotated[Glob, PlainValidator(lambda value, info: _glob(value, info.context))]
_PatternInRoot = Annotated[Glob, PlainValidator(lambda value: _glob(value, ()))]
_RootName = Annotated[str, AfterValidator(_root_name)]


class Query(Table):
    database: _Pattern
    sql: Annotated[_Text, AfterValidator(checked_query), Field(alias="query")]
    message: Annotated[_Text, AfterValidator(str.strip)] = "the query does not hold"


class Root(Table):
    location: Annotated[_Text, AfterValidator(_location), AfterValidator(as_file_name)]
    files: Annotated[list[_PatternInRoot], AfterValidator(_some_files)] = []


class Rules(Table):
    roots: Annotated[dict[_RootName, Root], BeforeValidator(_root_tables)] = {}
    required: list[_Pattern] = []
    json_files: Annotated[list[_Pattern], Field(alias="json")] = []
    append_only: list[_Pattern] = []
    logins: list[_Pattern] = []
    sql: Annotated[list[Query], BeforeValidator(_sql_tables)] = []
    resume: list[Annotated[_Text, AfterValidator(_command_word)]] = []


class RulesFile(NamedTuple):
    file: Path
    text: str
    declared: Rules


def mistake(file: Path, problem: str) -> UsageError:
    return UsageError(f"{file}: {problem}", "Correct the file; docs/agents.md lists its keys.")


def read_text(file: Path) -> str:
    """The file's text, without differences in BOM, line ends or trailing spaces."""
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_SIZE + 1)
        if len(data) > _MAX_SIZE:
            raise UsageError(f"{file} is too large for a rules file", "Check the path.")
        text = decode_saved_text(data)
    except OSError as error:
        message = f"The rules file {file} cannot be read: {error.strerror}"
        raise UsageError(message, "Check the path given to --agent.") from None
    except UnicodeError:
        raise UsageError(f"The rules file {file} is not UTF-8", "Save it as UTF-8.") from None
    return "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", text)).rstrip() + "\n"


def parse_rules(file: Path, text: str) -> RulesFile:
    try:
        document = tomllib.loads(text)
        roots = as_dict(document.get("roots"))
        return RulesFile(file, text, Rules.model_validate(document, context=roots))
    except ValidationError as error:
        raise mistake(file, first_mistake(error, Rules)) from None
    except (ValueError, RecursionError) as error:
        raise mistake(file, f"the file is not valid TOML: {error}") from None
