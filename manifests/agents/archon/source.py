"""Verify the workflow files that an Archon run captured, and read which node resumes which."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from manifests.agents.archon.rows import Rows, WorkflowRun
from manifests.agents.kit.json_values import as_count, as_dict, as_text, dicts_in, load_json
from manifests.base.findings import Finding
from manifests.contract.view import RunView

_MANIFEST = "manifest.json"
_MANIFEST_FORMAT = 2  # 1, unless workflow packs from plugins were captured
_SCOPES = ("project/", "global/", "bundled/")  # the first to define a name wins
_MODEL_TIERS = ("small", "medium", "large")
_MAX_NODES = 10_000
_MAX_INCLUDE_DEPTH = 8


class Node(NamedTuple):
    id: str
    depends_on: list[str]
    resumes: str  # the node whose session it continues, or ""
    provider: str  # "" if the user's configuration decides
    always_runs: bool


@dataclass
class Sources:
    """The captured workflows in a home. Many runs capture the same files, which are parsed once."""

    rows: Rows
    _nodes: dict[tuple[str, str], list[Node] | None] = field(default_factory=dict)

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(path for path, entry in self.rows.view.entries.items() if entry.has_bytes)

    def _files(self, root: str) -> list[str]:
        """The names below a folder. In sorted order they lie between `root/` and `root0`."""
        start, end = (bisect_left(self._paths, root + last) for last in "/0")
        return [path[len(root) + 1 :] for path in self._paths[start:end]]

    def inspect(self, run: WorkflowRun) -> tuple[list[Finding], list[Node]]:
        """The findings and the workflow's nodes. A damaged or absent capture gives no nodes."""
        if "workflow_source" not in run.metadata:
            return [], []
        view, root = self.rows.view, self.rows.inside(run.source_root)
        if not run.source_root:
            return [run.finding("source-changed", "its record of the workflow is garbled")], []
        if root is None or not (names := self._files(root)):
            message = "the captured workflow is missing"
            return [run.finding("file-missing", message, root or run.source_root)], []
        manifest = as_dict(load_json(view, f"{root}/{_MANIFEST}", dict, []))
        digest, recorded = _digest(view, root, names), as_dict(run.metadata["workflow_source"])
        config = manifest.get("source_config")
        if not manifest:
            problem = f"the captured workflow has no readable {_MANIFEST}"
        elif manifest.get("digest") != recorded.get("digest"):
            problem = "the captured workflow is not the one that the run recorded"
        elif recorded.get("source_config", config) != config:
            problem = f"the captured workflow's {_MANIFEST} has other settings than the run"
        elif manifest["digest"] != digest and _is_newer(manifest):
            message = "a newer Archon captured the workflow, and runsync cannot confirm its digest"
            return [run.finding("session-unchecked", message, root)], []
        elif manifest["digest"] != digest:
            problem = "a file was added to the captured workflow, changed or removed"
        else:
            return self._inspect_intact(run, root, digest, manifest)
        return [run.finding("source-changed", problem, root)], []

    def _inspect_intact(
        self, run: WorkflowRun, root: str, digest: str, manifest: dict[str, Any]
    ) -> tuple[list[Finding], list[Node]]:
        findings, engine = [], as_text(manifest.get("engine_version"))
        if self.rows.version not in ("", engine):
            message = f"Archon {engine} began it, and {self.rows.version} last used this home"
            findings.append(run.finding("version-differs", message))
        key = digest, run.workflow
        if key not in self._nodes:
            workflows = _Workflows(self.rows.view, root, self._files(root))
            self._nodes[key] = workflows.nodes(run.workflow)
        if _is_newer(manifest):
            message = (
                f"its captured workflow has format {manifest['version']}, which is new to runsync"
            )
            findings.append(run.finding("schema-newer", message, root))
        if self._nodes[key] is None or not as_count(manifest.get("version")):
            message = "runsync cannot read the captured workflow, to see what a resume needs"
            findings.append(run.finding("session-unchecked", message, root))
        return findings, self._nodes[key] or []


def _is_newer(manifest: dict[str, Any]) -> bool:
    return as_count(manifest.get("version")) > _MANIFEST_FORMAT


def still_to_run(nodes: list[Node], completed: Collection[str]) -> list[Node]:
    """A completed node runs again if it always does, or if one that it depends on does."""
    settled = {node.id for node in nodes if node.id in completed and not node.always_runs}
    while stale := {n.id for n in nodes if n.id in settled and not settled >= {*n.depends_on}}:
        settled -= stale
    return [node for node in nodes if node.id not in settled]


def _digest(view: RunView, root: str, names: list[str]) -> str:
    digest = hashlib.sha256()
    # Archon sorts the names in JavaScript, which compares UTF-16 units.
    for name in sorted(names, key=lambda name: name.encode("utf-16-be", "surrogatepass")):
        if name != _MANIFEST:
            content = hashlib.sha256()
            for block in view.blocks(f"{root}/{name}"):
                content.update(block)
            digest.update(b"%s\0%s\n" % (os.fsencode(name), content.hexdigest().encode()))
    return digest.hexdigest()


class _UnreadableWorkflowError(Exception):
    pass


@dataclass
class _Workflows:
    view: RunView
    root: str
    names: list[str]
    _seen: int = 0

    def nodes(self, workflow: str) -> list[Node] | None:
        try:
            return list(self._expand(workflow, "", [], 0))
        except _UnreadableWorkflowError:
            return None

    def _expand(self, workflow: str, prefix: str, above: list[str], depth: int) -> Iterator[Node]:
        """Archon inlines an included workflow, and puts `<include's id>__` before its ids."""
        document = self._find(workflow)
        for node in dicts_in(document.get("nodes")):
            self._seen += 1
            if self._seen > _MAX_NODES or depth > _MAX_INCLUDE_DEPTH:
                raise _UnreadableWorkflowError
            name, listed = prefix + _scalar(node.get("id")), node.get("depends_on")
            own = [prefix + _scalar(each) for each in listed] if isinstance(listed, list) else []
            if included := as_text(node.get("include")):
                yield from self._expand(included, f"{name}__", own or above, depth + 1)
                continue
            source = _scalar(as_dict(node.get("context")).get("resume"))
            provider, always = _provider(node, document), node.get("always_run") is True
            yield Node(name, own or above, source and prefix + source, provider, always)

    def _find(self, workflow: str) -> dict[str, Any]:
        import yaml

        files = [name for name in self.names if name.endswith((".yaml", ".yml"))]
        scoped = [
            n for scope in _SCOPES for n in files if n.startswith(scope) and "/workflows/" in n
        ]
        of_plugins = [name for name in files if not name.startswith(_SCOPES)]
        for name in scoped + of_plugins:
            text = self.view.read(f"{self.root}/{name}").decode(errors="replace")
            try:
                document = as_dict(yaml.safe_load(text)) if workflow in text else {}
            except (yaml.YAMLError, ValueError, RecursionError):
                continue
            if document.get("name") == workflow:
                return document
        raise _UnreadableWorkflowError


def _scalar(value: object) -> str:
    return str(value) if isinstance(value, str | int) else ""


def _provider(node: dict[str, Any], workflow: dict[str, Any]) -> str:
    """A model's tier or alias brings its own provider, from the user's configuration."""
    for scope in (node, workflow):
        model = as_text(scope.get("model"))
        if model in _MODEL_TIERS or model.startswith("@"):
            return ""
        if provider := as_text(scope.get("provider")):
            return provider
    return ""
