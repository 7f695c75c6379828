"""A stand-in for your own agent, which rules.toml describes: agent.py RUN [STEPS]"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path


def start(run: Path, notes: Path) -> None:
    (run / "state").mkdir(parents=True)
    (run / "task.json").write_text(json.dumps({"task": "count"}))
    (run / "api-key").write_text("not-a-real-key\n")
    shutil.copyfile(__file__, run / "agent.py")
    notes.parent.mkdir(exist_ok=True)
    notes.write_text("Count from 1.\n")


def work(run: Path, steps: int) -> None:
    with closing(sqlite3.connect(run / "state/steps.db")) as database:
        database.execute("CREATE TABLE IF NOT EXISTS steps (number INTEGER PRIMARY KEY)")
        for _ in range(steps):
            with database:
                number = database.execute("INSERT INTO steps DEFAULT VALUES").lastrowid
            with (run / "events.jsonl").open("a") as events:
                print(json.dumps({"step": number}), file=events)
            print(f"step {number}")


if __name__ == "__main__":
    run, notes = Path(sys.argv[1]), Path.home() / ".own-agent/notes.md"
    if not run.exists():
        start(run, notes)
    print(notes.read_text().strip())
    work(run, int(sys.argv[2]) if sys.argv[2:] else 1)
