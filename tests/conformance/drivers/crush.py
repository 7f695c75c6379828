"""Crush, through its terminal interface: before 0.50 nothing else can continue a session."""

import json
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.conformance import programs, terminal
from tests.conformance.driver import AgentFailed, Driver, Traceless
from tests.conformance.model import Call, Say, Stall
from tests.conformance.programs import PROBE
from tests.conformance.terminal import ENTER
from tests.conformance.wires import chat

_SESSIONS_KEY, _COMMANDS_KEY, _NEW_SESSION_KEY, _QUIT_KEY = "\x13", "\x10", "\x0e", "\x03"
# The picker shows titles, not ids, so the project keeps a note of which is which.
_TITLES = "titles.json"


class Crush(Driver):
    name = agent = "crush"
    wires = (chat,)
    # A clean exit folds the WAL into the database. After a kill, it holds the newest turns.
    runs = ("closed", "killed")
    transcript_tables = ("messages",)
    traceless = (
        Traceless(
            "A session's last message",
            "A kill before the message was saved leaves the same rows.",
            ("row-dropped",),
            "*/crush.db",
            lambda damage, _: not any(damage.lost.split(b"\t")[1] in row for row in damage.later),
        ),
    )

    def install(self):
        # The npm package is only a script that downloads the program from elsewhere.
        programs.from_conda_forge(self.prefix, "crush")

    def version(self):
        (about,) = self.prefix.glob("conda-meta/crush-*.json")
        return json.loads(about.read_text())["version"]

    def directory(self, machine, run):
        return machine.project / ".crush"

    def make(self, machine, model, run, keep_older):
        model.reset(_answer)
        self._show_version(machine)
        with self._environment(machine, model) as environment:
            first = "job alpha tool delegate" if run == "closed" else "job alpha"
            programs.succeed(machine, ["crush", "run", "--quiet", first], environment)
            (self.directory(machine, run) / "init").touch()  # Skips the first-run dialog.
            keep_older()
            with terminal.opened(machine, ["crush", "--yolo"], environment) as screen:
                screen.wait_for(r"ctrl\+")
                _turn(screen, "job bravo tool")
                keep_older()
                if run == "closed":
                    _compact_and_quit(screen)
                else:
                    # Before 0.57 a call that was cut off gets no result, and the APIs refuse that.
                    _submit(screen, "job charlie tool stall")
                    screen.wait(model.stalled.is_set)
        titles = _titles(self.directory(machine, run))
        (machine.project / _TITLES).write_text(json.dumps(titles))
        labels = ("delegating", "compacted") if run == "closed" else ("earlier", "killed")
        return dict(zip(labels, titles, strict=True))

    def start(self, machine, model, run):
        model.reset(_answer)
        with self._environment(machine, model) as environment:
            programs.succeed(machine, ["crush", "run", "--quiet", "job bystander"], environment)
        (self.directory(machine, run) / "init").touch()
        note, own = machine.project / _TITLES, _titles(self.directory(machine, run))
        note.write_text(json.dumps(json.loads(note.read_text()) | own))
        return next(iter(own))

    def resume(self, machine, model, run, session, command=None):
        title = json.loads((machine.project / _TITLES).read_text())[session]
        model.reset(lambda request: Say("Resumed."))
        words, cwd = ["bash", "-c", command or "crush"], machine.home if command else None
        with (
            self._environment(machine, model) as environment,
            terminal.opened(machine, words, environment, cwd=cwd) as screen,
        ):
            screen.wait_for(r"ctrl\+")
            if "initialize" in screen.text:
                screen.type("n", until=r"ctrl\+p")
            _choose(screen, title)
            _submit(screen, PROBE)
            # A session that comes back from a trip already shows an earlier "Resumed".
            screen.wait(
                lambda: any(each.tools for each in model.requests) or "ERROR" in screen.text
            )
            screen.wait(lambda: model.rejected or re.search("Resumed|ERROR", screen.text))
            _refuse_error(screen)
        history = model.history(lambda request: request.tools)
        return [entry for entry in history if "<system_reminder>" not in entry]

    def sessions_to_try(self, damage, sessions):
        if damage.kind != "row-dropped":
            return list(sessions)
        # A row of none of the sessions is the sub-agent's.
        owners = [label for label, id in sessions.items() if id.encode() in damage.lost]
        return owners or ["delegating"]

    def furnish(self, old, new, run):
        super().furnish(old, new, run)
        shutil.copytree(old.home / ".local/bin", new.home / ".local/bin")

    def _show_version(self, machine):
        """runsync asks `crush --version`, and a replay must get the answer without Crush."""
        program = machine.home / ".local/bin/crush"
        program.parent.mkdir(parents=True)
        program.write_text(f"#!/bin/sh\necho crush version {self.version()}\n")
        program.chmod(0o755)

    @contextmanager
    def _environment(self, machine, model):
        choice = {"provider": "mock", "model": "mock"}
        mock = {"id": "mock", "name": "mock", "context_window": 200_000, "default_max_tokens": 1000}
        provider = {"type": "openai-compat", "base_url": f"{model.url}/v1", "api_key": "none"}
        switches = ("disable_metrics", "disable_provider_auto_update", "disable_default_providers")
        settings = {
            "options": dict.fromkeys(switches, True) | {"auto_lsp": False},
            "models": {"large": choice, "small": choice},
            "providers": {"mock": provider | {"models": [mock]}},
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "crush.json").write_text(json.dumps(settings))
            yield machine.environment(self.prefix / "bin", CRUSH_GLOBAL_CONFIG=folder)


