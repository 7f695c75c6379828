"""Check a TOML file that a user wrote with pydantic, and name its first mistake in plain words."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from manifests.base.text import did_you_mean

_PROBLEMS = {
    "missing": "is missing",
    "model_type": "must be a table",
    "dict_type": "must be a table",
    "bool_type": "must be true or false",
    "string_type": "must be a string",
    "list_type": 'must be a list of strings, such as ["a", "b"]',
}


class Table(BaseModel):
    """A TOML table. It refuses unknown keys, and converts no value to another type."""

    model_config = ConfigDict(defer_build=True, frozen=True, strict=True, validate_default=True)

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: object) -> object:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.known_keys():
                hint, keys = did_you_mean(key, cls.known_keys()), ", ".join(cls.known_keys())
                problem = f"is not a known key{hint}; the keys here are {keys}"
                raise PydanticCustomError("unknown_key", "{error}", {"key": key, "error": problem})
        return table


def require(test: Callable[[Any], object], problem: str) -> Callable[[Any], Any]:
    """A validator. `problem` completes a sentence that starts with the key's name."""

    def check(value: object) -> object:
        if not test(value):
            raise ValueError(problem)
        return value

    return check


def first_mistake(error: ValidationError, model: type[Table]) -> str:
    """For example "sql[2].query is missing". List items count from 1."""
    first = error.errors()[0]
    context, path = first.get("ctx", {}), [part for part in first["loc"] if part != "[key]"]
    problem = context.get("error") or _PROBLEMS.get(first["type"], f"is wrong: {first['msg']}")
    if first["type"] == "unknown_key":
        # TOML puts a key that follows a [table] header into that table.
        if path and context["key"] in model.known_keys():
            problem = "must come before the first [table]"
        path.append(context["key"])
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{key[1:]} {problem}"
