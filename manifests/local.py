"""The jobs that need no store: check, manifest and verify."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from manifests.base.documents import Text
from manifests.base.errors import NotFoundError
from manifests.base.findings import Finding, finding
from manifests.base.text import command
from manifests.capture.capture import Captured, CaptureRequest, capture
from manifests.capture.nested import as_outer_findings
from manifests.directory.run import Run
from manifests.directory.state import MANIFEST
from manifests.judge.rules import judge_machine
from manifests.model.compare import mismatches
from manifests.model.manifest import LeftOut, Manifest
from manifests.model.report import Report, report_fields


class CheckResult(Report):
    directory: Text
    resume_command: Text | None


class ManifestResult(Report):
    directory: Text
    manifest: Text
    left_out: list[LeftOut]
    dry_run: bool


class VerifyResult(Report):
    """`directory` is set for a local run; `url` and `snapshot` for a stored one."""

    directory: Text | None = None
    url: Text | None = None
    snapshot: int | None = None
    snapshot_id: str | None = None
    quick: bool = False


def check(run: Run) -> CheckResult:
    with (
        run.state.locked(run.meter, writing=False),
        capture(run, CaptureRequest(hashes=False)) as found,
    ):
        more = []
        if run.state.baseline() is None and found.manifest.files:
            message = "no manifest, so completeness is unchecked"
            more.append(finding("completeness-unchecked", message))
        fields = _judged_here(run, found, more)
    resume = found.agent.resume_command(run.directory, found.manifest.header, run.options.session)
    return CheckResult(
        **fields,
        directory=str(run.directory),
        resume_command=resume if fields["verdict"] == "resumable" else None,
    )


def write_manifest(run: Run, *, dry_run: bool) -> ManifestResult:
    from manifests.directory.reading_cache import ReadingCache  # `check` starts faster without it

    state, writing = run.state, not (dry_run or run.is_empty())
    with state.locked(run.meter, writing=writing):
        run.refuse_unfinished_pull()
        parent = state.folder if writing else None
        readings = ReadingCache(state, writing=writing)
        request = CaptureRequest(cache=state.stat_cache(), readings=readings, scratch_parent=parent)
        with capture(run, request) as found:
            if writing:
                state.adopt(state.keep(found.manifest), found.manifest, found.cache)
                run.remember_choices()
    return ManifestResult(
        **report_fields(found.manifest),
        directory=str(run.directory),
        manifest=str(state.folder / MANIFEST),
        left_out=found.manifest.header.left_out,
        dry_run=not writing,
    )


def verify(run: Run) -> VerifyResult:
    with run.state.locked(run.meter, writing=False):
        recorded = run.state.manifest()
        if recorded is None:
            run.refuse_unfinished_pull()
            raise NotFoundError(
                f"{run.directory} has no manifest to be verified against",
                "Run `runsync manifest` on the original and copy it again, .runsync included; "
                f"or judge it alone with {command('runsync', 'check', run.directory)}",
            )
        with capture(run, CaptureRequest(wanted=recorded.entries)) as found:
            fields = _judged_here(run, found, _differences(recorded, found.manifest))
    return VerifyResult(**fields, directory=str(run.directory))


def _differences(recorded: Manifest, actual: Manifest) -> list[Finding]:
    # Another tool does not copy attached roots. The agent's rules report any that are needed.
    absent = tuple(f"{root}://" for root in recorded.header.roots.keys() - actual.header.roots)
    expected = {p: entry for p, entry in recorded.entries.items() if not p.startswith(absent)}
    return list(mismatches(replace(recorded, entries=expected), actual))


def _judged_here(run: Run, found: Captured, more: list[Finding]) -> dict[str, Any]:
    options, view = run.options, found.view
    here = judge_machine(found.agent, view, found.manifest.header, options.expect)
    for folder, agent, own_view, header in found.nested:
        with closing(own_view):
            here += as_outer_findings(folder, header, judge_machine(agent, own_view, header, {}))
    if is_live := found.agent.is_live(view):
        here.append(finding("run-live", f"the run is live: {_sign_of_life(found)}"))
    findings = [*run.unfinished_pull(), *more, *here]
    manifest = _with_links_followed(found)
    fields = report_fields(manifest, findings, accept=options.accept, session=options.session)
    return {**fields, "live": is_live}


def _sign_of_life(found: Captured) -> str:
    if writers := found.view.writers:
        return f"{writers[0]} has {writers[0].path} open"
    idle = found.agent.open_sessions(found.view)
    return f"{idle[0]} is running in its project" if idle else "it changed"


def _with_links_followed(found: Captured) -> Manifest:
    """A link out of the run breaks a copy, but only warns here as long as its target exists."""
    header = found.manifest.header
    findings = [
        each.as_warning()
        if each.code == "link-outside" and found.view.location(each.path or "").exists()
        else each
        for each in header.findings
    ]
    return replace(found.manifest, header=header.model_copy(update={"findings": findings}))
