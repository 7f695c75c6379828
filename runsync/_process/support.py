"""The systems that runsync runs on."""

import sys


def require_posix() -> None:
    """Raise ImportError on Windows, which lacks the file locks that keep a database safe."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        has_locks = False
    else:
        has_locks = True
    if not has_locks or sys.platform == "win32":
        raise ImportError("runsync needs Linux or macOS. On Windows, install and run it in WSL.")
