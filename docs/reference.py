"""The reference tables, from the commands, the API and the finding codes themselves."""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import click
from pydantic import BaseModel

import runsync
from docs.blocks import table
from manifests.base.codes import CODES
from runsync._cli.main import cli
from tests.conformance.driver import all_drivers
from tests.conformance.harness.report import traceless_table

HERE = Path(__file__).parent
_ON_EVERY_COMMAND = ("as_json", "quiet", "verbose")


def blocks():
    yield HERE / "commands.md", "commands", _commands()
    yield HERE / "findings.md", "codes", _codes()
    yield HERE / "api.md", "functions", _functions()
    yield HERE / "api.md", "types", _types()
    yield HERE / "agents.md", "traceless", traceless_table(all_drivers().values())


def _commands():
    top = click.Context(cli, info_name="runsync")
    commands = {name: cli.get_command(top, name) for name in cli.list_commands(top)}
    rows = ([f"[`{name}`](#{name})", each.short_help] for name, each in commands.items())
    sections = (_command(click.Context(each, top, name)) for name, each in commands.items())
    return "\n".join([table(["Command", "Job"], rows), *sections])


def _command(context):
    command = context.command
    prose, _, example = inspect.cleandoc(command.help).partition("\b\nExample:\n")
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    options = [p for p in command.params if isinstance(p, click.Option)]
    records = (o.get_help_record(context) for o in options if o.name not in _ON_EVERY_COMMAND)
    rows = ([f"`{flag}`", _plain(meaning)] for flag, meaning in records)
    lines = "".join(f"{line[2:]}\n" for line in example.splitlines())
    return f"### {context.info_name}\n\n`{usage}`\n\n{_plain(prose)}```sh\n{lines}```\n\n" + table(
        ["Option", "Meaning"], rows
    )


def _plain(text):
    return re.sub(r"  \[[^]]*x[^]]*\]$", "", text).replace("*", r"\*")


def _codes():
    rows = (
        [
            f"`{name}`",
            code.severity if code.waivable else f"{code.severity}; cannot be accepted",
            code.meaning,
            code.remedy,
        ]
        for name, code in sorted(CODES.items())
    )
    return table(["Code", "Default severity", "Meaning", "Remedy"], rows)


def _public():
    return {name: getattr(runsync, name) for name in runsync.__all__}


def _functions():
    def row(name, function):
        parameters = inspect.signature(function).parameters.values()
        leading = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
        keywords = [p for p in parameters if p.kind == p.KEYWORD_ONLY]
        call = ", ".join(p.name + ("" if p.default is p.empty else "=None") for p in leading)
        result = function if name == "run" else function.__annotations__["return"]
        return [f"`{name}({call})`", _names(p.name for p in keywords), f"`{result.__name__}`"]

    rows = (row(name, thing) for name, thing in _public().items() if name.islower())
    return table(["Function", "Keywords", "Returns"], rows)


def _types():
    bases = (runsync.Report, runsync.Result, BaseModel)

    def row(name, kind):
        if is_dataclass(kind):
            return [f"`{name}`", _names(f.name for f in fields(kind) if f.name[0] != "_")]
        base = next(base for base in bases if issubclass(kind, base) and base is not kind)
        inherited = set() if base is BaseModel else _field_names(base)
        own = _names(field for field in _field_names(kind) if field not in inherited)
        return [f"`{name}`", own if base is BaseModel else f"Those of `{base.__name__}`, {own}"]

    kinds = {name: thing for name, thing in _public().items() if isinstance(thing, type)}
    shown = {n: kind for n, kind in kinds.items() if is_dataclass(kind) or issubclass(kind, bases)}
    return table(["Type", "Fields"], (row(name, kind) for name, kind in shown.items()))


def _field_names(model):
    shown = [name for name, field in model.model_fields.items() if not field.exclude]
    return [*shown, *model.model_computed_fields]


def _names(names):
    return ", ".join(f"`{name}`" for name in names)
