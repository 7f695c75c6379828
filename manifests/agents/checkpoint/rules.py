"""A scan kept in one top-level JSON file, which is rewritten after every iteration."""

from collections.abc import Iterator
from typing import Any

from manifests.agents.checkpoint.detect import (
    HEAD_SIZE,
    could_be_checkpoint,
    is_named_like_checkpoint,
)
from manifests.agents.kit.json_values import as_dict, as_text, load_json
from manifests.base.findings import Fact, Finding, finding
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest

_VERSION = 1
_AFRESH = "the agent would start afresh"


class Checkpoint(Agent):
    name = "checkpoint"

    def needs(self, path: str) -> bool:
        return is_named_like_checkpoint(path)

    def inspect(self, view: RunView) -> Inspection:
        named = sorted(filter(self.needs, view.entries), key=lambda path: (len(path), path))
        files = list(filter(view.has_file, named))
        if named and not files:
            message = "is a link or a folder, so no checkpoint travels with the run"
            return Inspection([finding("file-missing", message, named[0])])
        if not files:
            message = "there is no checkpoint file: the run is complete, or will start afresh"
            return Inspection([finding("checkpoint-gone", message)])
        inspection = Inspection()
        likely = [p for p in files if could_be_checkpoint(view.head(p, HEAD_SIZE))]
        for path in likely or files:
            if (document := load_json(view, path, dict, inspection.findings)) is None:
                continue
            inspection.findings += _check(document, path)
            inspection.facts = inspection.facts or _facts(document)
            if (iteration := _number(document, "iteration")) is not None:
                inspection.marks[path] = iteration
        return inspection

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        reported = {found.path for found in now.findings}
        findings = []
        for path, reached in before.header.marks.items():
            if now.marks.get(path, reached) < reached:
                message = f"the iteration fell from {reached} to {now.marks[path]}"
                findings.append(finding("history-rolled-back", message, path))
            elif path not in now.marks and now.marks and path not in reported:
                # Report the loss even though another file, such as a backup, holds a checkpoint.
                code = "json-invalid" if path in view.entries else "checkpoint-gone"
                findings.append(finding(code, "no longer holds the checkpoint", path))
        return findings


def _number(document: dict[str, Any], key: str) -> int | None:
    value = as_dict(document.get("agent_state")).get(key)
    return value if type(value) is int and 0 <= value < 2**63 else None


def _check(document: dict[str, Any], path: str) -> Iterator[Finding]:
    if document.get("version") != _VERSION:
        message = f"is not of version {_VERSION}; {_AFRESH}"
        remedy = "Resume it with the release that wrote it, or restore an earlier snapshot."
        yield finding("json-invalid", message, path, remedy=remedy)
        return
    messages = as_dict(document.get("agent_state")).get("messages")
    targets = as_dict(document.get("scan_config")).get("targets")
    sound = {
        "scan_config.targets": isinstance(targets, list),
        "agent_state.iteration": _number(document, "iteration") is not None,
        "agent_state.messages": isinstance(messages, list)
        and all(isinstance(message, dict) for message in messages),
    }
    if bad := [key for key, is_sound in sound.items() if not is_sound]:
        yield finding("json-invalid", f"has a missing or malformed {bad[0]}; {_AFRESH}", path)
    elif not messages and (iteration := _number(document, "iteration")):
        yield finding("history-missing", f"is at iteration {iteration} but has no messages", path)


def _facts(document: dict[str, Any]) -> dict[str, Fact]:
    """Only chosen keys become facts, because `agent_state` also holds the sandbox's token."""
    config = as_dict(document.get("scan_config"))
    targets = config.get("targets")
    iteration, most = _number(document, "iteration"), _number(document, "max_iterations")
    facts: dict[str, Fact] = {
        "iteration": "" if iteration is None else f"{iteration}{f' of {most}' if most else ''}",
        "target": list(map(_target, targets)) if isinstance(targets, list) else [],
        "name": as_text(config.get("run_name")),
    }
    return {name: value for name, value in facts.items() if value}


def _target(target: object) -> str:
    """A target is plain text, or an object like those of Strix's `targets_info`."""
    details = as_dict(as_dict(target).get("details"))
    places = (details.get(key) for key in ("target_url", "target_repo", "target_path", "target_ip"))
    return next(filter(None, map(as_text, (target, as_dict(target).get("original"), *places))), "?")
