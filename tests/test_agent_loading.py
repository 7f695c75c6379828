"""Start-up: a command loads the rules of its own agent and no other's."""

import subprocess
import sys

import pytest

from manifests.agents import registry

_ALWAYS = {"base", "registry", "signs"}


def agents_loaded_by(call):
    code = "import runsync, runsync._isolation, sys; runsync._isolation.declare_own_process(); "
    code += f"runsync.{call}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return {m.split(".")[2] for m in modules if m.startswith("manifests.agents.")} - _ALWAYS


def test_checking_a_strix_run_loads_its_rules_and_the_sdk_that_it_uses(strix):
    assert agents_loaded_by(f"check({str(strix)!r})") == {"strix", "sdk"}


def test_pushing_a_generic_run_loads_none(run, store):
    assert agents_loaded_by(f"push({str(run)!r}, {str(store)!r})") == set()


@pytest.mark.parametrize("name", registry.AGENTS)
def test_each_name_leads_to_its_rules(name):
    assert registry.named(name).name == name
