"""The S3 backend in a process of its own.

Importing s3fs and creating its client take longer than all the rest of a small push. A child that
is forked at start-up does both on another core, and never competes for the parent's GIL. This
module imports very little, so that the fork happens early.
"""

import gc
import io
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

_LARGE = 2**14
_SOCKET_BUFFER = 2**22


class S3Process:
    """Create this before any thread, lock or database exists. The child exits with its parent."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._idle: list[socket.socket] = []
        if os.fork() == 0:
            try:
                self._control.close()
                _serve(theirs)
            finally:
                os._exit(0)
        theirs.close()

    def backend(self, *settings: object) -> Any:
        """A proxy that forwards each call to `S3Backend(*settings)` in the child."""
        return BackendProxy(partial(self._call, settings))

    def _call(self, settings: object, method: str, *args: object, **kwargs: object) -> object:
        from manifests.base.errors import UnavailableError

        try:
            channel = self._take_channel()
            _send(channel, (settings, method, args, kwargs))
            failed, outcome = _receive(channel)
        except (OSError, EOFError):
            raise UnavailableError(
                "runsync's S3 process ended unexpectedly", "Nothing is lost; run the command again."
            ) from None
        self._idle.append(channel)
        if failed:
            raise outcome
        return outcome

    def _take_channel(self) -> socket.socket:
        """Each call in progress has its own socket, served by its own thread in the child."""
        with suppress(IndexError):
            return self._idle.pop()
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours


started: S3Process | None = None


def start() -> None:
    global started
    with suppress(OSError):  # if the fork fails, the backend runs in this process instead
        started = S3Process()


class BackendProxy:
    """A backend in another process: each method call becomes `call(method, *args, **kwargs)`."""

    def __init__(self, call: Callable[..., object]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> object:
        return partial(self._call, method)


def _serve(control: socket.socket) -> None:
    # The parent handles Ctrl-C. Release its output pipes, so that no reader waits for this child.
    signal.signal(signal.SIGINT, lambda *_: None)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    open_backend = _opener()
    # Finished requests hold their bodies in reference cycles. Collect often, but skip older
    # objects.
    gc.freeze()
    gc.set_threshold(2000, 5, 5)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        channel = socket.socket(fileno=descriptors[0])
        threading.Thread(target=_answer, args=(channel, open_backend), daemon=True).start()


def _opener() -> Callable[[Any], Any]:
    # On import, aiohttp loads the system's certificates twice, for TLS contexts that s3fs never
    # uses. Skipping that is safe: a context without certificates trusts no server.
    certificates = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    with suppress(Exception):  # each call repeats the import, and reports its error
        import_module("syncer.stores.s3.backend")
    del os.environ["SSL_CERT_FILE"]
    os.environ.update({"SSL_CERT_FILE": certificates} if certificates else {})
    backends: dict[object, object] = {}
    opening = threading.Lock()

    def open_backend(settings: Any) -> object:
        with opening:
            from syncer.stores.s3.backend import S3Backend

            if settings not in backends:
                backends[settings] = S3Backend(*settings)
            return backends[settings]

    return open_backend


def _answer(channel: socket.socket, open_backend: Callable[[Any], Any]) -> None:
    def outcome(settings: Any, method: str, args: Any, kwargs: Any) -> tuple[bool, object]:
        try:
            return False, getattr(open_backend(settings), method)(*args, **kwargs)
        except Exception as error:
            return True, error

    with channel:
        while True:
            _send(channel, outcome(*_receive(channel)))


class _Pickler(pickle.Pickler):
    """Sends large byte strings after the pickle instead of inside it, which saves two copies."""

    def __init__(self) -> None:
        self.head, self.large = io.BytesIO(), list[bytes]()
        super().__init__(self.head)

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, bytes) and len(value) > _LARGE:
            self.large.append(value)
            return len(value)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        super().__init__(io.BytesIO(self.persistent_load(int.from_bytes(self.persistent_load(8)))))

    def persistent_load(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._channel.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data


def _send(channel: socket.socket, message: object) -> None:
    (pickler := _Pickler()).dump(message)
    head = pickler.head.getvalue()
    for part in (len(head).to_bytes(8) + head, *pickler.large):
        channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    return _Unpickler(channel).load()
