"""The flags that commands share, each defined once."""

import os
from collections.abc import Callable
from typing import Any

import click

from runsync._cli.values import Duration, Moment, Pair, Rate

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def flag(name: str, help_text: str) -> Decorator:
    return click.option(name, is_flag=True, help=help_text)


def _grouped(_ctx: object, _param: object, pairs: tuple[tuple[str, str], ...]) -> object:
    grouped: dict[str, list[str]] = {}
    for name, value in pairs:
        grouped.setdefault(name, []).append(value)
    return grouped


def _one_each(_ctx: object, _param: object, pairs: tuple[tuple[str, str], ...]) -> object:
    targets: dict[str, str] = {}
    for old, new in pairs:
        if (first := targets.setdefault(os.path.normpath(old), new)) != new:
            raise click.BadParameter(f"{old} is mapped to both {first} and {new}.")
    return dict(pairs)


PATH = click.Path(readable=False)

output = together(
    click.option(
        "--json", "as_json", is_flag=True, help="Print the result, or the error, as JSON."
    ),
    click.option("-q", "--quiet", is_flag=True, help="Print nothing unless something is wrong."),
    click.option("-v", "--verbose", is_flag=True, help="Print every finding and path."),
)
agent = click.option(
    "--agent", metavar="NAME|FILE.toml", help="Use these rules instead of detecting the agent."
)
accept = click.option(
    "--accept", metavar="CODE", multiple=True, help="Waive the findings with this code."
)
path_map = click.option(
    "--map",
    "path_map",
    type=Pair("OLD=NEW"),
    multiple=True,
    callback=_one_each,
    help="Paths that the run recorded under OLD are under NEW on this machine.",
)
deep = flag("--deep", "Run SQLite's full integrity check, not the quick one.")
expect = click.option(
    "--expect",
    type=Pair("FACT=VALUE"),
    multiple=True,
    callback=_grouped,
    help="Fail unless the run has this fact, such as target=https://example.com.",
)
session = click.option(
    "--session", metavar="ID", help="Check this session rather than the most recent."
)
judging = together(agent, session, expect, accept, path_map, deep)
selecting = together(
    click.option(
        "--exclude",
        metavar="PATTERN",
        multiple=True,
        help="Leave out what this gitignore pattern matches. Later commands remember it.",
    ),
    click.option(
        "--exclude-from",
        type=PATH,
        metavar="FILE",
        multiple=True,
        help="Read such patterns from FILE.",
    ),
    flag("--reset-excludes", "Forget the remembered patterns."),
    flag("--include-logins", "Include logins, such as auth.json."),
)
capturing = together(agent, selecting, accept, path_map, deep)
at = click.option(
    "--at",
    type=Moment(),
    metavar="N|ID|TIME",
    help="Use this snapshot, or the newest one at this time or age.",
)
jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Threads that compress at once; reading takes one more. Default: one per core.",
)


def _keep(period: str, unit: str) -> Decorator:
    help_text = f"Keep one snapshot for each of the last N {unit} that have any (UTC)."
    return click.option(f"--keep-{period}", type=click.IntRange(1), metavar="N", help=help_text)


retention = together(
    click.option("--keep-last", type=click.IntRange(1), metavar="N", help="Keep the newest N."),
    click.option("--keep-within", type=Duration(), help="Keep all that are younger than this."),
    _keep("hourly", "hours"),
    _keep("daily", "days"),
    _keep("weekly", "weeks"),
    _keep("monthly", "months"),
)
dry_run = flag("--dry-run", "Say what would be done, and change nothing.")
metrics = click.option(
    "--metrics", type=PATH, metavar="FILE", help="Write Prometheus metrics here, even on failure."
)
encrypt = flag("--encrypt", "Encrypt a new stored run with a password.")
pulling = together(
    flag("--as-is", "Do not adapt the run's paths to this machine."),
    flag("--fallback", "If the newest snapshot is not resumable, take the last that is."),
    flag("--salvage", "Restore the files that are intact, even if the run is not resumable."),
    click.option(
        "--take",
        metavar="NAME",
        multiple=True,
        help="Replace this machine's own setting, such as settings.json, with the stored one.",
    ),
    flag("--force", "Move local changes into .runsync/replaced/ and continue."),
)
connection = together(
    click.option("--profile", metavar="NAME", help="The AWS profile."),
    click.option("--endpoint-url", metavar="URL", help="The address of an S3-compatible server."),
)
store = together(
    connection,
    click.option(
        "--password-file",
        type=PATH,
        metavar="FILE",
        help="Read the password here, not from RUNSYNC_PASSWORD.",
    ),
)
limit_rate = click.option(
    "--limit-rate", type=Rate(), help="Bytes per second in each direction, such as 10M."
)
transfer = together(jobs, limit_rate, store)
server_encryption = together(
    click.option(
        "--sse",
        type=click.Choice(["AES256", "aws:kms", "aws:kms:dsse"]),
        help="S3's server-side encryption.",
    ),
    click.option("--sse-kms-key-id", metavar="KEY", help="The KMS key for server-side encryption."),
)
storage_class = click.option(
    "--storage-class", metavar="CLASS", help="S3's storage class for packs."
)
uploading = together(transfer, server_encryption, storage_class)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Spread the runs over this Dask cluster."
)


def other_connection(prefix: str, subject: str) -> Decorator:
    """For the second store of a command that has two."""
    return together(
        click.option(f"--{prefix}-profile", metavar="NAME", help=f"The AWS profile for {subject}."),
        click.option(
            f"--{prefix}-endpoint-url", metavar="URL", help=f"The S3 server of {subject}."
        ),
    )
