"""An OpenAI Agents SDK conversation that resumes on whichever machine starts it.

python openai_agents_chat.py laptop/chat s3://bucket/runs/chat "My name is Ada."
python openai_agents_chat.py server/chat s3://bucket/runs/chat "What is my name?"
"""

import asyncio
import sys
from contextlib import closing
from pathlib import Path

from agents import Agent, Runner, SQLiteSession

import runsync


async def chat(directory, url, prompts, model=None):
    agent = Agent(name="Assistant", instructions="Answer briefly.", model=model)
    # Enter before the database is opened: this pulls the newest snapshot and checks it.
    async with runsync.run(directory, url, every=None) as job:
        print("Resuming" if job.resumed else "Starting")
        directory.mkdir(parents=True, exist_ok=True)
        with closing(SQLiteSession("chat", directory / "sessions.db")) as session:
            for prompt in prompts:
                print((await Runner.run(agent, prompt, session=session)).final_output)
                checkpoint = await job.acheckpoint()
                if checkpoint.error:
                    print(f"Not saved yet: {checkpoint.error.message}", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(chat(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
