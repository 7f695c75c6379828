"""Apply the checks that hold for every run, and then the agent's own rules."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from manifests.base.errors import RunsyncError
from manifests.base.findings import Fact, Finding, finding
from manifests.base.text import as_fact, without_secrets
from manifests.contract.agent import Agent, Inspection, is_named_like_database
from manifests.contract.view import FileMovedError, RunView
from manifests.judge.wal_marks import cut_wals, wal_marks, without_wal_marks
from manifests.model.manifest import Header, Manifest
from manifests.model.paths import is_backup, sidecar_owner
from manifests.sqlite.header import content_hash
from manifests.sqlite.health import rollback_reason
from manifests.sqlite.wal import WAL_MAGIC
from manifests.system.machine import is_on_network_filesystem

Answer = TypeVar("Answer")

_MAX_FACT_ITEMS = 100
_LARGEST_PLACEHOLDER = 1024
_POINTERS = ((b"version https://git-lfs.", "git-lfs"), (b"/annex/objects/", "git-annex"))
_ICLOUD_STUB = re.compile(r"(?<![^/])\.([^/]+)\.icloud$")


def run_rule(rule: Callable[[], Answer], findings: list[Finding]) -> Answer | None:
    """A run can hold any bytes, so an error in a rule becomes a finding instead of a crash."""
    try:
        return rule()
    except (FileMovedError, RunsyncError, OSError):
        raise
    except Exception as error:
        reason = as_fact(f"{type(error).__name__}: {error}", 200)
        findings.append(finding("rules-failed", f"the rules could not finish: {reason}"))
        return None


def judge_bytes(agent: Agent, view: RunView, baseline: Manifest | None) -> Inspection:
    """The findings that are the same on every machine. `baseline`: the last resumable manifest."""
    view = view.without_litter()
    if all(entry.kind == "directory" for entry in view.entries.values()):
        if any(left.path in agent.logins for left in view.left_out):  # a new home, logged in
            return Inspection([finding("no-session", "the directory holds only a login")])
        return Inspection([finding("run-empty", "the directory holds no file")])
    findings: list[Finding] = []
    required = run_rule(lambda: agent.required_databases(view), findings) or []
    findings += _check_databases(agent, view, baseline, required)
    findings += _check_links(agent, view)
    findings += _check_placeholders(agent, view)
    inspection = run_rule(lambda: agent.inspect(view), findings) or Inspection()
    findings += inspection.findings
    findings += _check_version(agent, str(inspection.facts.get("version", "")))
    if baseline is not None:
        findings += _compare_databases(agent, view, baseline, required)
        is_own = baseline.header.agent == agent.name
        before = without_wal_marks(baseline) if is_own else _without_marks(baseline)
        findings += run_rule(lambda: agent.compare(view, inspection, before), findings) or []
    inspection.marks |= wal_marks(view)
    inspection.findings = list({found.identity: found for found in findings}.values())
    inspection.facts = {name: _cleaned(value) for name, value in inspection.facts.items()}
    return inspection


def judge_machine(
    agent: Agent, view: RunView, header: Header, expect: Mapping[str, Sequence[str]]
) -> list[Finding]:
    findings = list(unmet_expectations(header, expect))
    findings += (
        run_rule(lambda: agent.inspect_machine(view.without_litter(), header), findings) or []
    )
    wrote = header.facts.get("version")
    if wrote and (installed := agent.installed_version()) and installed != wrote:
        message = f"{agent.name} {wrote} wrote this run, and {installed} is installed here"
        findings.append(finding("version-differs", message))
    return findings + filesystem_warnings(view)


def filesystem_warnings(view: RunView) -> list[Finding]:
    if view.databases and is_on_network_filesystem(view.directory):
        message = "the run is on a network filesystem, whose locks may hide a writer"
        return [finding("network-filesystem", message)]
    return []


def unmet_expectations(header: Header, expect: Mapping[str, Sequence[str]]) -> Iterator[Finding]:
    """A fact with several values must have exactly those expected, in any order."""
    facts = {**header.facts, "agent": header.agent}
    for name, values in expect.items():
        wanted = ", ".join(map(without_secrets, values))
        if name not in facts:
            message = f"the run has no fact {name}; it has {', '.join(sorted(facts))}"
            yield finding("expectation-unmet", message)
            continue
        fact = facts[name]
        actual = fact if isinstance(fact, list) else [str(fact)]
        if set(map(_comparable, actual)) != set(map(_comparable, values)):
            yield finding("expectation-unmet", f"{name} is {', '.join(actual)}, not {wanted}")


def _check_version(agent: Agent, wrote: str) -> Iterator[Finding]:
    if agent.tested_version and _release(wrote) > _release(agent.tested_version):
        message = (
            f"{agent.name} {as_fact(wrote, 40)} wrote this run, and the rules are for versions"
        )
        yield finding("version-newer", f"{message} up to {agent.tested_version}")


def _release(version: str) -> list[int]:
    """Major and minor only: a patch release seldom changes what is stored."""
    return [int(number) for number in re.findall(r"[0-9]{1,9}", version)[:2]]


def _comparable(value: str) -> str:
    value = as_fact(value.strip())
    return value.lower() if value in ("True", "False") else value.rstrip("/")


def _cleaned(fact: Fact) -> Fact:
    if isinstance(fact, list):
        return [as_fact(item) for item in fact[:_MAX_FACT_ITEMS]]
    return as_fact(fact) if isinstance(fact, str) else fact


def _without_marks(baseline: Manifest) -> Manifest:
    """For a baseline that other rules made: only its files can be compared, not its counters."""
    header = baseline.header.model_copy(update={"marks": {}, "sessions": []})
    return replace(baseline, header=header)


def _check_databases(
    agent: Agent, view: RunView, baseline: Manifest | None, required: list[str]
) -> Iterator[Finding]:
    known = baseline.header.databases if baseline else {}
    expected = dict.fromkeys([*required, *filter(agent.is_session_database, known)])
    ignored = {left.path for left in view.left_out if left.reason == "excluded"}
    for path in expected:
        if not view.has_file(path) and (path in required or path not in ignored):
            message = f"the session database is missing{agent.without_database}"
            yield finding("database-missing", message, path)
    for path, entry in view.entries.items():
        if entry.kind != "file" or path in view.databases:
            continue
        if path in expected or is_named_like_database(path):
            found = _check_headerless(view, path, path in expected)
        elif path.endswith("-wal"):
            found = _check_orphaned_wal(view, path)
        else:
            continue
        if found:
            matters = path in expected or agent.is_session_database(sidecar_owner(path) or path)
            yield found if matters else found.as_warning()
    for path, state in view.databases.items():
        if state.problem:
            matters = path in expected or agent.is_session_database(path)
            yield state.problem if matters else state.problem.as_warning()
        if "conflict" in path.lower() and is_backup(path, expected):
            message = "is a file syncer's copy of the session database, and may hold other turns"
            yield finding("transcript-ignored", message, path)


def _check_headerless(view: RunView, path: str, expected: bool) -> Finding | None:
    """For a file that is named or known as a database but lacks SQLite's header."""
    size, wal = view.entries[path].size, f"{path}-wal"
    if size <= 1:
        what = "a zero-byte file" if size == 0 else "a one-byte file"
        return finding("database-empty", f"is {what}, which SQLite takes for a new database", path)
    if expected:
        return finding("database-corrupt", "does not begin with SQLite's header", path)
    if view.has_file(wal) and view.head(wal, 4) in WAL_MAGIC:
        return finding("database-unchecked", "has a WAL but no header: encrypted, or damaged", path)
    if size % 512 == 0:
        return finding("database-unchecked", "has whole pages but not SQLite's header", path)
    return None


