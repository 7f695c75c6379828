#!/usr/bin/env python3
"""Drive the real `crush` on PATH against a loopback mock model. Stdlib only, POSIX.

  make_crush_run.py make PROJECT [--crash] [--sessions N] [--tag WORD]
      Adds real sessions to PROJECT/.crush. --crash kills the last one mid-tool.
  make_crush_run.py resume PROJECT [--title TEXT]
      Reopens a session (default: newest) in Crush's TUI on a pty, sends one prompt and
      prints the history Crush gave the model. Exit 0 only if earlier turns were in it.
      This WRITES to PROJECT/.crush: point it at a scratch copy.

Crush gets a throwaway HOME, with metrics and provider auto-update off. Its release
check has no switch, so the proxy variables point at the mock, which refuses it.
Tested with Crush 0.46.1.
"""

import argparse
import fcntl
import json
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PROBE = "resume-probe"
requests = []  # the message list of every agent (not title) request


def text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(p.get("text", "") for p in content)


def answer(body):
    """Next model turn: a string, or (tool, arguments)."""
    messages = body["messages"]
    last = max(i for i, m in enumerate(messages) if m["role"] == "user")
    prompt = text(messages[last])
    job = re.search(r"job (\S+)", prompt)
    if not body.get("tools"):
        return f"Job {job[1]}" if job else "Untitled"
    requests.append(messages)
    if not job:
        return "Done."
    note = f"{job[1]}.txt"
    todo = {"content": f"Write {note}", "status": "in_progress", "active_form": "Writing"}
    plan = [
        ("todos", {"todos": [todo]}),
        ("write", {"file_path": note, "content": f"result of {job[1]}\n"}),
        ("view", {"file_path": note}),
    ]
    if "delegate" in prompt:
        plan.append(("agent", {"prompt": "Look around."}))
    if "stall" in prompt:  # the shell is in-process, so this wait dies with crush
        plan.append(
            ("bash", {"description": "wait", "command": ": > .stalled; while :; do :; done"})
        )
    step = sum(m["role"] == "tool" for m in messages[last:])
    return plan[step] if step < len(plan) else f"Finished {job[1]}."


class Mock(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        turn = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        delta, finish = {"content": turn}, "stop"
        if isinstance(turn, tuple):
            call = {
                "index": 0,
                "id": f"call_{os.urandom(6).hex()}",
                "type": "function",
                "function": {"name": turn[0], "arguments": json.dumps(turn[1])},
            }
            delta, finish = {"tool_calls": [call]}, "tool_calls"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        for choice, extra in (
            ({"delta": {"role": "assistant", **delta}}, {}),
            ({"delta": {}, "finish_reason": finish}, {"usage": usage}),
        ):
            chunk = {
                "id": "mock",
                "object": "chat.completion.chunk",
                "model": "mock",
                "choices": [{"index": 0, **choice}],
                **extra,
            }
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


def environment(home, port):
    url, model = f"http://127.0.0.1:{port}", {"provider": "mock", "model": "mock"}
    config = Path(home, ".config/crush/crush.json")
    config.parent.mkdir(parents=True)
    config.write_text(
        json.dumps(
            {
                "options": {
                    "disable_metrics": True,
                    "disable_provider_auto_update": True,
                    "disable_default_providers": True,
                    "auto_lsp": False,
                },
                "models": {"large": model, "small": model},
                "providers": {
                    "mock": {
                        "type": "openai-compat",
                        "base_url": url + "/v1",
                        "api_key": "none",
                        "models": [
                            {
                                "id": "mock",
                                "name": "mock",
                                "context_window": 200000,
                                "default_max_tokens": 1000,
                            }
                        ],
                    }
                },
            }
        )
    )
    return {
        "PATH": os.environ["PATH"],
        "HOME": home,
        "TERM": "xterm-256color",
        "CRUSH_DISABLE_METRICS": "1",
        "DO_NOT_TRACK": "1",
        "CRUSH_DISABLE_PROVIDER_AUTO_UPDATE": "1",
        "HTTPS_PROXY": url,
        "HTTP_PROXY": url,
    }


def make(args, env):
    args.project.mkdir(parents=True, exist_ok=True)
    marker = args.project / ".stalled"
    for n in range(1, args.sessions + 1):
        crash = args.crash and n == args.sessions
        prompt = (
            f"job {args.tag}{n}" + (" delegate" if n == 1 else "") + (" stall" if crash else "")
        )
        crush = subprocess.Popen(
            ["crush", "run", "--quiet", prompt], cwd=args.project, env=env, stdin=subprocess.DEVNULL
        )
        try:
            if crash:
                deadline = time.time() + 60
                while not marker.exists() and crush.poll() is None and time.time() < deadline:
                    time.sleep(0.05)
                time.sleep(0.3)
                marker.unlink()  # raises if the tool never started
            elif crush.wait(60):
                return crush.returncode
        finally:
            crush.kill()
            crush.wait()
    return 0


def resume(args, env):
    if not (args.project / ".crush/crush.db").is_file():
        sys.exit("no .crush/crush.db here (Crush would silently create an empty one)")
    (args.project / ".crush/init").touch()  # skips the first-run dialog
    master, slave = pty.openpty()
    fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 200, 0, 0))
    crush = subprocess.Popen(
        ["crush"],
        cwd=args.project,
        env=env,
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    screen = bytearray()

    def pump(seconds, done=lambda: False):
        deadline = time.time() + seconds
        while time.time() < deadline and not done():
            if select.select([master], [], [], 0.05)[0]:
                screen.extend(os.read(master, 65536))
            elif crush.poll() is not None:
                break

    try:
        pump(45, lambda: b"ctrl+" in screen)
        for keys in (
            "",
            "\x13",
            args.title,
            "\r",
            PROBE,
            "\r",
        ):  # \x13 = ctrl+s, the session picker
            os.write(master, keys.encode())
            pump(0.7)
        pump(args.wait, lambda: requests)
        pump(0.5)
    finally:
        crush.kill()
        crush.wait()
    sent = [m for m in (requests[0] if requests else []) if m["role"] != "system"]
    calls = {c["id"] for m in sent for c in m.get("tool_calls") or []}
    prompts = [text(m) for m in sent if m["role"] == "user" and "<system_reminder>" not in text(m)]
    resumed = len(prompts) > 1 and prompts[-1] == PROBE
    report = {
        "resumed": resumed,
        "prompts": prompts,
        "roles": [m["role"] for m in sent],
        "unanswered_tool_calls": sorted(calls - {m.get("tool_call_id") for m in sent}),
    }
    if not resumed:
        plain = re.sub(
            r"\x1b(\[[0-?]*[ -/]*[@-~]|[\]P_][^\x07\x1b]*)", " ", screen.decode(errors="replace")
        )
        report["errors"] = sorted(
            {" ".join(e.split()) for e in re.findall(r"(?s)ERROR.{0,400}", plain)}
        )
    print(json.dumps(report))
    return 0 if resumed else 1


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=["make", "resume"])
    parser.add_argument("project", type=Path)
    parser.add_argument("--crash", action="store_true")
    parser.add_argument("--sessions", type=int, default=2)
    parser.add_argument("--tag", default="alpha")
    parser.add_argument("--title", default="")
    parser.add_argument(
        "--wait", type=float, default=10, help="seconds to wait for the model request"
    )
    args = parser.parse_args()
    if not shutil.which("crush"):
        sys.exit("crush is not on PATH")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mock)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as home:
        return (make if args.mode == "make" else resume)(
            args, environment(home, server.server_port)
        )


if __name__ == "__main__":
    sys.exit(main())
