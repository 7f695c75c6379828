"""Log in to an SSH server as `ssh` would, but never to one whose host key is not known."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import asyncssh

from manifests.base.errors import RunsyncError, UnavailableError, UsageError
from manifests.base.text import command

_USER_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
_GLOBAL_KNOWN_HOSTS = ["/etc/ssh/ssh_known_hosts"]


class Login:
    """The server that a URL names, with the user's SSH settings as they are now."""

    def __init__(self, service: str) -> None:
        self._service, url = service, urlsplit(service)
        if not url.hostname or url.hostname.startswith("-"):
            raise UsageError(f"{service} names no host", "Write sftp://user@host/path")
        user = unquote(url.username or "")
        config = Path("~/.ssh/config").expanduser()
        self._destination: dict[str, Any] = {
            "host": url.hostname,
            "port": url.port or (),
            "username": user or (),
            "config": [config] if config.exists() else None,
        }
        port = ("-p", url.port) if url.port else ()
        self._ssh = command("ssh", *port, f"{user}@{url.hostname}" if user else url.hostname)
        try:
            self._settings = asyncssh.SSHClientConnectionOptions(
                **self._destination, client_keys=None
            )
            self._known = _known_hosts(self._settings.config)
            self._options = asyncssh.SSHClientConnectionOptions(
                **self._destination,
                # Always pass this: asyncssh reads `UserKnownHostsFile none` as "trust any key".
                known_hosts=self._known,
                client_keys=_identities(self._settings.config),
                ignore_encrypted=True,  # never prompt; an encrypted key works through ssh-agent
                password_auth=False,
                kbdint_auth=False,
                agent_forwarding=False,
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{service}: the SSH settings cannot be used: {error}",
                "Check ~/.ssh/config and the files that it names.",
            ) from None

    async def connect(self) -> asyncssh.SSHClientConnection:
        try:
            return await asyncssh.connect(**self._destination, options=self._options)
        except asyncssh.HostKeyNotVerifiable:
            raise self._untrusted() from None
        except asyncssh.KeyExchangeFailed as error:
            if "host key" in error.reason:  # the server has no key of a type in known_hosts
                raise self._untrusted() from None
            raise UnavailableError(
                f"{self._service}: {error.reason}", f"See whether this works: {self._ssh}"
            ) from None
        except asyncssh.PermissionDenied:
            raise UnavailableError(
                f"{self._service} accepted none of your SSH keys",
                "Load a key with ssh-add, or name it as IdentityFile in ~/.ssh/config; "
                f"this must work without a prompt: {self._ssh}",
            ) from None

    def _untrusted(self) -> RunsyncError:
        host, port = self._settings.host_key_alias or self._settings.host, self._settings.port
        if not any(self._known.match(host, "", None if port == 22 else port)):
            return UnavailableError(
                f"The host key of {self._service} is not in known_hosts",
                f"Log in once, and compare the fingerprint before you accept it: {self._ssh}",
            )
        forget = command("ssh-keygen", "-R", host if port == 22 else f"[{host}]:{port}")
        return UnavailableError(
            f"The host key of {self._service} has changed or is revoked; it may be an impostor",
            f"If the server's owner confirms a new key, run: {forget} && {self._ssh}",
        )


def _known_hosts(config: Any) -> asyncssh.SSHKnownHosts:
    """Like ssh, skip files that are absent and lines that are malformed."""
    known = asyncssh.SSHKnownHosts()
    for name in (
        *config.get("UserKnownHostsFile", _USER_KNOWN_HOSTS),
        *config.get("GlobalKnownHostsFile", _GLOBAL_KNOWN_HOSTS),
    ):
        with suppress(FileNotFoundError):
            for line in Path(name).expanduser().read_text("utf-8-sig", "replace").splitlines():
                with suppress(ValueError):
                    known.load(line)
    return known


def _identities(config: Any) -> Any:
    """Skip missing IdentityFiles, as ssh does; asyncssh would fail. () selects the default keys."""
    named = config.get("IdentityFile")
    return [name for name in named if os.path.exists(os.path.expanduser(name))] if named else ()
