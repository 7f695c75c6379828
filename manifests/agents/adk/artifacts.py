"""Check the artifacts that a session's events name. Each is in `NAME/versions/N/`."""

import codecs
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from blake3 import blake3

from manifests.agents.adk.store import Key, Stored
from manifests.agents.kit.json_values import as_dict
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest

_METADATA = "metadata.json"
_USER_PREFIX = "user:"
# Releases before the `apps` folder kept each user directly below the root.
_USER_FOLDER = re.compile(r"(?:.*/)?(?:apps/(?P<app>[^/]+)|artifacts)/users/(?P<user>[^/]+)")
_IN_VERSION = re.compile(r"(?:.*/)?users/[^/]+/(?:sessions/[^/]+/)?artifacts/.+/versions/\d+/[^/]+")
_ELSEWHERE = "Copy them from the source. If they are kept elsewhere, pass --accept file-missing."


def is_in_version(path: str) -> bool:
    return "/versions/" in path and _IN_VERSION.fullmatch(path) is not None


class Artifacts:
    def __init__(self, view: RunView) -> None:
        self._view = view
        self._users: dict[tuple[str | None, str], list[str]] = {}
        for path in filter(view.has_folder, view.entries):
            if "users/" in path and (found := _USER_FOLDER.fullmatch(path)):
                self._users.setdefault((found["app"], found["user"]), []).append(path)

    def check(self, session: Stored, *, are_local: bool) -> Iterator[Finding]:
        """`are_local`: the session's artifacts belong in the run, even if it has none at all."""
        key, view = session.key, self._view
        for name, version in session.history.artifacts.items():
            folders = list(self._places(key, name))
            kept = [folder for _, folder in folders if view.has_folder(f"{folder}/versions")]
            if kept:
                yield from self._check_versions(kept[0], version, session)
            elif emptied := [folder for scope, folder in folders if view.has_folder(scope)]:
                # `delete_artifact` writes no event, and leaves the folder that held the artifact.
                message = "the artifact is gone; the application may have deleted it"
                yield finding("file-missing", message, emptied[0], severity="warns")
            else:
                message = "the artifacts that the session saved are not in this directory"
                lost = finding("file-missing", message, key.path, remedy=_ELSEWHERE)
                yield lost if are_local or folders else lost.as_warning()

    def folders_of(self, key: Key) -> list[str]:
        """The user's folders, the one nearest to the database first."""
        found = [f for app in (key.app, None) for f in self._users.get((app, key.user), [])]
        return sorted(found, key=lambda folder: -len(posixpath.commonpath([folder, key.path])))

    def _places(self, key: Key, name: str) -> Iterator[tuple[str, str]]:
        below = "artifacts" if name.startswith(_USER_PREFIX) else f"sessions/{key.id}/artifacts"
        relative = posixpath.normpath(name.removeprefix(_USER_PREFIX).strip().replace("\\", "/"))
        for user in self.folders_of(key):
            yield f"{user}/{below}", f"{user}/{below}/{'artifact' if relative == '.' else relative}"

    def _check_versions(self, folder: str, last: int, session: Stored) -> Iterator[Finding]:
        view, name = self._view, posixpath.basename(folder)
        payload = f"{folder}/versions/{last}/{name}"
        is_shared = f"/sessions/{session.key.id}/artifacts/" not in folder
        if not view.has_file(payload):
            yield finding(
                "file-missing", "the artifact is missing, so ADK would load none", payload
            )
            return
        metadata = self._metadata(folder, last)
        if not metadata.get("mimeType") and not self._is_text(payload):
            message = "is not text and has no type in its metadata, so ADK would load none"
            yield finding("history-damaged", message, payload)
        elif not metadata:
            message = "the artifact's metadata is missing or unreadable"
            yield finding("file-missing", message, payload, severity="warns")
        earlier = (f"{folder}/versions/{number}/{name}" for number in range(last))
        if lost := next((path for path in earlier if not view.has_file(path)), None):
            message = "an earlier version of the artifact is missing"
            yield finding("file-missing", message, lost, severity="warns")
        # In mid-turn, a kill can come between saving an artifact and saving its event.
        saved = self._metadata(folder, last + 1).get("createTime")
        is_later = isinstance(saved, int | float) and saved > session.history.last_time
        if is_later and not is_shared and not session.history.is_mid_turn:
            message = "was saved after the session's last turn, so the database is an older copy"
            remedy = (
                "Copy the database again. If your own code saved it, pass --accept index-stale."
            )
            yield finding("index-stale", message, f"{folder}/versions/{last + 1}", remedy=remedy)

    def _metadata(self, folder: str, version: int) -> dict[str, Any]:
        path = f"{folder}/versions/{version}/{_METADATA}"
        with suppress(ValueError):
            return as_dict(self._view.json(path)) if self._view.has_file(path) else {}
        return {}

    def _is_text(self, path: str) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            for block in self._view.blocks(path):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
        return True


def changed_versions(view: RunView, before: Manifest) -> Iterator[str]:
    """ADK never rewrites a version. One that is deleted and saved again has new metadata."""
    for path in filter(is_in_version, before.entries):
        metadata = posixpath.join(posixpath.dirname(path), _METADATA)
        is_kept = path != metadata and view.has_file(path) and _is_same(view, before, metadata)
        if is_kept and not _is_same(view, before, path):
            yield path


def _is_same(view: RunView, before: Manifest, path: str) -> bool:
    if not view.has_file(path) or path not in before.entries:
        return False
    if not (digest := view.entries[path].blake3):  # `check` takes no hashes
        hasher = blake3()
        for block in view.blocks(path):
            hasher.update(block)
        digest = hasher.hexdigest()
    return digest == before.entries[path].blake3
