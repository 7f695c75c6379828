"""An application of the OpenAI Agents SDK: `DATABASE KIND SESSION STEP...`.

KIND is plain, advanced or encrypted. A step is a prompt, or one of /undo, /compact, /fork, /pause
and /branch, which goes on in the fork. OPENAI_BASE_URL names the mock model.
"""

import asyncio
import os
import signal
import sys

from agents import Agent, Runner, SQLiteSession, function_tool
from agents.extensions.memory import AdvancedSQLiteSession, EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession

KEY = "a-key-that-guards-nothing"
TEN_YEARS = 10 * 365 * 86400


@function_tool
def note(text: str) -> str:
    """Record a note."""
    if text == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return f"noted {text}"


def open_session(database, kind, name):
    if kind == "advanced":
        return AdvancedSQLiteSession(session_id=name, db_path=database, create_tables=True)
    session = SQLiteSession(name, database)
    return EncryptedSession(name, session, KEY, ttl=TEN_YEARS) if kind == "encrypted" else session


async def main(database, kind, name, *steps):
    helper = Agent("helper", model="mock").as_tool("helper", "Ask a sub-agent.")
    agent = Agent("assistant", model="mock", tools=[note, helper])
    session = open_session(database, kind, name)
    for step in steps:
        if step == "/undo":
            while (await session.pop_item()).get("role") != "user":
                pass
        elif step == "/compact":
            compacting = OpenAIResponsesCompactionSession(name, session, compaction_mode="input")
            await compacting.run_compaction({"force": True})
        elif step == "/fork":
            await session.create_branch_from_turn(2, "fork")
        elif step == "/branch":
            await session.switch_to_branch("fork")
        elif step == "/pause":
            os.kill(os.getpid(), signal.SIGSTOP)
        else:
            await Runner.run(agent, step, session=session)
    session.close()


asyncio.run(main(*sys.argv[1:]))
