"""A store on an SFTP server.

This uses asyncssh directly: sshfs's file API ignores ranges, modes and create-only writes, cuts
paths at `#` and `?`, and falls back on shell commands.
"""

import asyncio
import os
import posixpath
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import asyncssh
from fsspec.asyn import get_loop

from manifests.base.errors import RunsyncError, UnavailableError
from manifests.system.disk import TEMPORARY_SUFFIX
from syncer.stores.base import (
    Backend,
    CreateUnsupportedError,
    KeyExistsError,
    MissingKeyError,
    Stored,
)
from syncer.stores.retrying import Retrier, RetryPolicy, TransientError
from syncer.stores.sftp.ssh import Login

Answer = TypeVar("Answer")

_BLOCK = 2**16
_BLOCKS_IN_FLIGHT = 16
_ABSENT = (asyncssh.SFTPNoSuchFile, asyncssh.SFTPNoSuchPath)
# SFTP version 3 has one code, "failure", for an existing name, a full disk and other errors.
_REFUSED = (asyncssh.SFTPFailure, asyncssh.SFTPPermissionDenied, asyncssh.SFTPFileAlreadyExists)
_BROKEN = (asyncssh.SFTPNoConnection, asyncssh.SFTPConnectionLost, asyncssh.SFTPBadMessage)


