"""What every command does: call one API function, and print its result."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

import click

from manifests.base.errors import UsageError
from manifests.capture.exclusions import parse_patterns
from manifests.model.report import Result
from runsync._api.two_stores import OtherStoreFlags
from runsync._cli.console import Console
from runsync._cli.progress_bar import ProgressBar
from runsync._process.isolation import declare_own_process
from syncer.stores.options import StoreOptions

Outcome = TypeVar("Outcome", bound=Result)


def invoke(
    function: Callable[..., Outcome],
    show: Callable[[Console, Outcome], None],
    flags: dict[str, Any],
) -> int:
    console = take_console(flags)
    result = call(function, console, api_arguments(flags))
    present(console, result, show)
    return result.exit_code


def present(console: Console, result: Outcome, show: Callable[[Console, Outcome], None]) -> None:
    with suppress(BrokenPipeError):  # a closed pipe, as with `head`, must not change the exit code
        if console.as_json:
            console.json(result.model_dump(mode="json"))
        elif result.exit_code or not console.quiet:
            show(console, result)


def take_console(flags: dict[str, Any]) -> Console:
    return Console(flags.pop("as_json"), flags.pop("quiet"), flags.pop("verbose"))


def api_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """Flags map to API arguments by name, except the store's options and --exclude-from."""
    arguments = dict(flags)
    urls = (str(arguments.get(name)) for name in ("url", "source", "dest", "repair_from"))
    if any(url.lower().startswith("memory://") for url in urls):
        raise UsageError("A memory:// store would end with this command", "Give a path or s3://")
    store = {f.name: arguments.pop(f.name) for f in fields(StoreOptions) if f.name in arguments}
    if store:
        arguments["store"] = StoreOptions(**store)
    if files := arguments.pop("exclude_from", ()):
        patterns = [pattern for file in files for pattern in _patterns_in(file)]
        arguments["exclude"] = [*patterns, *arguments["exclude"]]
    return arguments


def take_other_store(flags: dict[str, Any], prefix: str) -> StoreOptions | None:
    """The options of a command's second store, if any flag that begins with `prefix` was given."""
    names = [field.name for field in fields(StoreOptions)]
    given = {name: value for name in names if (value := flags.pop(f"{prefix}_{name}", None))}
    return OtherStoreFlags(**given) if given else None


def _patterns_in(file: str) -> list[str]:
    try:
        return parse_patterns(Path(file).read_bytes())
    except OSError as error:
        raise UsageError(
            f"The exclude file {file} cannot be read: {error.strerror}", "Check --exclude-from."
        ) from None


def call(function: Callable[..., Outcome], console: Console, arguments: dict[str, Any]) -> Outcome:
    """Call the function. If it needs a password and there is a terminal, prompt and call again."""
    declare_own_process()
    try:
        result = _with_progress(function, console, arguments)
        errors = {run.error.code for run in getattr(result, "runs", ()) if run.error}
        if "password-required" not in errors or not can_prompt() or arguments.get("scheduler"):
            return result
        is_new = "encrypt" in arguments  # a backup may create a run, so confirm the password
    except UsageError as error:
        if error.code != "password-required" or not can_prompt():
            raise
        from syncer.repository.keys import NewPasswordRequiredError

        is_new = arguments.get("encrypt") or isinstance(error, NewPasswordRequiredError)
    arguments["store"] = with_typed_password(arguments["store"], new=is_new)
    return _with_progress(function, console, arguments)


def with_typed_password(store: StoreOptions, *, new: bool) -> StoreOptions:
    password = click.prompt("Password", hide_input=True, confirmation_prompt=new, err=True)
    return replace(store, password=password)


def can_prompt() -> bool:
    return os.isatty(0) and sys.stderr.isatty()


def _with_progress(
    function: Callable[..., Outcome], console: Console, arguments: dict[str, Any]
) -> Outcome:
    with ProgressBar(console) as bar:
        return function(**arguments, progress=bar)
