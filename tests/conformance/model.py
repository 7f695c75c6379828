"""A mock model server. It records requests, answers from a script, and is as strict as the APIs.

A module in `wires/` translates one API, with three functions:
    handles(path) -> bool
    parse(path, body) -> Request
    render(request, reply) -> (content type, text)
"""

import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.conformance.driver import AgentFailed


@dataclass(frozen=True)
class Item:
    """A piece of a conversation, whichever API carried it."""

    kind: str  # system, user, assistant, call or result; a wire may add others.
    text: str  # For a call, its arguments.
    call_id: str | None = None  # Where an API has no ids, the tool's name.
    name: str | None = None

    def __str__(self):
        return f"{self.kind}{f' {self.name}' if self.name else ''}: {self.text}"


@dataclass(frozen=True)
class Request:
    path: str
    body: dict
    items: list[Item]
    tools: dict = field(default_factory=dict)  # Each tool's name and its parameters' schema.

    @property
    def prompt(self):
        return next((item.text for item in reversed(self.items) if item.kind == "user"), "")

    @property
    def step(self):
        """The number of tool results since the last prompt."""
        kinds = [item.kind for item in reversed(self.items)]
        return kinds[: kinds.index("user") if "user" in kinds else None].count("result")


@dataclass(frozen=True)
class Say:
    text: str
    tokens: int = 100  # The input tokens to report; many make an agent compact its history.


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict
    extra: dict = field(default_factory=dict)  # More fields for the wire, such as a namespace.
    id: str = field(default_factory=lambda: f"call_{os.urandom(6).hex()}")
    tokens: int = 100


class Stall:
    """Never answer, and set `Model.stalled`, so that the agent can be killed in mid-turn."""


def unpaired(items):
    """Why the real APIs would refuse this conversation, or None."""
    waiting = []
    for item in items:
        if item.kind == "call":
            waiting.append(item.call_id)
        elif item.kind == "result":
            if item.call_id not in waiting:
                return f"the tool result {item.call_id} has no call"
            waiting.remove(item.call_id)
    return f"the tool call {waiting[0]} has no result" if waiting else None


class Model:
    """Set `script` to a function from a Request to a Say, a Call or a Stall."""

    def __init__(self, wires):
        self.wires = wires
        self.stalled = threading.Event()
        self._closed = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.reset()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def reset(self, script=lambda request: Say("Done.")):
        self.script = script
        self.requests = []
        self.rejected = []  # The reasons. The harness counts any as a failed resume.
        self.stalled.clear()

    def history(self, wanted=lambda request: True):
        """What the first wanted request held, apart from the system prompt."""
        for request in filter(wanted, self.requests):
            return [str(item) for item in request.items if item.kind != "system"]
        raise AgentFailed("the model was asked nothing")

    def answer(self, path, body):
        """The status, content type and text of the response."""
        wire = next((wire for wire in self.wires if wire.handles(path)), None)
        if wire is None:
            return _error(404, f"no such endpoint: {path}")
        request = wire.parse(path, json.loads(body))
        self.requests.append(request)
        if reason := unpaired(request.items):
            self.rejected.append(reason)
            return _error(400, reason)
        reply = self.script(request)
        if isinstance(reply, Stall):
            self.stalled.set()
            self._closed.wait()
            return _error(503, "the mock has stopped")
        return 200, *wire.render(request, reply)


def _error(status, message):
    error = {"code": status, "type": "invalid_request_error", "message": message}
    return status, "application/json", json.dumps({"error": error})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self._send(*_error(404, "the mock only takes POST"))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self._send(*self.server.model.answer(self.path, body))

    def _send(self, status, content_type, text):
        content = text.encode()
        with suppress(ConnectionError):  # The agent may have been killed.
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
