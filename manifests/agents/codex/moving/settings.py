"""The project and permissions that a rollout carries, and that outrank this machine's settings."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manifests.agents.codex.rollout import SETTINGS_EVENT, prompt_in
from manifests.agents.kit.json_values import as_dict, as_text, dicts_in
from manifests.agents.kit.transcripts import parse_entry
from manifests.base.text import as_fact
from manifests.system.machine import relative_to

_SANDBOXES = ("read-only", "workspace-write", "danger-full-access")
_ROOTS = "runtime_workspace_roots"
_SHARED_WITH_TURNS = ("model", "cwd", "approval_policy", "approvals_reviewer", "permission_profile")


@dataclass
class Ending:
    """Where a thread stands after its last entry."""

    header: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    turn: dict[str, Any] = field(default_factory=dict)  # a turn's context, if that came later
    prompt: str = ""  # the first
    time: str = ""
    ordinal: int | None = None

    @classmethod
    def of(cls, lines: Iterable[bytes]) -> "Ending":
        ending = cls()
        for line in lines:
            if (entry := parse_entry(line, "strict")) is not None:
                ending._take(entry, line)
        return ending

    def _take(self, entry: dict[str, Any], line: bytes) -> None:
        kind, payload = as_text(entry.get("type")), as_dict(entry.get("payload"))
        self.time = as_text(entry.get("timestamp")) or self.time
        self.prompt = self.prompt or prompt_in(kind, payload)
        is_settings = kind == "event_msg" and payload.get("type") == SETTINGS_EVENT
        if isinstance(ordinal := entry.get("ordinal"), float) and 0 <= ordinal < 2**53:
            self.ordinal = int(ordinal)
        if is_settings or kind in ("session_meta", "turn_context"):
            # `parse_entry` makes floats of integers, which Codex would refuse if written back.
            exact = json.loads(line, parse_int=lambda digits: int(digits[:20]))
            payload = as_dict(exact.get("payload"))
            if is_settings:
                self.settings, self.turn = as_dict(payload.get("thread_settings")), {}
            elif kind == "turn_context":
                self.turn = payload
            elif not self.header or payload.get("history_base"):
                self.header = payload

    @property
    def current(self) -> dict[str, Any]:
        """In the form of a settings event, which rollouts of earlier releases may lack."""
        turn = self.turn
        model = {"model": turn.get("model"), "reasoning_effort": turn.get("effort")}
        first = {
            "model_provider_id": self.header.get("model_provider"),
            "cwd": self.header.get("cwd"),
            "approvals_reviewer": "user",
            "collaboration_mode": turn.get("collaboration_mode")
            or {"mode": "default", "settings": model},
        }
        latest = {key: turn[key] for key in _SHARED_WITH_TURNS if key in turn}
        return (self.settings or first) | latest

    @property
    def cwd(self) -> str:
        return as_text(self.current.get("cwd"))

    @property
    def provider(self) -> str:
        return as_text(self.current.get("model_provider_id") or self.header.get("model_provider"))

    def other_roots(self) -> list[str]:
        """Folders that a sandbox lets the agent write in, besides the project."""
        roots = self.current.get(_ROOTS, self.header.get(_ROOTS))
        return [r for r in map(as_text, roots if isinstance(roots, list) else ()) if r != self.cwd]

    def moving_entry(self, thread: str, project: Path) -> list[bytes]:
        """`codex exec resume` works where the rollout last did, whatever the index says."""
        if self.cwd == str(project) and not self.other_roots():
            return []
        settings = _moved(self.current, self.cwd, str(project))
        settings |= {"cwd": str(project), _ROOTS: [str(project)]}
        entry = {
            "timestamp": self.time,
            **({} if self.ordinal is None else {"ordinal": self.ordinal + 1}),
            "type": "event_msg",
            "payload": {"type": SETTINGS_EVENT, "thread_id": thread, "thread_settings": settings},
        }
        return [json.dumps(entry, separators=(",", ":")).encode() + b"\n"]

    def permissions(self) -> Iterator[str]:
        settings = self.current
        if sandbox := self._sandbox():
            yield f"sandbox {sandbox}"
        if policy := settings.get("approval_policy"):
            yield f"approval policy {as_fact(as_text(policy) or 'granular', 40)}"
        if (reviewer := as_text(settings.get("approvals_reviewer"))) not in ("", "user"):
            yield f"approvals by {as_fact(reviewer, 40)}"

    def _sandbox(self) -> str:
        older = self.turn.get("sandbox_policy") or self.settings.get("sandbox_policy")
        profile = as_dict(self.current.get("permission_profile"))
        if not profile or (self.turn and "permission_profile" not in self.turn):
            return as_fact(as_text(as_dict(older).get("type") or as_dict(older).get("mode")), 40)
        files = as_dict(profile.get("file_system"))
        if profile.get("type") != "managed" or files.get("type") != "restricted":
            return "danger-full-access"
        entries = dicts_in(files.get("entries"))
        places = [as_dict(each.get("path")) for each in entries if each.get("access") == "write"]
        outside = [name for place in places if (name := self._outside_project(place))]
        more = [f"write access to {as_fact(name, 100)}" for name in outside[:5]]
        more += ["network access"] if profile.get("network") == "enabled" else []
        return " with ".join(filter(None, [_SANDBOXES[bool(places)], ", ".join(more)]))

    def _outside_project(self, place: dict[str, Any]) -> str:
        if as_dict(place.get("value")).get("kind") == "root":
            return "/"
        path = as_text(place.get("path"))
        is_inside = path == self.cwd or relative_to(path, self.cwd) is not None
        return "" if is_inside and "/.." not in path else path


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _moved(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, old, new) for each in value]
    if isinstance(value, str) and old and f"{value}/".startswith(f"{old}/"):
        return new + value[len(old) :]
    return value


def overrides(settings: dict[str, Any], project: Path, carried: Iterable[str]) -> Iterator[str]:
    """Arguments for what a new thread would get here. `codex exec resume` takes only -c."""
    trust = as_dict(settings.get("projects"))
    levels = (as_dict(trust.get(str(folder))) for folder in (project, *project.parents))
    is_trusted = next(filter(None, levels), {}).get("trust_level") == "trusted"
    sandbox, policy = settings.get("sandbox_mode"), settings.get("approval_policy")
    wanted = {
        "sandbox_mode": sandbox if sandbox in _SANDBOXES else _SANDBOXES[is_trusted],
        "approval_policy": as_text(policy) or "on-request",
    }
    if any("approvals by" in each for each in carried):
        wanted["approvals_reviewer"] = as_text(settings.get("approvals_reviewer")) or "user"
    for name, value in wanted.items():
        yield from ("-c", f"{name}={value}")
