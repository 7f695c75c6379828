"""Describe a captured run: everything in its manifest but the entries."""

import os
import stat
from datetime import UTC, datetime

from manifests.base.findings import Finding, finding, waive, with_verdicts
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.directory.run import Run
from manifests.judge.rules import run_rule
from manifests.model.manifest import GENERIC, Header, Manifest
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
    inspection.findings += _logins_stored_before(run, agent, view)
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
        checks_skipped=bool(view.budget.skipped),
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


def _logins_stored_before(run: Run, agent: Agent, view: RunView) -> list[Finding]:
    """A run that was pushed before runsync knew its agent took its logins along."""
    last = run.state.intact_manifest()
    if last is None or last.header.agent != GENERIC or agent.name == GENERIC:
        return []
    files = {left.path.partition("#")[0] for left in view.left_out if left.reason == "login"}
    was_left_out = {left.path.partition("#")[0] for left in last.header.left_out}
    message = "is left out from now on, but earlier snapshots may hold its logins"
    stored = sorted(files & last.entries.keys() - was_left_out)
    return [finding("login-stored", message, path) for path in stored]


def _known_workdirs(last: Header | None, agent: Agent, view: RunView) -> dict[str, str]:
    """Carry working directories over: after a pull, transcripts still name the old ones."""
    known = last.workdirs if last and last.agent == agent.name else {}
    return {
        folder: cwd for folder, cwd in known.items() if folder == "." or view.has_folder(folder)
    }
