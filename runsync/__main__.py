"""The start of the `runsync` process, before anything heavy is imported."""

import gc
import os
import sys

from runsync._process.allocator import reuse_large_buffers
from runsync._process.support import require_posix

_STORE_COMMANDS = (
    "export import push pull verify status log diff ls cat backup restore copy scrub prune rm"
)


def main() -> None:
    try:
        require_posix()
    except ImportError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    # Start-up creates many objects and almost no garbage, so collecting often would waste time.
    gc.set_threshold(500_000, 20, 20)
    reuse_large_buffers()
    # macOS does not allow its system libraries in a forked child.
    if sys.platform == "linux" and sys.stdout and sys.stderr and _will_use_s3(sys.argv[1:]):
        from syncer.stores.s3 import process as s3_process

        s3_process.start()
    from runsync._cli.main import main as command

    command()


def _will_use_s3(words: list[str]) -> bool:
    """Guess from the arguments whether S3 is needed. A wrong guess only costs time."""
    if not words or words[0] not in _STORE_COMMANDS.split() or {"-h", "--help"} & set(words):
        return False
    if any(word.startswith("s3://") or _names_a_store(word) for word in words):
        return True
    return words[0] in ("push", "status", "diff") and any(map(_remembers_s3, [*words[1:], "."]))


def _names_a_store(word: str) -> bool:
    name, colon, path = word.partition(":")
    return bool(colon) and name.replace("-", "_").isidentifier() and not path.startswith("//")


def _remembers_s3(directory: str) -> bool:
    settings = os.path.join(directory, ".runsync/local/settings.json")
    if not (os.path.isfile(settings) and os.access(settings, os.R_OK)):
        return False
    with open(settings, "rb") as file:
        return b'"s3://' in file.read(2**14)


if __name__ == "__main__":
    main()
