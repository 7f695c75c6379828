"""opencode 1.x and 2.x. Sessions are made through the server's API, and resumed by `run`."""

import base64
import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.conformance import programs
from tests.conformance.driver import AgentFailed, Traceless
from tests.conformance.machine import kill
from tests.conformance.model import Call, Say
from tests.conformance.programs import PROBE, NpmDriver
from tests.conformance.wires import chat

_PASSWORD = "scratch"
_SWITCHED_OFF = (
    "AUTOUPDATE",
    "MODELS_FETCH",
    "FREE_MODELS",
    "LSP_DOWNLOAD",
    "DEFAULT_PLUGINS",
    "CLAUDE_CODE",
    "EXTERNAL_SKILLS",
)
# How 2.x reports a new date or folder, alone or at the end of a prompt. It is not history.
_UPDATE = re.compile(r"\n?<system-update>.*</system-update>", re.DOTALL)
_SUMMARY = "## Objective\nA summary of the work.\n"


class _Server:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def call(self, path, body=None):
        login = base64.b64encode(f"opencode:{_PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Content-Type": "application/json"}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, content, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=programs.RESUME_SECONDS) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AgentFailed(f"{path}: {error.code} {error.read()}") from None


class _Server1(_Server):
    def create(self):
        return self.call("/session", {})["id"]

    def begin_turn(self, session, prompt):
        self.call(f"/session/{session}/prompt_async", {"parts": [{"type": "text", "text": prompt}]})

    def turn(self, session, prompt):
        """Returns the prompt's id."""
        parts = [{"type": "text", "text": prompt}]
        return self.call(f"/session/{session}/message", {"parts": parts})["info"]["parentID"]

    def revert(self, session, message):
        self.call(f"/session/{session}/revert", {"messageID": message})

    def fork(self, session):
        return self.call(f"/session/{session}/fork", {})["id"]

    def compact(self, session):
        self.call(f"/session/{session}/summarize", {"providerID": "mock", "modelID": "mock"})


class _Server2(_Server):
    def create(self):
        return self.call("/api/session", {})["data"]["id"]

    def begin_turn(self, session, prompt):
        return self.call(f"/api/session/{session}/prompt", {"text": prompt})["data"]["id"]

    def turn(self, session, prompt):
        message = self.begin_turn(session, prompt)
        self._wait(session)
        return message

    def revert(self, session, message):
        self.call(f"/api/session/{session}/revert/stage", {"messageID": message})
        self.call(f"/api/session/{session}/revert/commit", {})

    def fork(self, session):
        return self.call(f"/api/session/{session}/fork", {})["data"]["id"]

    def compact(self, session):
        self.call(f"/api/session/{session}/compact", {})
        self._wait(session)

    def _wait(self, session):
        self.call(f"/api/experimental/session/{session}/wait", {})