def _submit(screen, prompt):
    screen.type(prompt)
    screen.type(ENTER)


def _turn(screen, prompt):
    _submit(screen, prompt)
    screen.wait_for("Finished")
    screen.pause(2)  # A prompt is only queued until the turn's end is recorded.


def _compact_and_quit(screen):
    screen.type(_COMMANDS_KEY, until="Summarize")
    screen.type(f"Summarize{ENTER}", until="Summary")
    screen.pause(2)
    _turn(screen, "job later")
    screen.type(_QUIT_KEY, until="quit")
    screen.type("y")
    screen.wait(lambda: screen.process.poll() is not None)


def _choose(screen, title):
    screen.type(_SESSIONS_KEY, until="rename|ERROR")
    screen.pause(0.1)
    if title not in screen.text:
        raise AgentFailed("the picker does not offer the session")
    screen.type(f"{title}{ENTER}", until="Modified Files|ERROR")
    _refuse_error(screen)


def _refuse_error(screen):
    if error := re.search("ERROR.{0,200}", screen.text):
        raise AgentFailed(error[0])


def _titles(directory):
    """{id: title}, read from a copy so that the WAL stays as the agent left it."""
    with tempfile.TemporaryDirectory() as folder:
        for file in directory.glob("crush.db*"):
            Path(folder, file.name).write_bytes(file.read_bytes())
        with closing(sqlite3.connect(Path(folder, "crush.db"))) as database:
            top = "SELECT id, title FROM sessions WHERE parent_session_id IS NULL ORDER BY title"
            return dict(database.execute(top))


def _answer(request):
    name = programs.job(request)
    if not request.tools:
        return Say(f"Job-{name}" if name else "Summary of the work.")
    if not name:
        return Say("Nothing here.")
    plan = []
    if "tool" in request.prompt:
        plan.append(Call("write", {"file_path": f"{name}.txt", "content": f"result of {name}\n"}))
    if "delegate" in request.prompt:
        plan.append(Call("agent", {"prompt": "Look around."}))
    if "stall" in request.prompt:
        plan.append(Stall())
    return plan[request.step] if request.step < len(plan) else Say(f"Finished {name}.")


DRIVERS = [Crush()]
