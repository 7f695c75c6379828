"""Back up every agent's home, each as a run under this machine's name."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from manifests.agents import table
from manifests.base.errors import NotFoundError
from manifests.base.progress import Meter
from manifests.directory.run import RunOptions
from manifests.sessions.describe import has_shared_fault
from manifests.sessions.extracts import judge
from manifests.sessions.homes import AgentHome, on_this_machine
from manifests.system.machine import host_name
from syncer.many.backup import push_all
from syncer.many.fleet import RunsResult
from syncer.push.plan import PushRequest
from syncer.push.push import PushResult
from syncer.repository.remote import Remote

# A laptop gains and loses these as it changes networks.
_LOCAL_DOMAIN = r"\.(?:local|localdomain|lan|home)$"


def run_name(each: AgentHome, host: str, user_home: Path) -> str:
    """HOST/AGENT-[LABEL-]HASH. It depends on no other home, so it stays when others come and go."""
    folder = each.path.parent if each.path.name.startswith(".") else each.path
    label = "" if folder == user_home or folder.name in (each.agent, "agent") else folder.name
    parts = (each.agent, _plain(label), blake3(os.fsencode(each.path)).hexdigest(4))
    machine = _plain(re.sub(_LOCAL_DOMAIN, "", host.lower())) or "host"
    # Any folder called `log` or `packs` would look like a part of a stored run.
    return f"{machine}{'-host' * (machine in ('log', 'packs'))}/{'-'.join(filter(None, parts))}"


def _plain(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[:64].strip("-.")


def backup_homes(
    prefix: Remote, options: RunOptions, request: PushRequest, meter: Meter
) -> RunsResult[PushResult]:
    """`options.agent` selects one agent's homes."""
    agents: Sequence[str] = [table.named(options.agent).name] if options.agent else table.AGENTS
    homes = [each for each in on_this_machine() if each.agent in agents and not _is_unused(each)]
    if not homes:
        raise NotFoundError(
            "No agent has a session on this machine",
            "A scheduled job needs the agents' variables too, such as HOME and CODEX_HOME.",
        )
    named = {run_name(each, host_name(), Path.home().resolve()): each.path for each in homes}
    return push_all(named, {}, prefix, replace(options, agent=None), request, meter)


def _is_unused(each: AgentHome) -> bool:
    """An agent that was installed and never used would fail every backup as not resumable."""
    with suppress(Exception):  # the push then reports the cause
        if not os.listdir(each.path):
            return True
        if table.moves_sessions(each.agent) and not table.transfer(each.agent).versions(each.home):
            header = judge(each.agent, each.home).header
            return not header.sessions and not has_shared_fault(header)
    return False
