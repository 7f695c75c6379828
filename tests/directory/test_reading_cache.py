"""A verdict that uses what earlier captures read must equal one that reads everything."""

import os
import pickle
import random
import shutil
from importlib import import_module

import pytest

import runsync
from manifests.agents.kit import transcripts
from manifests.directory import reading_cache
from manifests.directory.state import State
from tests.support.runs import blocking
from tests.support.transcripts import become, edit_lines

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(params=["claude_code", "codex", "pi", "gemini"])
def sample(request, tmp_path, monkeypatch):
    monkeypatch.setattr(reading_cache, "_BOOKMARKED_FROM", 1)
    user = become(monkeypatch, tmp_path / "ann")
    return import_module(f"tests.agents.samples.{request.param}").make(user)


@pytest.fixture
def parsed(monkeypatch):
    """The lines that were parsed as JSON."""
    lines, decode = [], transcripts._DECODER.decode
    monkeypatch.setattr(transcripts._DECODER, "decode", lambda t: lines.append(t) or decode(t))
    return lines


def cache_files(run):
    return [*run.glob(".runsync/local/readings"), *run.glob(".runsync/local/bookmark-*")]


def verdict(result):
    return result.verdict, result.findings, result.sessions, result.facts


def garble(sample):
    edit_lines(sample.history, lambda lines: [b"x" + line[1:] for line in lines])


def next_version(rng, data, original):
    """Mostly what the agent would append next, whole or not, and sometimes damage."""
    lines, place = data.splitlines(keepends=True), rng.randrange(len(data) + 1)
    following = original.splitlines(keepends=True)[len(lines) :] or [rng.choice(lines or [b"\n"])]
    grown = data + b"".join(following[: rng.randint(1, 3)])
    damaged = [
        data + following[0][:-9],
        data + b"garbage\n",
        data[:place],
        grown[:place] + b"\xff" + grown[place + 1 :],
        data[:place] + b'"' + data[place + 1 :],
        b"".join(line for line in lines if rng.random() < 0.8) + following[0],
        original,
    ]
    return grown if rng.random() < 0.5 else rng.choice([data, *damaged])


def versions(rng, original):
    """The sample holds paths and times, so a seed does not fix which verdicts chance meets."""
    data = original.splitlines(keepends=True)[0]
    for _ in range(30):
        yield (data := next_version(rng, data, original))
    yield original
    yield b"".join(b"x" + line[1:] for line in original.splitlines(keepends=True))


def test_the_verdict_is_the_same_with_and_without_the_cache(sample, monkeypatch):
    monkeypatch.setattr(reading_cache, "_LARGEST_SAVED_WHILE_GROWING", 600)
    rng, original, seen = random.Random(sample.run.name), sample.history.read_bytes(), set()
    for data in versions(random.Random(1), original):
        sample.history.write_bytes(data)
        if rng.random() < 0.15 and (files := cache_files(sample.run)):
            saved = (file := rng.choice(sorted(files))).read_bytes()
            place = rng.randrange(len(saved) + 1)
            file.write_bytes(saved[:place] + rng.choice([b"", b"\1" + saved[place + 1 :]]))
        with monkeypatch.context() as patch:
            patch.setattr(reading_cache, "ReadingCache", lambda *_, **__: reading_cache.Readings())
            afresh = runsync.manifest(sample.run, dry_run=True)
        assert verdict(runsync.manifest(sample.run)) == verdict(afresh)
        seen.add(afresh.verdict)
    assert {"resumable", "not-resumable"} <= seen


def test_a_push_parses_only_what_was_appended(sample, tmp_path, parsed):
    *start, last = sample.history.read_bytes().splitlines(keepends=True)
    sample.history.write_bytes(b"".join(start))
    runsync.push(sample.run, tmp_path / "store")
    before = {file: (file.stat().st_ino, file.read_bytes()) for file in cache_files(sample.run)}
    parsed.clear()
    assert runsync.push(sample.run).outcome == "unchanged"
    assert parsed == []

    with sample.history.open("ab") as transcript:
        transcript.write(last)
    assert runsync.push(sample.run).resumable
    assert last.decode() in parsed
    assert len(parsed) <= 2  # Pi's header is parsed for its id
    for file, (inode, data) in before.items():
        is_appended_to = file.stat().st_ino == inode and file.read_bytes().startswith(data)
        assert is_appended_to or file.name != "readings"


@pytest.fixture
def misled(sample, tmp_path, monkeypatch):
    """A damaged run whose cache calls it sound, as one that other rules had made might."""
    sound, lines = sample.history.read_bytes(), reading_cache.RunView.lines
    garble(sample)

    def sound_lines(view, path, **options):
        is_history = view.location(path) == sample.history
        return iter(sound.splitlines(keepends=True)) if is_history else lines(view, path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(reading_cache.RunView, "lines", sound_lines)
        runsync.push(sample.run, tmp_path / "store")
    assert runsync.push(sample.run, dry_run=True).resumable
    return sample


def test_only_the_same_rules_in_the_same_place_use_a_cache(misled, tmp_path, monkeypatch):
    assert blocking(runsync.verify(misled.run))
    assert blocking(runsync.check(misled.run))
    with pytest.raises(runsync.NotResumableError):
        runsync.pull(tmp_path / "store", misled.run)
    with monkeypatch.context() as patch:
        patch.setattr(reading_cache, "_rules_version", lambda: b"newer")
        assert blocking(runsync.push(misled.run, dry_run=True))

    shutil.copytree(misled.run.rename(tmp_path / "original"), misled.run)
    assert blocking(runsync.push(misled.run, tmp_path / "store", dry_run=True))


def test_a_cache_with_the_right_seal_cannot_run_code(sample, tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "made",)

    runsync.manifest(sample.run)
    record = reading_cache.ReadingCache(State(sample.run), writing=True)._record(Command())
    assert pickle.dumps(Command(), pickle.HIGHEST_PROTOCOL) in record
    for file in cache_files(sample.run):
        file.write_bytes(b"".join(record))
    assert runsync.manifest(sample.run).resumable
    assert not (tmp_path / "made").exists()


def test_the_bookmark_of_a_deleted_transcript_goes(sample):
    runsync.manifest(sample.run)
    before = len(cache_files(sample.run))
    sample.history.unlink()
    runsync.manifest(sample.run)
    assert 0 < len(cache_files(sample.run)) < before