class _Opencode(NpmDriver):
    agent = "opencode"
    wires = (chat,)
    alike = ("*/snapshot/*/hooks/*", "*/snapshot/*/objects/*")
    server: type
    run_words: str

    def directory(self, machine, run):
        return machine.home / ".local/share/opencode"

    def make(self, machine, model, run, keep_older):
        model.reset(_answer)
        _commit_project(machine)  # Only a git project has snapshots.
        with self._environment(machine, model) as environment:
            # This exit folds the WAL in, so that the history lies partly in each file.
            first = [*self.run_words.split(), "job alpha tool delegate"]
            output = programs.succeed(machine, [*first, "--format", "json"], environment)
            sessions = {"delegating": re.search(r'"sessionID":"(\w+)', output)[1]}
            keep_older()
            with self._serving(machine, environment) as server:
                reverted, killed = server.create(), server.create()
                server.turn(reverted, "job bravo")
                server.turn(killed, "job charlie")
                keep_older()
                compacted = server.fork(reverted)
                server.compact(compacted)
                server.turn(compacted, "job later")
                server.revert(reverted, server.turn(reverted, "job undone tool"))
                server.turn(reverted, "job kept")
                forked = server.fork(reverted)
                server.begin_turn(killed, "job delta stall")
                marker = machine.project / ".stalled"
                _wait_until(marker.exists)
            marker.unlink()
        made = {"reverted": reverted, "forked": forked, "compacted": compacted, "killed": killed}
        return sessions | made

    def start(self, machine, model, run):
        model.reset(_answer)
        words = [*self.run_words.split(), "job bystander", "--format", "json"]
        with self._environment(machine, model) as environment:
            output = programs.succeed(machine, words, environment)
        return re.search(r'"sessionID":"(\w+)', output)[1]

    def resume(self, machine, model, run, session, command=None):
        line = f"opencode --session {session}" if command is None else command
        line = re.sub(r"(^|\s)opencode( run)?(?=\s)", rf"\1{self.run_words}", line)
        with self._environment(machine, model) as environment:
            programs.run_pasted(machine, f"{line} {PROBE}", environment, printed=command)
        history = (_UPDATE.sub("", entry) for entry in model.history(lambda request: request.tools))
        return [entry for entry in history if entry != "user: "]

    def sessions_to_try(self, damage, sessions):
        if damage.kind == "row-dropped":
            # A row of none of the sessions is the sub-agent's.
            owners = [label for label, id in sessions.items() if id.encode() in damage.lost]
            return owners or ["delegating"]
        if "opencode.db" in damage.path and not damage.path.endswith("-shm"):
            return ["delegating", "killed"]
        return ["killed" if damage.path.endswith("-shm") else "delegating"]

    @contextmanager
    def _environment(self, machine, model):
        options = {"baseURL": f"{model.url}/v1", "apiKey": "none"}
        provider = {"npm": "@ai-sdk/openai-compatible", "models": {"mock": {"name": "mock"}}}
        settings = {
            "model": "mock/mock",
            "small_model": "mock/mock",
            "enabled_providers": ["mock"],
            "provider": {"mock": provider | {"options": options}},
            "permission": {"*": "allow"},
            "share": "disabled",
            **dict.fromkeys(("autoupdate", "lsp", "formatter"), False),
        }
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "opencode")
            (config / "node_modules").mkdir(parents=True)  # With the lock file, stops an install.
            lock = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
            (config / "package-lock.json").write_text(json.dumps(lock))
            (config / "opencode.json").write_text(json.dumps(settings))
            yield self.environment(
                machine,
                XDG_CONFIG_HOME=folder,
                XDG_CACHE_HOME=folder,
                TMPDIR=folder,  # It unpacks megabytes of native libraries there.
                npm_config_offline="true",
                **{f"OPENCODE_DISABLE_{feature}": 1 for feature in _SWITCHED_OFF},
            )

    @contextmanager
    def _serving(self, machine, environment):
        """A server that is killed afterwards."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        logins = dict.fromkeys(("OPENCODE_SERVER_PASSWORD", "OPENCODE_PASSWORD"), _PASSWORD)
        process = machine.start(
            ["opencode", "serve", "--port", port],
            environment | logins,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            if not any("listening" in line for line in process.stdout):
                raise AgentFailed("the server did not start")
            yield self.server(port)
        finally:
            kill(process)


class Opencode1(_Opencode):
    name = "opencode-1"
    package = "opencode-ai"
    server = _Server1
    run_words = "opencode run"
    transcript_tables = ("message", "part")
    traceless = (
        Traceless(
            "The turns in a `-wal` that is lost together with its `-shm`",
            "The database is as opencode left it at its last checkpoint.",
            ("wal-dropped",),
            "*/opencode.db",
        ),
    )


class Opencode2(_Opencode):
    name = "opencode-2"
    package = "@opencode/cli"
    server = _Server2
    run_words = "opencode run --standalone"  # Or a background service outlives the command.
    transcript_tables = ("session_message",)


def _wait_until(condition):
    deadline = time.monotonic() + programs.RESUME_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise AgentFailed("the tool never ran")
        time.sleep(0.05)


def _commit_project(machine):
    (machine.project / "README").write_text("An example.\n")
    author = "-c user.name=Example -c user.email=example@example.invalid"
    script = f"git init -q --template= && git add . && git {author} commit -qm Start"
    programs.succeed(machine, ["sh", "-c", script], machine.environment())


def _answer(request):
    name = programs.job(request)
    if not request.tools or "summary" in request.prompt:
        return Say(_SUMMARY if "summary" in request.prompt else f"Job {name}")
    if not name:
        return Say("Nothing here.")

    def call(names, **arguments):
        """The two lines name their tools and arguments differently."""
        tool = next(each for each in names if each in request.tools)
        known = request.tools[tool]["properties"]
        return Call(tool, {key: value for key, value in arguments.items() if key in known})

    def shell(command):
        return call(("bash", "shell"), command=command, description="Run it")

    plan = []
    if "tool" in request.prompt:
        # So many lines are kept in a file of their own.
        plan.append(shell(f"echo {name} > {name}.txt; yes | head -n 2500"))
    if "delegate" in request.prompt:
        task = {"description": "Look", "prompt": "Look around."}
        plan.append(call(("task", "subagent"), subagent_type="general", agent="general", **task))
    if "stall" in request.prompt:
        plan.append(shell(programs.STALLING_COMMAND))
    return plan[request.step] if request.step < len(plan) else Say(f"Finished {name}.")


DRIVERS = [Opencode1(), Opencode2()]
