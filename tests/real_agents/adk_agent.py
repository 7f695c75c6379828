"""A Google ADK agent with a sub-agent, state and an artifact, to be copied in as `agent.py`."""

import os
import signal

from google.adk.agents import Agent
from google.adk.apps.app import App, EventsCompactionConfig
from google.genai import types


async def note(text: str, tool_context) -> dict:
    """Record a note."""
    if text == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    for key in ("note", "user:note", "app:note"):
        tool_context.state[key] = text
    await tool_context.save_artifact("note.txt", types.Part(text=f"The note says {text}."))
    return {"noted": text}


async def load(tool_context) -> dict:
    """Read the note back."""
    part = await tool_context.load_artifact("note.txt")
    return {"note": part and part.text}


def agent(name, **options):
    state = "STATE session={note?} user={user:note?} app={app:note?} END"
    return Agent(name=name, model="gemini-mock", instruction=state, tools=[note, load], **options)


root_agent = agent("assistant", sub_agents=[agent("helper")])
if "COMPACT" in os.environ:
    every_other_turn = EventsCompactionConfig(compaction_interval=2, overlap_size=0)
    app = App(name="notes", root_agent=root_agent, events_compaction_config=every_other_turn)
