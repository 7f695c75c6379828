"""Google ADK, through `adk run`, with its default store and with SQLAlchemy's."""

import json
import re
import shutil

from tests.conformance.driver import AgentFailed, Traceless
from tests.conformance.drivers.libraries import (
    KILLED,
    PROGRAMS,
    LibraryDriver,
    folder_and_words,
    script,
)
from tests.conformance.model import Call, Say
from tests.conformance.wires import gemini


def _answer(request):
    if request.prompt == "load" and not request.step:
        return Call("load", {})
    if request.prompt == "hand over":
        return Call("transfer_to_agent", {"agent_name": "helper"})
    return script(request) if request.prompt.startswith("note") else Say("Done.")


def _lost_event(damage, session):
    # The loss of a session's last event does show, in the session's `update_time`.
    is_last = not any(f"\t{session}\t".encode() in row for row in damage.later)
    return {} if is_last else json.loads(damage.lost.rpartition(b"\t")[2])


def _is_earlier_reply(damage, session):
    content = _lost_event(damage, session).get("content") or {}
    return content.get("role") == "model" and all("text" in part for part in content["parts"])


def _is_earlier_summary(damage, session):
    return bool(_lost_event(damage, session).get("actions", {}).get("compaction"))


class Adk(LibraryDriver):
    name = agent = "adk"
    requirements = ("google-adk", "sqlalchemy[asyncio]")
    settings = {"GOOGLE_API_KEY": "none", "OTEL_SDK_DISABLED": "true", "PYTHONWARNINGS": "ignore"}
    wires = (gemini,)
    runs = ("default", "sqlalchemy")
    transcript_tables = ("events",)
    traceless = (
        Traceless(
            "The reply that ends an earlier turn",
            "ADK keeps a turn that was killed or failed before its reply, and takes the next "
            "prompt after it. A deleted session leaves the same gap in the row numbers.",
            ("row-dropped",),
            "*.db",
            _is_earlier_reply,
        ),
        Traceless(
            "A summary that later turns follow",
            "No event refers to it, and the application decides when to make one.",
            ("row-dropped",),
            "*.db",
            _is_earlier_summary,
        ),
        Traceless(
            "The end of an artifact, or all of its content",
            "ADK records neither its size nor a checksum.",
            ("emptied", "cut"),
            "*/versions/*/note.txt",
        ),
        Traceless(
            "The turns since an older copy of the database, unless the session saved an artifact",
            "It is the database as it once was, and deleting a session also leaves its artifacts.",
            ("older",),
            "*/session.db",
            lambda damage, _: damage.detail == "2",  # No earlier session saved one after that.
        ),
    )

    def directory(self, machine, run):
        return machine.project / "notes"

    def damageable(self, machine, run):
        return [self.directory(machine, run) / ".adk"]  # The rest is the user's code.

    def _words(self, machine, run, session):
        folder = self.directory(machine, run)
        store = ["--session_service_uri", f"sqlite+aiosqlite:///{folder}/.adk/sessions.db"]
        return ["run", *(store if run == "sqlalchemy" else []), "--session_id", session, folder]

    def _adk(self, machine, model, *words, **options):
        (machine.home / ".adk").mkdir(exist_ok=True)
        (machine.home / ".adk/config.json").write_text('{"telemetry": false}')
        model.script = _answer
        self.python(
            machine, self.prefix / "bin/adk", *words, GOOGLE_GEMINI_BASE_URL=model.url, **options
        )

    def make(self, machine, model, run, keep_older):
        folder = self.directory(machine, run)
        (folder / ".adk").mkdir(parents=True)
        shutil.copyfile(PROGRAMS / "adk_agent.py", folder / "agent.py")

        def say(session, prompt, **options):
            self._adk(machine, model, *self._words(machine, run, session), prompt, **options)

        say("turns", "note one")
        keep_older()
        say("turns", "hand over")
        say("turns", "note two")
        if run == "sqlalchemy":
            labels = ["turns"]
        else:
            labels = ["turns", "compacted", "killed"]
            say("turns", "note undone")
            self.python(machine, PROGRAMS / "adk_rewind.py", folder, "turns")
            say("compacted", "note red", COMPACT=1)
            say("compacted", "hello", COMPACT=1)
            keep_older()
            say("compacted", "hello again")
            say("killed", "note last die", expect=KILLED)
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        return {label: label for label in labels}

    def resume(self, machine, model, run, session, command=None):
        cwd, words = None, self._words(machine, run, session)
        if command:
            cwd, (program, *words) = folder_and_words(command, machine.project)
            if program != "adk" or words.pop() != "Continue.":
                raise AgentFailed(f"not ADK's resume command: {command}")
        self._adk(machine, model, *words, "load", cwd=cwd)
        history = model.history(lambda request: request.step)  # It holds the loaded artifact.
        system = model.requests[0].body["systemInstruction"]["parts"][0]["text"]
        return [*re.findall(r'STATE .* END|internal name is "\w+"', system), *history]

    def sessions_to_try(self, damage, sessions):
        named = f"{damage.path}\t{damage.lost.decode()}"
        owner = [label for label in sessions if re.search(f"[/\t]{label}[/\t]", named)]
        return owner or list(sessions)


DRIVERS = [Adk()]
