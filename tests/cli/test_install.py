"""Installed outside the checkout, runsync does its main job."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import tools
from tests.support.runs import query

SOURCES = ["runsync", "syncer", "manifests", "pyproject.toml", "README.md"]


def call(*command, **options):
    subprocess.run(command, check=True, env=tools._ENVIRONMENT, **options)


def as_wheel(source, folder):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source)
    return next(folder.glob("*.whl"))


def as_git_url(source, folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        call("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_moves_a_run(package, strix, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    source.mkdir()
    for name in SOURCES:
        copy = shutil.copytree if (tools.PROJECT / name).is_dir() else shutil.copy
        copy(tools.PROJECT / name, source / name)
    venv.create(environment)
    # Borrow the dependencies, to need no network. The checkout's own link there is not followed.
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "-q"]
    alone = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    call(*pip, *alone, package(source, tmp_path / "dist"))
    shutil.rmtree(source)

    def installed(program, *arguments):
        command = [environment / "bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)

    installed("runsync", "push", strix, "store")
    pull = "import runsync; assert runsync.pull('store', 'copy').resumable; print(runsync.__file__)"
    assert installed("python", "-c", pull).stdout.startswith(str(environment))
    assert query(tmp_path / "copy/.state/agents.db", "SELECT count(*) FROM agent_messages") == [
        (33,)
    ]


def test_the_demo():
    demo = subprocess.run(
        ["sh", tools.PROJECT / "examples/demo.sh", sys.executable], capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.count("Resumable: ") == 3
    assert "the session database is missing" in demo.stdout
