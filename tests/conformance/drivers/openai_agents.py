"""The OpenAI Agents SDK, with its plain, advanced and encrypted SQLite sessions."""

from tests.conformance.driver import Traceless
from tests.conformance.drivers.libraries import (
    KILLED,
    PROBE,
    PROGRAMS,
    LibraryDriver,
    ends_sdk_session,
    script,
)
from tests.conformance.wires import responses_whole

# The steps of each session. The last one of `plain` is killed in a tool call.
_SESSIONS = {
    "plain": {
        "compacted": ["note one", "/compact", "/pause", "note two"],
        "turns": ["note red", "ask", "note undone", "/undo", "hello"],
        "killed": ["note first", "/pause", "note second die"],
    },
    "advanced": {"forked": ["note one", "/pause", "note two", "/fork", "note other"]},
    "encrypted": {"turns": ["note red", "/pause", "ask"]},
}


class OpenAIAgents(LibraryDriver):
    name = agent = "openai-agents"
    requirements = ("openai-agents[encrypt]",)
    settings = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OPENAI_API_KEY": "none"}
    wires = (responses_whole,)
    runs = tuple(_SESSIONS)
    transcript_tables = ("agent_messages", "message_structure")
    unreadable_runs = ("encrypted",)
    traceless = (
        Traceless(
            "The last item of a plain session",
            "`pop_item` removes it in the same way.",
            ("row-dropped",),
            "*/plain.db",
            lambda damage, _: ends_sdk_session(damage),
            needs_verify=True,
        ),
        Traceless(
            "The oldest message of a plain session",
            "An application that trims its sessions removes it in the same way.",
            ("row-dropped",),
            "*/plain.db",
            lambda damage, _: _is_oldest(damage),
            needs_verify=True,
        ),
        Traceless(
            "The last reply of a turn, on one of the branches that share it",
            "Popping items on two branches leaves the same gap in their index.",
            ("row-dropped",),
            "*/advanced.db",
            lambda damage, _: b"\t4\tfork\tassistant\t" in damage.lost,
        ),
        Traceless(
            "A reply in a plain session",
            "Popping the reply and giving the next prompt leaves the same rows.",
            ("row-dropped",),
            "*/plain.db",
            lambda damage, _: _has_role(damage, "assistant"),
        ),
        Traceless(
            "A later prompt in a plain session, which only warns",
            "Popping a prompt and running the agent with no new input leaves the same rows.",
            ("row-dropped",),
            "*/plain.db",
            lambda damage, _: _has_role(damage, "user"),
        ),
        Traceless(
            "A summary in a plain session",
            "No item refers to it, and `pop_item` leaves the same gap before the next prompt.",
            ("row-dropped",),
            "*/plain.db",
            lambda damage, _: b'"compaction"' in damage.lost,
        ),
    )

    def directory(self, machine, run):
        return machine.project

    def _turns(self, machine, model, run, session, *steps, **options):
        program = PROGRAMS / "openai_agents_turns.py"
        arguments = (f"{run}.db", run, session, *steps)
        self.python(machine, program, *arguments, OPENAI_BASE_URL=f"{model.url}/v1", **options)

    def make(self, machine, model, run, keep_older):
        model.reset(script)
        for session, steps in _SESSIONS[run].items():
            code = KILLED if session == "killed" else 0
            self._turns(machine, model, run, session, *steps, on_pause=keep_older, expect=code)
        return {session: session for session in _SESSIONS[run]}

    def resume(self, machine, model, run, session, command=None):
        branches = ["/branch", PROBE] if run == "advanced" else []
        self._turns(machine, model, run, session, PROBE, *branches)
        return [str(item) for request in model.requests for item in request.items]


def _has_role(damage, role):
    return f'"role": "{role}"'.encode() in damage.lost


def _is_oldest(damage):
    return any(
        f'"{steps[0]}"'.encode() in damage.lost and b'"user"' in damage.lost
        for steps in _SESSIONS["plain"].values()
    )


DRIVERS = [OpenAIAgents()]
