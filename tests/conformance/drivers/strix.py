"""Strix, through its own code for saving and loading a run. No scan or sandbox is started."""

import json
import subprocess

from tests.conformance.driver import AgentFailed, Traceless
from tests.conformance.drivers.libraries import (
    KILLED,
    PROGRAMS,
    LibraryDriver,
    folder_and_words,
)

# The model never sees these, so losing them loses no history.
_BOOKKEEPING = ("accepted", "status", "cost", "requests")


class Strix(LibraryDriver):
    name = agent = "strix"
    requirements = ("strix-agent",)
    settings = {
        "STRIX_TELEMETRY": "0",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_MODE": "PRODUCTION",
    }
    wires = ()
    runs = ("killed", "interrupted")
    transcript_tables = ("agent_messages",)
    traceless = (
        Traceless(
            "An older `notes.json` or `todos.json`",
            "Agents delete notes and todos, and compaction drops the calls that did so.",
            ("older",),
            "*/.state/*.json",
            lambda damage, _: damage.path.endswith(("/notes.json", "/todos.json")),
        ),
        Traceless(
            "An older `agents.json` that has all the agents",
            "It differs only in statuses and undelivered messages, as if saved just before a kill.",
            ("older",),
            "*/.state/agents.json",
            lambda damage, _: damage.detail == "2",
        ),
    )

    def directory(self, machine, run):
        return machine.home / "strix_runs/scan"

    def make(self, machine, model, run, keep_older):
        (machine.project / "app.py").write_text("print('hello')\n")
        options = ["--name=scan", "--turns=2", "--item-bytes=80"]
        options += ["--store-calls", "--compact", "--pause"]
        if run == "killed":
            options += ["--crash", "--source", machine.project]
        else:
            options += ["--repo", _repository(machine)]
        maker, code = PROGRAMS / "make_strix_run.py", KILLED if run == "killed" else 0
        self.python(machine, maker, machine.home, *options, on_pause=keep_older, expect=code)
        return {"scan": None}

    def resume(self, machine, model, run, session, command=None):
        folder, words = folder_and_words(command or "strix --resume=scan", machine.home)
        if words[0] != "strix" or not words[-1].startswith("--resume="):
            raise AgentFailed(f"not Strix's resume command: {command}")
        directory = folder / "strix_runs" / words[-1].removeprefix("--resume=")
        loaded = json.loads(self.python(machine, PROGRAMS / "resume_strix_run.py", directory))
        agents = loaded.pop("agents")
        kept = {key: value for key, value in loaded.items() if key not in _BOOKKEEPING}
        return [f"{key}: {json.dumps(value)}" for key, value in (agents | kept).items()]


def _repository(machine):
    folder = machine.root / "origin/shop.git"
    folder.mkdir(parents=True)
    (folder / "shop.py").write_text("print('shop')\n")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "--template="], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], env=machine.environment(), check=True, capture_output=True)
    return folder


DRIVERS = [Strix()]
