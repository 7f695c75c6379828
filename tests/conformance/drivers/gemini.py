"""Gemini CLI: headless, and its terminal interface for /rewind and /compress."""

import json
import re
import uuid
from contextlib import contextmanager

from tests.conformance import programs, terminal
from tests.conformance.driver import Traceless
from tests.conformance.model import Call, Say
from tests.conformance.programs import PROBE, NpmDriver
from tests.conformance.terminal import ENTER
from tests.conformance.wires import gemini

_UP, _CLEAR_LINE = "\x1b[A", "\x15"
_SETTINGS = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "model": {"name": "gemini-2.5-flash"},
    "tools": {"useRipgrep": False, "truncateToolOutputThreshold": 1000},
}


class Gemini(NpmDriver):
    name = agent = "gemini"
    package = "@google/gemini-cli"
    wires = (gemini,)
    traceless = (
        Traceless(
            "The end of a transcript",
            "What is left is the file as it once was, or as a kill in mid-write leaves it.",
            ("cut", "older", "line-dropped"),
            "*/chats/*.jsonl",
            lambda damage, _: damage.is_last,
        ),
        Traceless(
            "A rewind, so that the undone turns return",
            "No other line refers to it, and it has no timestamp line of its own.",
            ("line-dropped",),
            "*/chats/*.jsonl",
            lambda damage, _: damage.lost.startswith(b'{"$rewindTo"'),
        ),
    )

    def directory(self, machine, run):
        return machine.home / ".gemini"

    def make(self, machine, model, run, keep_older):
        model.reset(_answer)
        labels = ("delegating", "rewound", "compacted", "killed")
        sessions = {label: str(uuid.uuid4()) for label in labels}
        prompts = ("job alpha tool delegate", "job bravo", "job charlie", "job delta")
        with self._environment(machine, model) as environment:
            for session, prompt in zip(sessions.values(), prompts, strict=True):
                start = ["gemini", "--yolo", "--session-id", session, "-p", prompt]
                programs.succeed(machine, start, environment)
        keep_older()
        with self._environment(machine, model) as environment:
            for label, act in (("rewound", _rewind), ("compacted", _compress)):
                interactive = ["gemini", "--resume", sessions[label]]
                with terminal.opened(machine, interactive, environment) as screen:
                    screen.wait_for("Type your message")
                    screen.pause(3)
                    act(screen)
                    _submit(screen, "/quit")
                    screen.wait(lambda: screen.process.poll() is not None)
            stall = ["gemini", "--yolo", "--resume", sessions["killed"], "-p", "job echo stall"]
            programs.kill_in_tool_call(machine, stall, environment)
        return sessions

    def start(self, machine, model, run):
        model.reset(_answer)
        words = ["gemini", "--session-id", session := str(uuid.uuid4()), "-p", "job bystander"]
        with self._environment(machine, model) as environment:
            programs.succeed(machine, words, environment)
        return session

    def resume(self, machine, model, run, session, command=None):
        line = command or f"gemini --resume {session}"
        with self._environment(machine, model) as environment:
            programs.run_pasted(machine, f"{line} -p {PROBE}", environment, printed=command)
        history = model.history(lambda request: request.tools)
        # That message holds the date and the project's files, and is written afresh.
        return [entry for entry in history if not entry.startswith("user: <session_context>")]

    def after_import(self, machine, history):
        """Long tool output moves to the new project's folder, and must be there."""

        def moved(found):
            path = f".gemini/tmp/{machine.project.name}/{found[1]}"
            return f"<home>/{path}" if (machine.home / path).is_file() else "<a lost file>"

        named = r"<home>/\.gemini/tmp/\w+/(tool-outputs/[\w/.-]+)"
        return [re.sub(named, moved, entry) for entry in history]

    def sessions_to_try(self, damage, sessions):
        owners = [label for label, id in sessions.items() if id[:8] in damage.path]
        return owners or ["killed"]

    @contextmanager
    def _environment(self, machine, model):
        """The settings are the user's rather than the run's, so they are there only meanwhile."""
        settings = self.directory(machine, None) / "settings.json"
        settings.parent.mkdir(exist_ok=True)
        settings.write_text(json.dumps(_SETTINGS))
        try:
            yield self.environment(
                machine,
                GEMINI_API_KEY="none",
                GOOGLE_GEMINI_BASE_URL=model.url,
                GEMINI_CLI_TRUST_WORKSPACE="true",
                GEMINI_CLI_NO_RELAUNCH="true",
                GEMINI_FORCE_FILE_STORAGE="true",
                GEMINI_TELEMETRY_ENABLED="false",
                NO_COLOR=1,
            )
        finally:
            settings.unlink()


def _submit(screen, text, until=None):
    screen.type(text, until=text)
    screen.pause(1)  # An Enter that follows at once is taken for a pasted line break.
    screen.type(ENTER, until=until)


def _turn(screen, name):
    _submit(screen, f"job {name}", until=f"Finished {name}")
    screen.pause(1)


def _rewind(screen):
    _turn(screen, "undone")
    _submit(screen, "/rewind", until="current position")
    for keys in (_UP, ENTER, ENTER):
        screen.pause(1)
        screen.type(keys)
    screen.wait_for("> job undone")  # The prompt is offered again.
    screen.type(_CLEAR_LINE, until="Type your message")
    _turn(screen, "kept")


def _compress(screen):
    _turn(screen, "foxtrot")
    _submit(screen, "/compress", until="compressed from")
    screen.pause(1)
    _turn(screen, "later")


def _answer(request):
    if not request.tools:
        return Say("<state_snapshot>A summary of the work.</state_snapshot>")
    if "complete_task" in request.tools:
        return Call("complete_task", {"result": {"response": "Nothing here."}})
    name, plan = programs.job(request), []
    if "tool" in request.prompt:
        # So much output is kept in a file of its own.
        plan.append(Call("run_shell_command", {"command": "yes line | head -n 300"}))
    if "delegate" in request.prompt:
        plan.append(Call("invoke_agent", {"agent_name": "generalist", "prompt": "Look around."}))
    if "stall" in request.prompt:
        plan.append(Call("run_shell_command", {"command": programs.STALLING_COMMAND}))
    if request.step < len(plan):
        return plan[request.step]
    # A summary is kept only if it makes the history smaller than the count given here.
    return Say(f"Finished {name}.", tokens=50_000)


DRIVERS = [Gemini()]
