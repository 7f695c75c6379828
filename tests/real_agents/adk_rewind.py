"""Undo the last turn of an ADK session, which `adk run` cannot do: `AGENT SESSION`."""

import asyncio
import sys
from pathlib import Path

from google.adk.agents import Agent
from google.adk.artifacts.file_artifact_service import FileArtifactService
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService


async def main(folder, session_id):
    sessions = SqliteSessionService(str(folder / ".adk/session.db"))
    runner = Runner(
        app_name=folder.name,
        agent=Agent(name="assistant"),
        session_service=sessions,
        artifact_service=FileArtifactService(folder / ".adk/artifacts"),
    )
    names = {"user_id": "test_user", "session_id": session_id}
    session = await sessions.get_session(app_name=folder.name, **names)
    await runner.rewind_async(**names, rewind_before_invocation_id=session.events[-1].invocation_id)


asyncio.run(main(Path(sys.argv[1]), sys.argv[2]))
