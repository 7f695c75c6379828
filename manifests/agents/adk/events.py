"""Follow one session's events in order, and notice the traces that a lost event leaves."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from manifests.agents.kit.json_values import as_count, as_dict, as_text, dicts_in

_RUNNER_PREFIX = "e-"  # of the invocations that ADK starts; an application's own can lack a prompt


@dataclass
class History:
    events: int = 0
    unreadable: int = 0
    last_time: float = 0
    is_mid_turn: bool = False
    # Before ADK 2, whose events name a node, a session was dated by the clock and not by its event.
    dates_session: bool = False
    state: dict[str, bool] = field(default_factory=dict)  # whether each key was last given a value
    artifacts: dict[str, int] = field(default_factory=dict)  # the version that was saved last
    _prompted: set[str] = field(default_factory=set)
    _answered: set[str] = field(default_factory=set)
    _calls: set[str] = field(default_factory=set)
    _waiting: dict[tuple[str, str], set[str]] = field(default_factory=dict)  # by invocation, branch
    _passed_over: set[str] = field(default_factory=set)  # calls after which the model went on
    _results: set[str] = field(default_factory=set)
    _rewinds: set[str] = field(default_factory=set)
    _invocations: set[str] = field(default_factory=set)

    def add(self, event: dict[str, Any]) -> None:
        invocation, actions = as_text(event.get("invocation_id")), as_dict(event.get("actions"))
        self._invocations.add(invocation)
        if isinstance(time := event.get("timestamp"), int | float):
            self.last_time = max(self.last_time, time)
        self.dates_session |= bool(as_dict(event.get("node_info")).get("path"))
        self.state |= {k: v is not None for k, v in as_dict(actions.get("state_delta")).items()}
        self.artifacts |= {
            k: as_count(v) for k, v in as_dict(actions.get("artifact_delta")).items()
        }
        if target := as_text(actions.get("rewind_before_invocation_id")):
            self._rewinds.add(target)
        if event.get("author") == "user":
            self._prompted.add(invocation)
        elif event.get("finish_reason") and invocation.startswith(_RUNNER_PREFIX):
            self._answered.add(invocation)
        if content := as_dict(event.get("content")):
            self._add_content(event, content, invocation)

    def _add_content(self, event: dict[str, Any], content: dict[str, Any], invocation: str) -> None:
        parts = dicts_in(content.get("parts"))
        calls, results = _ids(parts, "function_call"), _ids(parts, "function_response")
        waiting = self._waiting.setdefault((invocation, as_text(event.get("branch"))), set())
        waiting -= results
        is_model = content.get("role") == "model"
        if is_model and event.get("finish_reason"):
            self._passed_over |= waiting
        # A long-running tool answers in a later turn, or never.
        later = event.get("long_running_tool_ids")
        waiting |= {call for call in calls if not (isinstance(later, list) and call in later)}
        self._calls |= calls
        self._results |= results
        self.is_mid_turn = bool(calls) or not is_model

    @property
    def is_waiting(self) -> bool:
        return self.is_mid_turn and any(next(reversed(self._waiting.values()), ()))

    def losses(self) -> Iterator[str]:
        if self._results - self._calls:
            yield "has a tool's result without its call, so ADK would drop both"
        if self._passed_over - self._results:
            yield "has lost a tool's result, so ADK would drop its call too"
        if self._answered - self._prompted:
            yield "has a turn that has lost its prompt"
        if self._rewinds - self._invocations:
            yield "rewinds to a turn that is lost"


def _ids(parts: list[dict[str, Any]], kind: str) -> set[str]:
    return {as_text(as_dict(part.get(kind)).get("id")) for part in parts} - {""}
