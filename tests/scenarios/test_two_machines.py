"""Two machines use one store in any order. No turn is lost unless the user deleted its session."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import runsync
from tests.support.transcripts import claude_folder, write_lines

MACHINES = st.sampled_from(["laptop", "desktop"])
PICK = st.integers(0, 99)
REFUSALS = (runsync.ConflictError, runsync.NotResumableError, runsync.NotFoundError)


class TwoMachines(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.url = (
            Path(tempfile.mkdtemp()).resolve(),
            f"memory://{os.urandom(6).hex()}",
        )
        self.project = self.folder / "project"
        self.project.mkdir()
        self.turns, self.written, self.stored = {}, 0, {}  # the session of each turn's text
        self.begin("laptop")
        self.push("laptop", force=False)
        self.pull("desktop", force=False, at=None, session=None)

    def home(self, machine):
        return self.folder / machine / ".claude"

    def transcripts(self, machine):
        return sorted(self.home(machine).glob("projects/*/*.jsonl"))

    def add_turn(self, file):
        self.written += 1
        self.turns[text := f"turn {self.written:04} ends"] = file.stem
        old = file.read_bytes() if file.exists() else b""
        count = old.count(b"\n")
        entries = [
            {
                "parentUuid": f"e{n - 1}" if n else None,
                "uuid": f"e{n}",
                "type": role,
                "message": {"role": role, "content": text},
                "timestamp": f"2026-01-01T10:00:00.{self.written:03}Z",
                "cwd": str(self.project),
                "sessionId": file.stem,
            }
            for n, role in enumerate(("user", "assistant"), count)
        ]
        file.write_bytes(old + write_lines(file, entries).read_bytes())

    @rule(machine=MACHINES)
    def begin(self, machine):
        name = f"{self.written:08}-1111-4111-8111-111111111111.jsonl"
        self.add_turn(self.home(machine) / "projects" / claude_folder(self.project) / name)

    @rule(machine=MACHINES, pick=PICK, what=st.sampled_from(["go on", "go on", "delete", "break"]))
    def change(self, machine, pick, what):
        if not (files := self.transcripts(machine)):
            return
        file = files[pick % len(files)]
        if what == "go on":
            self.add_turn(file)
        elif what == "break":
            file.write_bytes(b"garbage\n" + file.read_bytes())
        else:
            file.unlink()
            self.turns = {text: owner for text, owner in self.turns.items() if owner != file.stem}

    @rule(machine=MACHINES, force=st.booleans())
    def push(self, machine, force):
        with suppress(*REFUSALS):
            runsync.push(self.home(machine), self.url, force=force)

    @rule(machine=MACHINES, force=st.booleans(), at=st.none() | PICK, session=st.none() | PICK)
    def pull(self, machine, force, at, session):
        numbers = [each.number for each in runsync.log(self.url).snapshots]
        ids = sorted(set(self.turns.values()))
        with suppress(*REFUSALS):
            runsync.pull(
                self.url,
                self.home(machine),
                force=force,
                at=None if at is None else numbers[at % len(numbers)],
                session=None if session is None or not ids else ids[session % len(ids)],
            )

    @rule()
    def prune(self):
        assert runsync.prune(self.url, keep_last=1, grace=0).exit_code == 0

    @rule(machine=MACHINES, cleanup=st.booleans())
    def run_or_fresh(self, machine, cleanup):
        choices = {"every": None, "or_fresh": True, "cleanup": cleanup, "retry_for": 0}
        with suppress(*REFUSALS), runsync.run(self.home(machine), self.url, **choices):
            self.begin(machine)

    def in_store(self):
        for snapshot in runsync.log(self.url).snapshots:
            if snapshot.id not in self.stored:
                files = runsync.ls(self.url, files=True, at=snapshot.id).runs[0].result.entries
                paths = [file.path for file in files if file.path.endswith(".jsonl")]
                read = (runsync.cat(self.url, path, at=snapshot.id).content for path in paths)
                self.stored[snapshot.id] = b"".join(read)
            yield self.stored[snapshot.id]

    @invariant()
    def no_turn_is_gone(self):
        on_disk = (file.read_bytes() for file in self.folder.rglob("*-1111-*.jsonl"))
        everything = b"".join([*on_disk, *self.in_store()]).decode()
        assert [text for text in self.turns if text not in everything] == []

    def teardown(self):
        shutil.rmtree(self.folder)


def test_no_session_is_ever_gone_from_both_machines_and_the_store(in_process):
    examples = int(os.environ.get("RUNSYNC_TEST_HISTORIES", 8))
    run_state_machine_as_test(
        TwoMachines,
        settings=settings(max_examples=examples, stateful_step_count=30, phases=[Phase.generate]),
    )
