"""A loopback HTTP proxy in front of an S3 server, which fails as networks and stores do."""

import http.client
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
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
    headers: dict = field(default_factory=dict)


def s3_error(status, code, message="", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message or code}</Message></Error>"
    return Page(status, body.encode(), {n.replace("_", "-"): v for n, v in headers.items()})


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # with names in lower case
    body: bytes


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
        if isinstance(fault, tuple):
            fault = s3_error(*fault)
        if isinstance(fault, Page):
            return self.reply(fault.status, fault.headers.items(), fault.body)
        spoil = {"flip up": flipped, "keep framing": framed}.get(fault, bytes)
        sent = {name.lower(): value for name, value in self.headers.items()}
        answer = proxy.stand_in(Request(self.command, self.path, sent, spoil(body)), proxy.forward)
        status, headers, data = answer.status, answer.headers.items(), answer.body
        if callable(fault):
            data = fault(data)
        if fault == "lose reply":
            return self.hang_up()
        return self.reply(status, headers, flipped(data) if fault == "flip down" else data, fault)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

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
    """`fault(method, path)` gives a fault's name, (status, code), a Page, or a body's rewriter.

    `stand_in(request, forward)` gives the Page for a request, to imitate another provider.
    """

    request_queue_size = 128
    block_on_close = False

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests, self.closed = upstream, [], threading.Event()
        self.fault = lambda method, path: None
        self.stand_in = lambda request, forward: forward(request)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def forward(self, request):
        upstream = http.client.HTTPConnection("127.0.0.1", self.upstream)
        try:
            headers = {**request.headers, "content-length": len(request.body)}
            upstream.request(request.method, request.path, request.body, headers)
            answer = upstream.getresponse()
            return Page(answer.status, answer.read(), dict(answer.getheaders()))
        finally:
            upstream.close()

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