class _Session:
    """One connection shared by all calls. `last_answer` shows whether it is busy or dead."""

    def __init__(self, connection: asyncssh.SSHClientConnection, sftp: asyncssh.SFTPClient) -> None:
        self.connection, self._sftp = connection, sftp
        self.last_answer = time.monotonic()
        self._has_links = False

    async def read(self, key: str, offset: int, length: int) -> tuple[bytes, str]:
        try:
            file = await self._ask(self._sftp.open(key, "rb"))
        except _ABSENT:
            raise MissingKeyError(key) from None
        async with _closing(file):
            stored = _stored(key, await self._ask(file.stat()))
            end = min(offset + length, stored.size)
            blocks: list[bytes] = await self._in_blocks(
                lambda at: file.read(min(_BLOCK, end - at), at), offset, end
            )
        return b"".join(blocks), stored.tag

    async def write_in_place(self, key: str, data: bytes) -> None:
        # Do not truncate: a stalled earlier attempt can then only write the same bytes again.
        flags, private = asyncssh.FXF_WRITE | asyncssh.FXF_CREAT, _mode(0o600)
        try:
            file = await self._ask(self._sftp.open(key, flags, private, encoding=None))
        except _ABSENT:
            await self._make_folder(posixpath.dirname(key))
            file = await self._ask(self._sftp.open(key, flags, private, encoding=None))
        async with _closing(file):
            await self._in_blocks(lambda at: file.write(data[at : at + _BLOCK], at), 0, len(data))
            with suppress(asyncssh.SFTPOpUnsupported):
                await file.fsync()

    async def write_atomically(self, key: str, data: bytes) -> None:
        async with self._temporary_beside(key) as temporary:
            await self.write_in_place(temporary, data)
            try:
                await self._ask(self._sftp.posix_rename(temporary, key))
            except asyncssh.SFTPOpUnsupported:
                if await self.stat(key) is None:  # else an earlier attempt of ours succeeded
                    await self._ask(self._sftp.rename(temporary, key))

    async def create(self, key: str, data: bytes) -> None:
        """Use a hard link: an exclusive open exposes a partial file, and a rename may overwrite."""
        async with self._temporary_beside(key) as temporary:
            await self.write_in_place(temporary, data)
            try:
                await self._ask(self._sftp.link(temporary, key))
                self._has_links = True
            except asyncssh.SFTPOpUnsupported:
                raise CreateUnsupportedError(key) from None
            except _REFUSED:
                if not await self._can_link(temporary):
                    raise CreateUnsupportedError(key) from None
                if await self.stat(key):
                    raise KeyExistsError(key) from None
                raise

    async def stat(self, key: str) -> Stored | None:
        with suppress(*_ABSENT):
            return _stored(key, await self._ask(self._sftp.stat(key)))
        return None

    async def listing(self, folder: str) -> list[Stored]:
        """List the folder, sorted by name. A subfolder's name ends in a slash."""
        found = []
        try:
            async for entry in self._sftp.scandir(folder):
                self.last_answer = time.monotonic()
                name, attributes = str(entry.filename), entry.attrs
                if stat.S_ISLNK(attributes.permissions or 0):
                    with suppress(*_ABSENT):
                        attributes = await self._sftp.stat(f"{folder}/{name}")
                if name not in (".", ".."):
                    slash = "/" * stat.S_ISDIR(attributes.permissions or 0)
                    found.append(_stored(name, attributes)._replace(name=name + slash))
        except _ABSENT:
            # Some servers also report "not found" when a file vanishes during the listing.
            if await self.stat(folder):
                raise TransientError("the listing broke off") from None
            return []
        return sorted(found)

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(*_ABSENT):
                await self._ask(self._sftp.remove(key))

    async def remove_empty_folder(self, folder: str) -> None:
        with suppress(asyncssh.SFTPError):
            await self._ask(self._sftp.rmdir(folder))

    async def _can_link(self, source: str) -> bool:
        if not self._has_links:
            async with self._temporary_beside(source) as target:
                with suppress(*_REFUSED):
                    await self._ask(self._sftp.link(source, target))
                    self._has_links = True
        return self._has_links

    async def _make_folder(self, folder: str) -> None:
        parent = posixpath.dirname(folder)
        if parent not in ("", folder) and await self.stat(parent) is None:
            await self._make_folder(parent)
        try:
            await self._ask(self._sftp.mkdir(folder, _mode(0o700)))
        except _REFUSED:
            if await self.stat(folder) is None:  # else another writer created it first
                raise

    @asynccontextmanager
    async def _temporary_beside(self, key: str) -> AsyncIterator[str]:
        temporary = f"{posixpath.dirname(key)}/.{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
        try:
            yield temporary
        finally:
            with suppress(asyncssh.Error, OSError):
                await self._sftp.remove(temporary)

    async def _in_blocks(
        self, transfer: Callable[[int], Awaitable[Answer]], start: int, end: int
    ) -> list[Answer]:
        offsets, answers = iter(range(start, end, _BLOCK)), {}

        async def lane() -> None:
            for at in offsets:
                answers[at] = await self._ask(transfer(at))

        lanes = (lane() for _ in range(_BLOCKS_IN_FLIGHT))
        for outcome in await asyncio.gather(*lanes, return_exceptions=True):
            if outcome is not None:
                raise outcome
        return [answers[at] for at in sorted(answers)]

    async def _ask(self, request: Awaitable[Answer]) -> Answer:
        answer = await request
        self.last_answer = time.monotonic()
        return answer


