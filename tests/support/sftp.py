"""asyncssh's SFTP server on loopback, and a scratch ~/.ssh that may log in to it."""

import asyncio
import threading
import warnings
from contextlib import contextmanager

with warnings.catch_warnings(action="ignore"):  # its own use of old ciphers
    import asyncssh


def new_key(kind="ssh-ed25519"):
    return asyncssh.generate_private_key(kind)


class SftpServer:
    """`hook(operation)` may raise or wait before each read, write and link."""

    def __init__(self, root):
        self.root, self.host_key, self.user_key = root, new_key(), new_key()
        self.connections, self.logins, self.bytes_read = [], 0, 0
        self.offered, self.tunnels = [], 0
        self.hook = lambda operation: None
        self.port = None

    def url(self, path="runs/one"):
        return f"sftp://me@127.0.0.1:{self.port}/{path}"

    def known_hosts_line(self, key=None):
        return f"[127.0.0.1]:{self.port} {(key or self.host_key).export_public_key().decode()}"

    def admit(self, ssh_folder):
        ssh_folder.mkdir()
        (ssh_folder / "known_hosts").write_text(self.known_hosts_line())
        self.user_key.write_private_key(ssh_folder / "id_ed25519")

    async def listen(self):
        server = self

        class Gate(asyncssh.SSHServer):
            def connection_made(self, connection):
                server.connections.append(connection)

            def begin_auth(self, username):
                server.logins += 1
                return True

            def connection_requested(self, host, port, *_):
                server.tunnels += 1
                return (host, port) == ("127.0.0.1", server.port)

            def public_key_auth_supported(self):
                return True

            def validate_public_key(self, username, key):
                server.offered.append(key.public_data)
                return username == "me" and key.public_data == server.user_key.public_data

        class Files(asyncssh.SFTPServer):
            async def meet(self, operation):
                if waiting := server.hook(operation):
                    await waiting

            async def read(self, *arguments):
                await self.meet("read")
                data = super().read(*arguments)
                server.bytes_read += len(data)
                return data

            async def write(self, file, *arguments):
                await self.meet("write")
                written = super().write(file, *arguments)
                file.flush()
                return written

            async def link(self, *arguments):
                await self.meet("link")
                super().link(*arguments)
                await self.meet("linked")

        listener = await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Gate,
            server_host_keys=[self.host_key],
            sftp_factory=lambda channel: Files(channel, chroot=bytes(self.root)),
            gss_host=None,
        )
        self.port = listener.get_port()
        return listener

    def hang_up(self):
        """Drop the connection. Call this from a hook."""
        for connection in self.connections:
            connection.abort()


@contextmanager
def sftp_server(root):
    root.mkdir()
    server, started, stop = SftpServer(root), threading.Event(), threading.Event()

    async def serve():
        listener = await server.listen()
        started.set()
        await asyncio.to_thread(stop.wait)
        listener.close()
        server.hang_up()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    assert started.wait(60)
    try:
        yield server
    finally:
        stop.set()
        thread.join(10)
