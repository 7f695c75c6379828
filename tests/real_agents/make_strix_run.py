# /// script
# requires-python = ">=3.12"
# dependencies = ["strix-agent==1.8.0", "openai-agents==0.19.4"]
# ///
"""Make BASE/strix_runs/NAME by calling Strix's own persistence code.

No scan, sandbox or model is started. Strix writes every file; only the
conversation text is made up. Stdout is one JSON event per line.

  (default)   stopped as by Ctrl-C: status "interrupted", no -wal
  --complete  finished: status "completed", final report written
  --crash     SIGKILLs itself (exit 137): status "running", later turns only in -wal
  --live      writes until killed; a "commit" line follows each returned commit
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest import mock

TARGET = "https://app.example.com"
INSTRUCTION = "Sign in as demo@example.com with password EXAMPLE-NOT-A-SECRET."


def isolate(home):
    """Before importing Strix: no user config, no telemetry, no connections."""
    kept = {k: os.environ[k] for k in ("PATH", "TMPDIR") if k in os.environ}
    os.environ.clear()
    os.environ.update(
        kept,
        HOME=home,
        STRIX_TELEMETRY="0",
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_MODE="PRODUCTION",  # otherwise litellm loads a .env file
    )

    def no_network(event, _args):
        if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
            raise OSError("network use is switched off in this script")

    sys.addaudithook(no_network)


def emit(event, **fields):
    print(json.dumps({"event": event, **fields}), flush=True)


def ok(result):
    if not result["success"]:
        raise RuntimeError(result)


async def make(opt):
    from agents.tool_context import ToolContext
    from agents.usage import Usage
    from strix.config import load_settings
    from strix.core import inputs, paths, sessions
    from strix.core.agents import AgentCoordinator
    from strix.interface import cli_args, scan_setup
    from strix.report.state import ReportState
    from strix.telemetry.logging import set_scan_id, setup_scan_logging
    from strix.tools.coverage import tools as coverage
    from strix.tools.notes import tools as notes
    from strix.tools.test_objects import tools as objects
    from strix.tools.threat_model import tools as threats
    from strix.tools.todo import tools as todos

    if load_settings().telemetry.enabled:
        sys.exit("Strix telemetry is still on; not continuing")
    rng = random.Random(opt.seed)

    sys.argv = ["strix", "-n", "-t", TARGET, "--instruction", INSTRUCTION, "--scope-mode", "full"]
    if opt.source:
        sys.argv += ["-t", str(opt.source)]
    if opt.repo:
        sys.argv += ["-t", opt.repo.as_uri()]
    args = cli_args.parse_arguments()
    with mock.patch.object(scan_setup, "generate_run_name", return_value=opt.name):
        scan_setup.prepare_run(args)
    config = {
        "targets": args.targets_info,
        "user_instructions": args.instruction,
        "non_interactive": True,
        **{k: getattr(args, k) for k in ("scan_mode", "scope_mode", "diff_scope", "local_sources")},
    }
    report = ReportState(opt.name)
    report.hydrate_from_run_dir()
    report.set_scan_config(config)
    report.save_run_data()

    run_dir = paths.run_dir_for(opt.name)
    state = paths.runtime_state_dir(run_dir)
    db = state / "agents.db"
    setup_scan_logging(run_dir)
    set_scan_id(opt.name)
    notes.hydrate_notes_from_disk(state)
    todos.hydrate_todos_from_disk(state)
    coverage.hydrate_coverage_from_disk(state)
    objects.hydrate_test_objects_from_disk(state)
    threats.hydrate_threat_models_from_disk(state)
    graph = AgentCoordinator()
    graph.set_snapshot_path(state / "agents.json")
    opened, counts = {}, {}

    def acknowledge(aid, added):
        counts[aid] = counts.get(aid, 0) + added
        if opt.live:
            emit("commit", agent=aid, items=counts[aid])

    async def spawn(parent):
        aid, n = f"{rng.getrandbits(32):08x}", len(opened)
        name = f"Worker {n}" if parent else "Root Agent"
        task = first = f"Review {TARGET}/area{n}" if parent else inputs.build_root_task(config)
        if parent:
            first = inputs.child_initial_input(
                name=name, child_id=aid, parent_id=parent, task=task, parent_history=[]
            )
        await graph.register(aid, name, parent, task=task)  # Strix's order: graph, then rows
        opened[aid] = sessions.open_agent_session(aid, db)
        await graph.attach_runtime(aid, session=opened[aid])
        await sessions.seed_initial_input(opened[aid], first)
        acknowledge(aid, 1)
        ok(notes._create_note_impl(f"Area {n}", f"Notes on {task}", agent_id=aid, agent_name=name))
        raw = json.dumps({"todos": json.dumps([{"title": f"Map area {n}"}, {"title": "Write up"}])})
        ctx = ToolContext(
            {"agent_id": aid}, tool_name="create_todo", tool_call_id="t", tool_arguments=raw
        )
        ok(json.loads(await todos.create_todo.on_invoke_tool(ctx, raw)))
        ok(
            coverage._record_impl(
                surface=f"/area{n}",
                risk_area="headers",
                outcome="no_issue_found",
                evidence="",
                agent_id=aid,
                agent_name=name,
            )
        )
        await remember_calls(aid, "create_note", "create_todo", "record_coverage")
        return aid

    async def remember_calls(aid, *tools):
        for tool in tools if opt.store_calls else ():
            call = {"call_id": f"call_{aid}_{tool}"}
            asked = {"type": "function_call", "name": tool, "arguments": "{}"}
            answered = {"type": "function_call_output", "output": '{"success": true}'}
            await opened[aid].add_items([asked | call, answered | call])
            acknowledge(aid, 2)

    async def turn(aid):
        usage = Usage(requests=1, input_tokens=1000, output_tokens=100, total_tokens=1100)
        report.record_observed_llm_cost(0.01)
        report.record_sdk_usage(
            agent_id=aid, usage=usage, agent_name=graph.names[aid], model="example-model"
        )
        call = f"call_{aid}_{counts[aid]}"
        await opened[aid].add_items(
            [
                {
                    "type": "function_call",
                    "call_id": call,
                    "name": "think",
                    "arguments": json.dumps({"thought": f"step {counts[aid]}"}),
                },
                {
                    "type": "function_call_output",
                    "call_id": call,
                    "output": rng.randbytes(opt.item_bytes // 2).hex(),
                },
            ]
        )
        acknowledge(aid, 2)

    def pause():
        if opt.pause:
            os.kill(os.getpid(), signal.SIGSTOP)

    def hold_wal():
        # Strix 1.8 closes its connection after each operation, which folds the WAL
        # into the main file. One other open connection is enough to stop that.
        reader = sqlite3.connect(f"{db.as_uri()}?mode=ro", uri=True)
        reader.execute("SELECT count(*) FROM agent_messages").fetchall()
        return reader

    root = await spawn(None)
    objects.register("user-1001@example.com", "account", "agent", root, agent_name="Root Agent")
    model = "".join(f"# {s}\n{'Placeholder text. ' * 8}\n" for s in threats._REQUIRED_SECTIONS)
    ok(threats._save_impl(TARGET, model, "Root Agent"))
    await remember_calls(root, "register_test_object", "save_threat_model")
    for _ in range(opt.agents - 2):
        await spawn(root)
    for _ in range(opt.turns // 2):
        for aid in opened:
            await turn(aid)
    if opt.compact:
        await sessions.replace_session_items(opened[root], await opened[root].get_items())
    reader = hold_wal() if opt.crash or opt.hold_wal else None
    pause()
    if opt.agents > 1:
        await spawn(root)  # with --crash, this agent's rows exist only in the WAL
    for _ in range(opt.turns - opt.turns // 2):
        for aid in opened:
            await turn(aid)
    for n in range(opt.findings):
        if n:
            pause()
        report.add_vulnerability_report(
            f"Missing header on /area{n}",
            "low",
            target=TARGET,
            description="Placeholder finding.",
            agent_id=root,
        )
    if opt.agents > 2:
        done = list(opened)[1]
        await graph.set_status(done, "completed")
        await graph.send(
            root, {"from": done, "content": "Area 1 reviewed."}
        )  # stays in the mailbox

    emit("ready", run_dir=str(run_dir), pid=os.getpid(), items=counts)
    if opt.crash:
        os.kill(os.getpid(), signal.SIGKILL)
    for step in itertools.count(1) if opt.live else ():
        aid = rng.choice([a for a in opened if graph.statuses[a] == "running"])
        await graph.mark_running(aid)
        await turn(aid)
        if opt.spawn_every and step % opt.spawn_every == 0:
            await spawn(root)
        if opt.rewrite_every and step % opt.rewrite_every == 0:
            await sessions.replace_session_items(opened[aid], await opened[aid].get_items())
        await asyncio.sleep(opt.interval)
    if opt.complete:
        counts[root] += (await graph.consume_pending(root))[0]
        report.update_scan_final_fields("Summary.", "Method.", "Analysis.", "Advice.")
        for aid in reversed(opened):
            await graph.set_status(aid, "completed")
    report.cleanup(status="interrupted")  # Strix keeps "completed" if already set
    if reader:
        reader.close()
    for session in opened.values():
        session.close()
    emit("done", items=counts)


def main():
    def absolute(text):
        return Path(text).resolve()

    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("base", type=absolute, help="directory that will hold strix_runs/")
    p.add_argument("--name", default="app-example-com_0001")
    p.add_argument("--agents", type=int, default=3, help="root included")
    p.add_argument(
        "--turns",
        type=int,
        default=6,
        help="per agent, two items each; the last agent joins halfway",
    )
    p.add_argument("--item-bytes", type=int, default=400, help="size of each tool output")
    p.add_argument("--findings", type=int, default=2)
    p.add_argument(
        "--seed", type=int, default=1, help="fixes agent ids and outputs, not times or note ids"
    )
    p.add_argument("--source", type=absolute, help="local directory to add as a code target")
    p.add_argument(
        "--repo", type=absolute, help="local repository named *.git; Strix clones it under TMPDIR"
    )
    mode = p.add_mutually_exclusive_group()
    for flag in ("--complete", "--crash", "--live"):
        mode.add_argument(flag, action="store_true")
    p.add_argument("--interval", type=float, default=0.02, help="--live: seconds between turns")
    p.add_argument(
        "--hold-wal",
        action="store_true",
        help="keep a read-only connection open from halfway, so the WAL persists",
    )
    p.add_argument(
        "--spawn-every", type=int, default=0, metavar="N", help="--live: add an agent every N turns"
    )
    p.add_argument(
        "--rewrite-every",
        type=int,
        default=0,
        metavar="N",
        help="--live: clear and refill one session every N turns, as compaction does",
    )
    p.add_argument("--compact", action="store_true", help="rewrite the root's history halfway")
    p.add_argument("--store-calls", action="store_true", help="keep the calls that fill the stores")
    p.add_argument("--pause", action="store_true", help="SIGSTOP halfway and between findings")
    opt = p.parse_args()
    if (opt.base / "strix_runs" / opt.name).exists():
        p.error(f"run {opt.name} already exists under {opt.base}")
    opt.base.mkdir(parents=True, exist_ok=True)
    os.chdir(opt.base)
    # Never created unless Strix writes to it, so a SIGKILL leaves nothing behind.
    isolate(os.path.join(tempfile.gettempdir(), f"strix-home-{os.urandom(8).hex()}"))
    asyncio.run(make(opt))


if __name__ == "__main__":
    main()
