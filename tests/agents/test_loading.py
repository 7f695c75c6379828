"""Start-up: a command loads the rules of its own agent and no other's."""

import subprocess
import sys

import pytest

from manifests.agents import table

_ALWAYS = {"kit", "table"}


def agents_loaded_by(call):
    code = "import runsync, sys, runsync._process.isolation as i; i.declare_own_process(); "
    code += f"runsync.{call}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = [m.split(".")[2:] for m in modules if m.startswith("manifests.agents.")]
    return {folder for folder, *module in parts if module not in ([], ["detect"])} - _ALWAYS


def test_checking_a_strix_run_loads_only_its_rules(strix):
    assert agents_loaded_by(f"check({str(strix)!r})") == {"strix"}


def test_pushing_a_generic_run_loads_none(run, store):
    assert agents_loaded_by(f"push({str(run)!r}, {str(store)!r})") == set()


@pytest.mark.parametrize("name", table.AGENTS)
def test_each_name_leads_to_its_rules(name):
    assert table.named(name).name == name
