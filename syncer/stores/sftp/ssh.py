"""Log in to an SSH server as `ssh` would, but never to one whose host key is not known."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import asyncssh

from manifests.base.errors import RunsyncError, UnavailableError, UsageError
from manifests.base.text import command

_USER_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
_GLOBAL_KNOWN_HOSTS = ["/etc/ssh/ssh_known_hosts"]
_PUBLIC_KEY = re.compile(rb"\s*(ssh|ecdsa|sk)-")


class Login:
    """The server that a URL names, with the user's SSH settings as they are now.

    For a jump host, `via` are the hosts before it in ProxyJump, and `behind` the URLs whose
    own ProxyJump led to it.
    """

    def __init__(self, service: str, via: Sequence[str] = (), behind: Sequence[str] = ()) -> None:
        if service in behind and not via:
            raise UsageError(
                f"{service} is its own jump host", "Set ProxyJump none for it in ~/.ssh/config."
            )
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
            settings = self._settings.config
            self._known = _known_hosts(settings, self._settings.host_key_alias or url.hostname)
            self._attempts = [
                asyncssh.SSHClientConnectionOptions(
                    **self._destination,
                    **keys,
                    # Always pass this: asyncssh reads `UserKnownHostsFile none` as "trust any key".
                    known_hosts=self._known,
                    ignore_encrypted=True,  # never prompt; an encrypted key works through ssh-agent
                    password_auth=False,
                    kbdint_auth=False,
                    agent_forwarding=False,
                )
                for keys in _keys_to_offer(settings)
            ]
            # asyncssh would log in to a jump host itself, without any of the settings above.
            self._jump: Login | None = None
            if hops := via or str(settings.get("ProxyJump") or "").replace(",", " ").split():
                jump = f"ssh://{hops[-1].removeprefix('ssh://')}"
                self._jump = Login(jump, hops[:-1], behind if via else (*behind, service))
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{service}: the SSH settings cannot be used: {error}",
                "Check ~/.ssh/config and the files that it names.",
            ) from None

    async def connect(self) -> asyncssh.SSHClientConnection:
        tunnel = await self._jump.connect() if self._jump else None
        try:
            connection = await self._log_in(tunnel)
        except BaseException:
            if tunnel:
                tunnel.abort()
            raise
        connection.set_tunnel(tunnel)  # so that both close together
        return connection

    async def _log_in(
        self, tunnel: asyncssh.SSHClientConnection | None
    ) -> asyncssh.SSHClientConnection:
        destination = {**self._destination, "tunnel": tunnel or ()}
        try:
            for options in self._attempts[:-1]:
                with suppress(asyncssh.PermissionDenied):
                    return await asyncssh.connect(**destination, options=options)
            return await asyncssh.connect(**destination, options=self._attempts[-1])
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


def _known_hosts(config: Any, alias: str) -> asyncssh.SSHKnownHosts:
    """Like ssh, skip files that are absent and lines that are malformed."""

    def expanded(name: str) -> str:
        # asyncssh expands tokens in other options, but not in this one, and it lacks %k.
        name = re.sub("%.", lambda token: alias if token[0] == "%k" else token[0], name)
        return str(config._expand_val(name))

    known = asyncssh.SSHKnownHosts()
    for name in (
        *map(expanded, config.get("UserKnownHostsFile", _USER_KNOWN_HOSTS)),
        *config.get("GlobalKnownHostsFile", _GLOBAL_KNOWN_HOSTS),
    ):
        with suppress(FileNotFoundError):
            for line in Path(name).expanduser().read_text("utf-8-sig", "replace").splitlines():
                with suppress(ValueError):
                    known.load(line)
    return known


def _keys_to_offer(config: Any) -> list[dict[str, list[Path]]]:
    """The keys for each attempt to log in. With no private key, asyncssh takes the default ones.

    As in ssh, a public IdentityFile picks a key in the agent, and a missing one is skipped unless
    its `.pub` file exists. Picked keys go first, because a server hangs up after a few wrong ones.
    """
    named = [os.path.expanduser(name) for name in config.get("IdentityFile") or ()]
    found = (name if os.path.exists(name) else f"{name}.pub" for name in named)
    files = [Path(name) for name in found if os.path.exists(name)]
    public = [file for file in files if _PUBLIC_KEY.match(file.read_bytes())]
    if config.get("IdentitiesOnly") or not public:
        return [{"client_keys": files} if named else {}]
    private = [file for file in files if file not in public]
    return [{"client_keys": private, "agent_identities": public}, {"client_keys": private}]
