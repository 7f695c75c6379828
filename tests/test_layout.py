"""The source stays easy to enter and quick to start."""

import ast

import pytest

from tests.support.tools import PROJECT

PACKAGES = sorted(
    file.parent
    for name in ("manifests", "syncer", "runsync")
    for file in (PROJECT / name).rglob("__init__.py")
)


def test_no_folder_holds_more_than_14_modules():
    assert [folder for folder in PACKAGES if len(list(folder.glob("*.py"))) > 14] == []


@pytest.mark.parametrize("name", ["manifests", "syncer"])
def test_importing_a_package_runs_no_code(name):
    files = (PROJECT / name).rglob("__init__.py")
    assert [file for file in files if len(ast.parse(file.read_text()).body) > 1] == []
