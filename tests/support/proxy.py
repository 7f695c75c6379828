"""A loopback HTTP proxy in front of an S3 server, which fails as networks and stores do."""

import http.client
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :] if data else data


def framed(data):
    """As stored by a server that does not know the aws-chunked encoding."""
    return b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data)


@dataclass
class Page:
    """A gateway's own web page in place of the store's answer."""

    status: int
    body: bytes = b"<html><body>Not the store</body></html>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def relay(self):
        proxy = self.server
        fault = proxy.fault(self.command, self.path)
        proxy.requests.append((self.command, self.path, dict(self.headers), fault))
        if fault == "silence":
            return self.hang_up(after=lambda: proxy.closed.wait(120))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault == "reset":
            return self.hang_up()
        if isinstance(fault, Page):
            return self.reply(fault.status, [], fault.body)
        if isinstance(fault, tuple):
            status, code = fault
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            return self.reply(status, [], error.encode())
        spoil = {"flip up": flipped, "keep framing": framed}.get(fault, bytes)
        status, headers, data = self.forward(spoil(body))
        if callable(fault):
            data = fault(data)
        if fault == "lose reply":
            return self.hang_up()
        return self.reply(status, headers, flipped(data) if fault == "flip down" else data, fault)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    def forward(self, body):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        try:
            headers = {**self.headers, "Content-Length": len(body)}
            upstream.request(self.command, self.path, body, headers)
            answer = upstream.getresponse()
            return answer.status, answer.getheaders(), answer.read()
        finally:
            upstream.close()

    def reply(self, status, headers, data, fault=None):
        self.send_response_only(status)
        kept = {
            n.lower(): v for n, v in headers if n.lower() not in ("transfer-encoding", "connection")
        }
        if self.command != "HEAD" or "content-length" not in kept:
            kept["content-length"] = len(data)
        for name, value in kept.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault == "cut":
            self.wfile.write(data[: len(data) // 2])
            self.hang_up()
        elif fault == "drip":
            for at in range(len(data)):
                self.wfile.write(data[at : at + 1])
                time.sleep(0.1)
        else:
            self.wfile.write(data)

    def hang_up(self, after=lambda: None):
        after()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives a fault's name, (status, code), a Page, or a body's rewriter."""

    request_queue_size = 128
    block_on_close = False

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests, self.closed = upstream, [], threading.Event()
        self.fault = lambda method, path: None
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def fail(self, fault, *, times=None, method=None, path=""):
        budget = iter(range(10**9 if times is None else times))

        def choose(asked, place):
            matches = method in (None, asked) and path in place
            return fault if matches and next(budget, None) is not None else None

        self.fault = choose

    @property
    def faults_met(self):
        return sum(fault is not None for *_, fault in self.requests)


@contextmanager
def proxy_to(server):
    with Proxy(server.port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closed.set()
            proxy.shutdown()
