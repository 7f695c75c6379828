"""LangGraph's SqliteSaver, with ordinary channels, delta channels and encryption."""

from tests.conformance.driver import Traceless
from tests.conformance.drivers.libraries import KILLED, PROBE, PROGRAMS, LibraryDriver, script
from tests.conformance.wires import chat

# `paused` waits at an interrupt in a subgraph, and `killed` dies in a tool call.
_THREE = {
    "turns": ["note one", "/compact", "/pause", "hello", "/undo", "note other"],
    "paused": ["hello", "ask"],
    "killed": ["hello", "/pause", "note die"],
}
_THREADS = {
    "plain": _THREE,
    "delta": _THREE,
    "delta-exit": {"turns": ["note one", "/pause", "note two", "hello"]},
    "encrypted": {"paused": ["hello", "/pause", "ask"]},
}


class LangGraph(LibraryDriver):
    name = agent = "langgraph"
    requirements = ("langgraph", "langgraph-checkpoint-sqlite", "pycryptodome")
    settings = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    wires = (chat,)
    runs = tuple(_THREADS)
    unreadable_runs = ("encrypted",)
    transcript_tables = ("checkpoints", "writes")
    traceless = (
        Traceless(
            "A thread's latest checkpoint",
            "A kill before the checkpoint was saved leaves the same rows.",
            ("row-dropped",),
            "*",
            lambda damage, thread: (
                damage.detail.startswith("checkpoints/")
                and not any(_is_of(thread, row) for row in damage.later)
            ),
        ),
    )

    def directory(self, machine, run):
        return machine.project

    def _turns(self, machine, model, run, thread, *steps, **options):
        model.reset(script)
        arguments = (PROGRAMS / "langgraph_turns.py", "checkpoints.sqlite", run, thread, *steps)
        self.python(machine, *arguments, MODEL_URL=f"{model.url}/chat/completions", **options)

    def make(self, machine, model, run, keep_older):
        for thread, steps in _THREADS[run].items():
            options = {"on_pause": keep_older, "expect": KILLED if thread == "killed" else 0}
            self._turns(machine, model, run, thread, *steps, MORTAL=1, **options)
        return {thread: thread for thread in _THREADS[run]}

    def resume(self, machine, model, run, session, command=None):
        self._turns(machine, model, run, session, "/finish", PROBE)
        # Every request counts: a step that has to ask the model again was lost.
        return [str(item) for request in model.requests for item in request.items]

    def sessions_to_try(self, damage, sessions):
        owner = [label for label in sessions if _is_of(label, damage.lost)]
        return owner or list(sessions)


def _is_of(thread, row):
    return row.startswith(f"{thread}\t".encode())


DRIVERS = [LangGraph()]
