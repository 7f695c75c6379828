"""The verdict on a run, as every command that gives one reports it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import computed_field

from manifests.base.codes import CODES
from manifests.base.documents import Model, Text
from manifests.base.errors import RunsyncError
from manifests.base.findings import (
    EXIT_CODES,
    Fact,
    Finding,
    Session,
    Verdict,
    verdict_of,
    waive,
    weigh,
    with_verdicts,
)
from manifests.base.text import without_secrets
from manifests.model.manifest import GENERIC, NO_CHECKS, Header, Manifest


class Result(Model):
    """What an API function returns, and `--json` prints."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exit_code(self) -> int:
        return int(self._exit_code())

    def _exit_code(self) -> int:
        return 0


class ErrorInfo(Model):
    """An error as data."""

    code: str
    exit_code: int
    message: Text
    remedy: Text
    findings: list[Finding]

    @classmethod
    def of(cls, error: RunsyncError) -> "ErrorInfo":
        # A usage error quotes the user's input, which may be a URL with a password.
        message = without_secrets(error.message) if error.code == "usage" else error.message
        return cls(
            code=error.code,
            exit_code=int(error.exit_code),
            message=message,
            remedy=error.remedy,
            findings=error.findings,
        )


class Report(Result):
    """Unless `known_agent`, the verdict "resumable" says only that the files are intact."""

    verdict: Verdict
    agent: Text
    known_agent: bool
    live: bool
    finished: bool
    files: int
    size: int
    facts: dict[str, Fact]
    findings: list[Finding]
    sessions: list[Session]

    @property
    def resumable(self) -> bool:
        return self.verdict == "resumable"

    def _exit_code(self) -> int:
        return EXIT_CODES[self.verdict]


def report_fields(
    manifest: Manifest,
    more: Iterable[Finding] = (),
    *,
    accept: Sequence[str] = (),
    session: str | None = None,
) -> dict[str, Any]:
    """A Report's fields, from a manifest's findings and the additional ones in `more`."""
    header = manifest.header
    waivable = [code for code in accept if CODES[code].waivable]
    known = {(found.code, found.path) for found in header.findings if found.severity == "blocks"}
    new = [found for found in more if found.path is None or (found.code, found.path) not in known]
    findings = waive([*header.findings, *new], waivable)
    weighed = weigh(findings, header.sessions, session)
    return {
        "verdict": verdict_of(weighed),
        "agent": header.agent,
        "known_agent": is_known_agent(header.agent, header.facts),
        "live": header.live,
        "finished": header.finished,
        "files": manifest.files,
        "size": manifest.size,
        "facts": header.facts,
        "findings": weighed,
        "sessions": with_verdicts(header.sessions, findings),
    }


def is_known_agent(agent: str, facts: Mapping[str, Fact]) -> bool:
    return agent != GENERIC and NO_CHECKS not in facts


def stored_verdict(header: Header) -> Verdict:
    """The verdict on the files alone, without the checks of this machine."""
    return verdict_of(weigh(header.findings, header.sessions, None))
