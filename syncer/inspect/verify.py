"""Verify a stored snapshot: every byte against its manifest, and the rules on those bytes."""

from collections import deque
from contextlib import closing
from pathlib import Path

from manifests.agents import table
from manifests.base.errors import NotResumableError
from manifests.base.findings import Finding
from manifests.base.progress import Meter
from manifests.contract.agent import Agent
from manifests.directory.run import RunOptions
from manifests.judge.rejudge import database_states, origin_view, rejudged
from manifests.judge.rules import unmet_expectations
from manifests.local import VerifyResult
from manifests.model.manifest import Entry, Header, Manifest
from manifests.model.report import report_fields
from manifests.sqlite.health import examine
from manifests.system.scratch import Scratch
from syncer.format.chunk_map import files_in_packs
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import Index, read_manifest
from syncer.repository.assembly import Assembly
from syncer.repository.confirm import find_packs
from syncer.repository.history import At, with_snapshot
from syncer.repository.remote import Remote
from syncer.repository.repository import Repository


def verify_stored(
    remote: Remote,
    at: At | None,
    agent: Agent | None,
    options: RunOptions,
    meter: Meter,
    *,
    quick: bool,
) -> VerifyResult:
    def verify(repository: Repository, snapshot: Snapshot) -> VerifyResult:
        reader = repository.pack_reader(options.threads)
        manifest, index = read_manifest(snapshot, reader.read)
        header = manifest.header
        if quick:
            damage = _absent_packs(repository, manifest, index)
        else:
            assembly = Assembly(index.contents, reader, meter)
            meter.start("Verifying", manifest.size)
            rules = agent or table.recorded(header.agent)
            header = _read_and_judge(manifest, assembly, rules, options)
            damage = list(assembly.damaged.values())
        more = damage or repository.scrub_damage(snapshot)
        more += [*unmet_expectations(header, options.expect), *repository.unencrypted_warning()]
        more += repository.record_damage() if at is None else []
        judged = Manifest(header, manifest.entries)
        report = report_fields(judged, more, accept=options.accept, session=options.session)
        if report["verdict"] != "resumable" and repository.refreshed().has_pruned(snapshot):
            raise NotResumableError("pruned meanwhile")  # `with_snapshot` then chooses again
        return VerifyResult(
            **report, url=remote.url, snapshot=snapshot.number, snapshot_id=snapshot.id, quick=quick
        )

    return with_snapshot(remote, at, verify)


def _absent_packs(repository: Repository, manifest: Manifest, index: Index) -> list[Finding]:
    packs = index.contents.packs
    found = find_packs(repository.store, packs.keys(), repository.head.number)
    bad = {
        name: "of the wrong size" if name in found else "missing"
        for name in packs
        if name not in found or found[name].size != packs[name].size
    }
    return files_in_packs(manifest, index.contents, bad)


def _read_and_judge(
    manifest: Manifest, assembly: Assembly, agent: Agent, options: RunOptions
) -> Header:
    """Keeps on disk only the files that rules usually read, and fetches others on demand."""
    header, entries = manifest.header, manifest.entries
    with Scratch() as scratch:
        kept: dict[str, Path] = {}

        def fetch(wanted: list[Entry], *, keep_all: bool) -> None:
            for entry, data in assembly.files(wanted):
                if keep_all or entry.kind == "database" or entry.path.endswith((".json", ".jsonl")):
                    kept[entry.path] = scratch.new_file(entry.size)
                    with kept[entry.path].open("wb") as file:
                        file.writelines(data)
                else:
                    deque(data, maxlen=0)

        def source(entry: Entry) -> Path:
            if entry.path not in kept:
                fetch([entry], keep_all=True)
            return kept[entry.path]

        fetch([entry for entry in entries.values() if entry.has_bytes], keep_all=False)
        if assembly.damaged:
            return header
        examined = {
            path: examine(kept[path], path, deep=options.deep)
            for path, entry in entries.items()
            if entry.kind == "database"
        }
        databases = database_states(header, entries, examined)
        with closing(origin_view(header, entries, source, databases)) as view:
            return rejudged(header, agent, view, options.accept)