def _check_placeholders(agent: Agent, view: RunView) -> Iterator[Finding]:
    """Some tools copy a small stand-in for a file whose content they keep elsewhere."""
    for path, entry in view.entries.items():
        if entry.kind != "file" or not 0 < entry.size <= _LARGEST_PLACEHOLDER:
            continue
        evicted = _ICLOUD_STUB.sub(r"\1", path) if path.endswith(".icloud") else path
        if not (
            is_named_like_database(evicted) or evicted.endswith(".jsonl") or agent.needs(evicted)
        ):
            continue
        if evicted != path:
            tool = None if evicted in view.entries else "iCloud"
        else:
            head = view.head(path, 64)
            tool = next((name for start, name in _POINTERS if head.startswith(start)), None)
        if tool:
            remedy = f"Have {tool} download the file, and try again."
            found = finding("file-missing", f"is only a placeholder of {tool}", path, remedy=remedy)
            matters = agent.needs(evicted) or agent.is_session_database(evicted)
            yield found if matters else found.as_warning()


def _check_links(agent: Agent, view: RunView) -> Iterator[Finding]:
    for path, entry in view.entries.items():
        if entry.kind != "link" or not (
            agent.needs(path) or (is_named_like_database(path) and agent.is_session_database(path))
        ):
            continue
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), entry.target))
        if not (view.has_file(target) or view.has_folder(target)):
            yield finding("link-outside", f"is a link to {entry.target}, not in the run", path)


def _check_orphaned_wal(view: RunView, path: str) -> Finding | None:
    owner = path.removesuffix("-wal")
    if owner in view.entries or any(left.path == owner for left in view.left_out):
        return None
    if view.head(path, 4) in WAL_MAGIC or is_named_like_database(owner):
        return finding("wal-orphaned", f"is here, but its database {owner} is not", path)
    return None


def _compare_databases(
    agent: Agent, view: RunView, baseline: Manifest, required: list[str]
) -> Iterator[Finding]:
    cut = dict(cut_wals(view, baseline))
    for path, before in baseline.header.databases.items():
        now = view.databases.get(path)
        matters = path in required or agent.is_session_database(path)
        if now is None or not (matters and now.is_sound and before.is_sound):
            continue
        if _lacks_wal(view, path, baseline):
            yield finding("wal-missing", "is as it was without its -wal file's commits", path)
        elif before.has_rows and not now.has_rows:
            yield finding("database-empty", "held rows and now holds none", path)
        elif rollback := rollback_reason(before, now):
            yield finding("history-rolled-back", rollback, path)
        elif path in cut:
            yield cut[path]


def _lacks_wal(view: RunView, path: str, baseline: Manifest) -> bool:
    bare, entry = baseline.header.databases[path].without_wal, view.entries[path]
    if not bare or path not in baseline.entries or bare == baseline.entries[path].content:
        return False
    if (image := view.images.get(path)) and image.with_logins() is not image:
        with image.with_logins().open() as stream:
            return bare == content_hash(stream)
    with view.open(path) as stream:
        return bare == (entry.content or content_hash(stream))
