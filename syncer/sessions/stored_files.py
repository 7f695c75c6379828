"""Put a snapshot's files in a scratch folder, unadapted, so that its sessions can be read."""

import os
from dataclasses import replace
from pathlib import Path

from manifests.base.progress import Meter
from manifests.base.text import command
from manifests.base.workers import usable_cores
from manifests.contract.transfer import Home
from manifests.model.manifest import Entry
from manifests.model.paths import split_root
from manifests.sessions.homes import own_folder
from manifests.system.disk import remove_tree
from manifests.system.machine import PathMap
from manifests.system.scratch import Scratch
from syncer.format.records import Snapshot
from syncer.format.stored_manifest import DamagedSnapshotError, read_manifest
from syncer.pull.staging import Staging
from syncer.repository.assembly import Assembly
from syncer.repository.repository import Repository


class Unpacker:
    """Each snapshot replaces the one before, and only the files that differ are downloaded."""

    def __init__(self, scratch: Scratch, meter: Meter) -> None:
        self._scratch, self._meter = scratch, meter
        self._tree: Path | None = None
        self._held: dict[str, Entry] = {}

    def unpack(self, repository: Repository, snapshot: Snapshot) -> Home:
        reader = repository.pack_reader(usable_cores())
        manifest, index = read_manifest(snapshot, reader.read)
        header, assembly = manifest.header, Assembly(index.contents, reader, self._meter)
        origin = Path(PathMap.of((new, old) for old, new in header.moved)(header.directory))
        # Some rules go by the folder's name.
        is_usable = origin.name not in ("", "..") and "\0" not in origin.name
        tree = self._scratch.new_file().resolve() / (origin.name if is_usable else "home")
        tree.mkdir(0o700, parents=True)
        files = {p: e for p, e in manifest.entries.items() if e.has_bytes and not split_root(p)[0]}
        self._keep_unchanged(files, tree)
        missing = [entry for path, entry in files.items() if path not in self._held]
        self._meter.start("Downloading", sum(entry.size for entry in missing))
        staging = Staging(tree, tree)
        for entry, data in assembly.files(missing):
            staging.write(entry, data)
            if entry.path not in assembly.damaged:
                self._held[entry.path] = entry
        for path, entry in manifest.entries.items():
            # A link from an untrusted store could lead a reader to any file here. It is kept as a
            # broken one, so that the rules still notice if it stands for a part of a session.
            if entry.kind == "link" and not split_root(path)[0]:
                staging.link(replace(entry, target=f"{os.devnull}/link"))
        if assembly.damaged:
            salvage = command(
                "runsync", "pull", repository.store.as_typed, "DIR", "--at", snapshot.number
            )
            raise DamagedSnapshotError(
                f"Snapshot {snapshot.number} of {repository.url} is damaged",
                f"Choose another with --at, or take what is intact with {salvage} --salvage",
                list(assembly.damaged.values()),
            )
        own = own_folder(header.agent, tree)
        return Home(tree / own, origin / own)

    def _keep_unchanged(self, files: dict[str, Entry], tree: Path) -> None:
        self._held = {path: entry for path, entry in self._held.items() if files.get(path) == entry}
        if self._tree is not None:
            for path in self._held:
                (tree / path).parent.mkdir(parents=True, exist_ok=True)
                os.rename(self._tree / path, tree / path)
            remove_tree(self._tree)
        self._tree = tree
