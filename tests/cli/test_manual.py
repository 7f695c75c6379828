"""The manual's commands and programs work as printed, and its generated parts are current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import runsync
from docs import reference
from docs.blocks import filled
from tests.support.runs import small_run, strix_run, tree
from tests.support.tools import PROJECT
from tests.support.transcripts import NEWER, Home, become

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (PROJECT / page).read_text(), re.M | re.S)


def shell(script, folder, program="sh"):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(
        [program, "-ec", script],
        cwd=folder,
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def as_pattern(shown):
    """`...` stands for any lines. Sizes on the wire, ages and hosts vary."""
    pattern = re.escape(shown).replace(re.escape("  ...\n"), r"(?:.*\n)+")
    pattern = re.sub(r"[\d\\.]+(?=\\ kB\\ (sent|received))", lambda _: r"[\d.]+", pattern)
    return pattern.replace(re.escape("1 s ago on laptop"), ".+")


def test_the_readmes_first_example(tmp_path, monkeypatch):
    (tmp_path / "server/src/app").mkdir(parents=True)
    laptop = Home.make("codex", become(monkeypatch, tmp_path / "laptop"), "src/app")
    laptop.newer.write_text(laptop.newer.read_text().replace("hello", "Fix the login bug"))
    example = code_blocks("README.md", "console")[0].replace("9c41e07b", NEWER[-8:])
    example = example.replace("ssh server", f"HOME={tmp_path}/server")
    example = re.sub(r"2h  |84kB", "... ", example).replace("/home/me", f"{tmp_path}/server")
    for step in example.split("laptop$ ")[1:]:
        line, *shown = step.splitlines()
        printed = " ".join(shell(line, tmp_path).stdout.split())
        for each in shown:
            assert re.search(re.escape(" ".join(each.split())).replace(r"\." * 3, ".+"), printed)


def test_the_readme_prints_what_it_shows(s3_url, tmp_path):
    strix_run(tmp_path)
    session = "".join(code_blocks("README.md", "console")[1:])
    session = session.replace("s3://bucket", s3_url).replace("/home/me", str(tmp_path))
    codes = []
    for step in re.split(r"^\$ ", session, flags=re.M)[1:]:
        line, _, shown = step.partition("\n")
        done = shell(line, tmp_path)
        assert re.fullmatch(as_pattern(shown), done.stdout + done.stderr), done
        codes.append(done.returncode)
    assert codes == [0, 0, 0, 1]


def test_the_readmes_table_of_commands(s3_url, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNSYNC_PASSWORD", "a few plain words")
    run = strix_run(tmp_path)
    section = (PROJECT / "README.md").read_text().partition("## More than")[2].partition("\n## ")[0]
    lines = re.findall(r"`(runsync .+?)`", section)
    meanings = {"DIR": run, "COPY": run, "URL": "store", "s3://bucket": s3_url, "agent": "true"}
    words = rf"\b(?:{'|'.join(meanings)})\b"
    assert len(lines) == 6
    for line in lines:
        done = shell(re.sub(words, lambda m: str(meanings[m[0]]), line), tmp_path)
        assert done.returncode == 0, done


def test_the_api_pages_programs(s3_url, tmp_path, monkeypatch):
    home = Home.make("pi", become(monkeypatch, tmp_path / "laptop"), "src/app")
    home.newer.write_text(home.newer.read_text().replace("hello", "Fix the login bug"))
    strix_run(tmp_path).rename(tmp_path / "strix_runs/scan1")
    moving, single, inside = (
        [sys.executable, "-c", program.replace("s3://bucket", s3_url)]
        for program in code_blocks("docs/api.md", "python")
    )

    def output(command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    assert re.fullmatch(r"1 resumable \d+\ncd .* && strix --resume=scan1\n", output(moving))
    assert output(single).startswith("unchanged [] cd ")
    assert output(inside) == "Starting\n"
    (tmp_path / "job1").rename(tmp_path / "lost")
    assert output(inside) == "Resuming\n"
    assert (tmp_path / "job1/steps.log").read_text().split() == list("012012")


def test_moving_a_run_to_a_new_password(s3_url, tmp_path):
    for name in ("old-password", "new-password"):
        (tmp_path / name).write_text(f"the {name}\n")
    old, new = (runsync.StoreOptions(password=f"the {age}-password") for age in ("old", "new"))
    runsync.push(
        run := small_run(tmp_path / "run"), f"{s3_url}/runs/scan1", encrypt=True, store=old
    )
    done = shell(code_blocks("docs/backup.md", "sh")[-1].replace("s3://bucket", s3_url), tmp_path)
    assert done.returncode == 0, done
    runsync.pull(f"{s3_url}/new-runs/scan1", tmp_path / "copy", store=new)
    assert tree(tmp_path / "copy") == tree(run)
    with pytest.raises(runsync.NotFoundError):
        runsync.log(f"{s3_url}/runs/scan1", store=old)


@pytest.mark.parametrize(("words", "offered"), [("pu", "pull push"), ("pull --fa", "--fallback")])
def test_shell_completion(words, offered, tmp_path):
    position = len(words.split())
    asking = f"COMP_WORDS='runsync {words}' COMP_CWORD={position} _RUNSYNC_COMPLETE=bash_complete"
    answers = shell(f"{asking} runsync", tmp_path).stdout.split()
    assert sorted(answer.removeprefix("plain,") for answer in answers) == offered.split()


def test_the_generated_parts_are_current():
    for page, name, text in reference.blocks():
        assert filled(page, name, text) == page.read_text(), "run: python -m docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.+)", file.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
