"""Describe a captured run: everything in its manifest but the entries."""

import os
import stat
from datetime import UTC, datetime

from manifests.base.findings import waive, with_verdicts
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.directory.run import Run
from manifests.judge.rules import run_rule
from manifests.model.manifest import Header, Manifest
from manifests.system.machine import host_name


def make_header(
    run: Run,
    agent: Agent,
    view: RunView,
    inspection: Inspection,
    excludes: list[str],
    baseline: Manifest | None,
) -> Header:
    earlier = run.last_header.findings if run.last_header else []
    known_commits = run.last_header.commits if run.last_header else {}
    commits = run_rule(lambda: agent.commits(view, known_commits), inspection.findings)
    findings = waive(inspection.findings, run.options.accept, earlier)
    marks = inspection.marks
    if baseline and any(f.code == "history-rolled-back" and not f.accepted for f in findings):
        # Keep the baseline's marks. A loss in an older session only warns, so this manifest may
        # become the baseline, and lower marks would hide the loss from then on.
        marks = {
            name: max(now, baseline.header.marks.get(name, now)) for name, now in marks.items()
        }
    return Header(
        created=datetime.now(UTC),
        host=host_name(),
        os=os.uname().sysname,
        directory=str(run.directory),
        home=os.path.expanduser("~"),
        mode=stat.S_IMODE(run.directory.stat().st_mode),
        agent=agent.name,
        live=(view.change_seen or bool(view.lock_holders)) and agent.is_live(view),
        finished=inspection.finished,
        facts=inspection.facts,
        findings=findings,
        sessions=with_verdicts(inspection.sessions, findings),
        databases=view.databases,
        marks=marks,
        roots={root: str(location) for root, location in view.roots.items()},
        workdirs={**_known_workdirs(run.last_header, agent, view), **inspection.workdirs},
        commits=commits or {},
        moved=list(run.options.path_map.pairs),
        excludes=excludes,
        left_out=view.left_out,
    )


def _known_workdirs(last: Header | None, agent: Agent, view: RunView) -> dict[str, str]:
    """Carry working directories over: after a pull, transcripts still name the old ones."""
    known = last.workdirs if last and last.agent == agent.name else {}
    return {
        folder: cwd for folder, cwd in known.items() if folder == "." or view.has_folder(folder)
    }