class SftpBackend(Backend):
    """Keys are absolute paths on the server; `/~/` stands for the folder that a login starts in."""

    def __init__(self, service: str, retry_policy: RetryPolicy) -> None:
        self._service, self._retrier = service, Retrier(retry_policy)
        self._opening: asyncio.Task[_Session] | None = None

    def read(self, key: str, offset: int, length: int) -> bytes:
        return self._call(key, lambda session, path: session.read(path, offset, length))[0]

    def read_back(self, key: str, limit: int) -> tuple[bytes, str]:
        return self._call(key, lambda session, path: session.read(path, 0, limit))

    def write(self, key: str, data: bytes, *, bulk: bool = False) -> None:
        write = _Session.write_in_place if bulk else _Session.write_atomically
        self._call(key, lambda session, path: write(session, path, data))

    def create(self, key: str, data: bytes) -> None:
        self._call(key, lambda session, path: session.create(path, data))

    def stat(self, key: str) -> Stored | None:
        return self._call(key, _Session.stat)

    def objects(self, folder: str, prefix: str = "", limit: int | None = None) -> list[Stored]:
        files = (found for found in self._call(folder, _Session.listing) if found.name[-1] != "/")
        return [found for found in files if found.name.startswith(prefix)][:limit]

    def children(self, folder: str, limit: int | None = None) -> list[str]:
        return [found.name for found in self._call(folder, _Session.listing)][:limit]

    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            paths = [_server_path(key) for key in keys]
            self._call(posixpath.commonpath(keys), lambda session, _: session.delete(paths))

    def remove_empty_folder(self, folder: str) -> None:
        self._call(folder, _Session.remove_empty_folder)

    def _call(self, key: str, request: Callable[[_Session, str], Awaitable[Answer]]) -> Answer:
        place = self._service + key.lstrip("/")

        def attempt() -> Answer:
            future = asyncio.run_coroutine_threadsafe(self._with_deadline(key, request), get_loop())
            try:
                return future.result()
            except (asyncssh.Error, OSError) as error:
                raise _classify(error, place) from error
            finally:
                future.cancel()

        return self._retrier.run(attempt, lambda: place)

    async def _with_deadline(
        self, key: str, request: Callable[[_Session, str], Awaitable[Answer]]
    ) -> Answer:
        """Time out only if the whole connection is silent: a call may queue behind large ones."""
        session, seconds = await self._session(), self._retrier.retry_policy.call_seconds
        task = asyncio.ensure_future(request(session, _server_path(key)))
        try:
            wait = seconds
            while not (await asyncio.wait([task], timeout=wait))[0]:
                if (wait := session.last_answer + seconds - time.monotonic()) <= 0:
                    raise TimeoutError
            return task.result()
        except (TimeoutError, *_BROKEN):
            session.connection.abort()
            raise
        finally:
            task.cancel()

    async def _session(self) -> _Session:
        """Callers share one login attempt, because servers ban clients that fail too often."""
        opening = self._opening
        if opening is None or (
            opening.done() and (opening.exception() or opening.result().connection.is_closed())
        ):
            opening = self._opening = asyncio.ensure_future(self._open())
        return await asyncio.shield(opening)

    async def _open(self) -> _Session:
        login, connection = Login(self._service), None
        try:
            async with asyncio.timeout(self._retrier.retry_policy.call_seconds):
                connection = await login.connect()
                sftp = await connection.start_sftp_client(path_errors="surrogateescape")
                return _Session(connection, sftp)
        except BaseException:
            if connection is not None:
                connection.abort()
            raise


@asynccontextmanager
async def _closing(file: asyncssh.SFTPClientFile) -> AsyncIterator[None]:
    """Close the file. A failure can mean a lost write, so raise it unless an error came first."""
    try:
        yield
    except BaseException:
        with suppress(asyncssh.Error, OSError):
            await file.close()
        raise
    await file.close()


def _classify(error: asyncssh.Error | OSError, place: str) -> RunsyncError | TransientError:
    if isinstance(error, TimeoutError):
        return TransientError("no answer in time")
    if isinstance(error, OSError):
        return TransientError(f"could not connect: {error.strerror or error}")
    reason = error.reason[:300]
    if isinstance(error, asyncssh.ChannelOpenError) and "request failed" in reason:
        return UnavailableError(f"{place}: the server offers no SFTP", "Enable its sftp subsystem.")
    if isinstance(error, _BROKEN) or not isinstance(error, asyncssh.SFTPError):
        return TransientError(reason)
    return UnavailableError(
        f"{place}: {reason}",
        "Check your access and the free space there. The path starts at the server's root; "
        "for your home folder write sftp://user@host/~/path",
    )


def _server_path(key: str) -> str:
    return f".{key[2:]}" if f"{key}/".startswith("/~/") else key


def _mode(permissions: int) -> asyncssh.SFTPAttrs:
    return asyncssh.SFTPAttrs(permissions=permissions)


def _stored(key: str, attributes: asyncssh.SFTPAttrs) -> Stored:
    # With no timestamp, prune never sees the object as old. With no tag, a push always rereads it.
    when = attributes.mtime
    tag = os.urandom(8).hex() if when is None else f"{when:x}"
    modified = float("inf" if when is None else when)
    return Stored(posixpath.basename(key), attributes.size or 0, tag, modified)
