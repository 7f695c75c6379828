"""Read a program's version from its files. Running it could write files or send telemetry."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from manifests.agents.kit.json_values import as_dict, as_text

_PARENTS_SEARCHED = 4


def installed_version(program: str) -> str | None:
    """From its npm package, or from a path such as `claude/versions/2.1.0` or `codex/0.1.0`."""
    if (found := shutil.which(program)) is None:
        return None
    place = Path(found).resolve()
    in_path = rf"/{re.escape(program)}[\w-]*/(?:versions/)?(\d+\.\d+\.\d+)(?:/|$)"
    if version := re.search(in_path, str(place)):
        return version[1]
    for folder in place.parents[:_PARENTS_SEARCHED]:
        with suppress(OSError, ValueError):
            package = as_dict(json.loads((folder / "package.json").read_bytes()))
            if program in as_text(package.get("name")):
                return as_text(package.get("version")) or None
    return None
