"""The stages of a pull work from any `Source`, with no repository behind it."""

from pathlib import Path

from manifests.agents import table
from manifests.base.progress import Meter
from manifests.capture.capture import CaptureRequest, capture
from manifests.directory.run import Run, RunOptions
from syncer.pull import stages
from syncer.pull.clearance import Clearance
from syncer.pull.placement import destination, place
from syncer.pull.target import target_for

ASIDE = "replaced/20250101T000000.0"


class FolderSource:
    def __init__(self, directory):
        self.url = self.as_typed = self.name = str(directory)
        self.warnings, self.damaged = [], {}
        with capture(Run(directory, RunOptions(), Meter(None)), CaptureRequest()) as captured:
            self.manifest = captured.manifest

    def files(self, entries, local):
        for entry in entries:
            yield entry, iter([Path(self.url, entry.path).read_bytes()])

    def size_without_holes(self, entries):
        return sum(entry.size for entry in entries)


def test_only_the_last_stage_changes_the_directory(tmp_path):
    origin, directory = tmp_path / "origin", tmp_path / "here"
    for folder in (origin, directory):
        folder.mkdir()
        (folder / "notes.txt").write_text(folder.name)
    source, run, recorded = FolderSource(origin), Run(directory, RunOptions(), Meter(None)), []
    agent = table.recorded(source.manifest.header.agent)
    to = destination(source.manifest.header, run.directory, run.options.path_map)
    placement = place(source.manifest, agent, to, as_is=False)

    with target_for(run, dry_run=False) as target:
        job = stages.Job(run, source, agent, placement, target, as_is=False, salvage=False)
        with stages.capture_local(job, {}) as local:
            plan = stages.plan(job, local, {}, Clearance())
            judged = stages.judge(job, stages.adapt(job, stages.stage(job, local, plan)))
            assert (directory / "notes.txt").read_text() == "here"
            outcome = stages.install(job, local, plan, judged, Path(ASIDE), recorded.append)
            assert (target.state.folder / ASIDE / "notes.txt").read_text() == "here"

    assert (directory / "notes.txt").read_text() == "origin"
    assert recorded == [outcome.manifest]
    assert outcome.manifest.entries == source.manifest.entries
