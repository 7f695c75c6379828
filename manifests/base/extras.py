"""The optional packages, and how to add them to this installation."""

import os
import sys
from importlib.util import find_spec

from manifests.base.errors import UsageError
from manifests.base.text import command

# As in pyproject.toml.
EXTRAS = {
    "azure": "adlfs>=2026.8",
    "dask": "distributed>=2025.1",
    "gcs": "gcsfs>=2026.9",
    "sftp": "asyncssh>=2.24",
}


def missing_extra(what: str, extra: str) -> UsageError:
    """The remedy names the package, because the name `runsync` on PyPI is not this project's."""
    if os.path.exists(os.path.join(sys.prefix, "pipx_metadata.json")):
        installer = ["pipx", "inject", os.path.basename(sys.prefix)]
    elif find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv makes environments without pip
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return UsageError(
        f"{what} needs runsync's {extra} extra",
        f"Install its package: {command(*installer, EXTRAS[extra])}",
    )
