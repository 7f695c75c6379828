"""Findings, and the verdict that follows from them."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime

from manifests.base.codes import CODES, Severity
from manifests.base.documents import FAIL_FAST, Model, Text
from manifests.base.errors import ExitCode

Verdict = Literal["resumable", "not-resumable", "unchecked"]
Fact = bool | int | float | str | Annotated[list[str], FAIL_FAST]

EXIT_CODES: dict[Verdict, ExitCode] = {
    "resumable": ExitCode.OK,
    "not-resumable": ExitCode.NOT_RESUMABLE,
    "unchecked": ExitCode.UNAVAILABLE,
}
_SEVERITY_ORDER = {"blocks": 0, "unchecked": 1, "warns": 2}


class Finding(Model):
    """One problem with a run. `accepted` means that the user waived it with --accept."""

    code: str
    severity: Severity
    message: Text
    remedy: Text
    path: Text | None = None
    session: Text | None = None
    accepted: bool = False

    def as_warning(self) -> "Finding":
        return self.model_copy(update={"severity": "warns"})

    @property
    def identity(self) -> tuple[str, str | None, str | None, str]:
        return self.code, self.path, self.session, self.message


class Session(Model):
    """One of several conversations or workflow runs that share a run's files."""

    id: Text
    title: Text = ""
    status: Text = ""
    items: int | None = None
    verdict: Verdict = "resumable"
    project: Text = ""  # as recorded: the folder that the agent worked in
    updated: Annotated[datetime, AwareDatetime] | None = None
    size: int | None = None  # bytes of history, those of its sub-agents included


def finding(
    code: str,
    message: str,
    path: str | None = None,
    *,
    session: str | None = None,
    remedy: str | None = None,
    severity: Severity | None = None,
) -> Finding:
    usual = CODES[code]
    return Finding(
        code=code,
        severity=severity or usual.severity,
        message=message,
        remedy=remedy or usual.remedy,
        path=path,
        session=session,
    )


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    severities = {found.severity for found in findings}
    if "blocks" in severities:
        return "not-resumable"
    return "unchecked" if "unchecked" in severities else "resumable"


def waive(
    findings: Iterable[Finding], codes: Sequence[str], earlier: Iterable[Finding] = ()
) -> list[Finding]:
    """An earlier waiver covers only an identical finding, so it cannot hide a later loss."""
    waived = {found.identity for found in earlier if found.accepted}
    waiver = {"severity": "warns", "accepted": True}
    return [
        each.model_copy(update=waiver) if each.code in codes or each.identity in waived else each
        for each in findings
    ]


def with_verdicts(sessions: Iterable[Session], findings: Sequence[Finding]) -> list[Session]:
    own: dict[str | None, list[Finding]] = {}
    for found in findings:
        own.setdefault(found.session, []).append(found)
    shared = own.get(None, [])
    usual, judged = verdict_of(shared), []
    for session in sessions:
        verdict = verdict_of([*shared, *own[session.id]]) if session.id in own else usual
        is_right = session.verdict == verdict
        judged.append(session if is_right else session.model_copy(update={"verdict": verdict}))
    return judged


def select_session(sessions: Sequence[Session], wanted: str | None) -> Session | None:
    """The session with that id or unique prefix; if `wanted` is None, the most recent."""
    if wanted is None:
        return sessions[0] if sessions else None
    exact = [session for session in sessions if session.id == wanted]
    matches = exact or [session for session in sessions if session.id.startswith(wanted)]
    return matches[0] if len(matches) == 1 else None


def weigh(
    findings: Iterable[Finding], sessions: Sequence[Session], wanted: str | None
) -> list[Finding]:
    """Sort by severity. Findings in sessions other than the one to be resumed become warnings."""
    selected = select_session(sessions, wanted)
    others = {session.id for session in sessions if session is not selected}
    weighed = [found.as_warning() if found.session in others else found for found in findings]
    if wanted is not None and selected is None:
        weighed.append(
            finding("session-missing", f"no single session has the id {wanted}", session=wanted)
        )
    return sorted(weighed, key=lambda found: _SEVERITY_ORDER[found.severity])
