"""One Codex session: its segments, sub-agents, attachments and rows, and parts of its bases."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from manifests.agents.codex import machine
from manifests.agents.codex.databases import HISTORY
from manifests.agents.codex.detect import HOME
from manifests.agents.codex.moving import rows
from manifests.agents.codex.moving.arrival import Arriving
from manifests.agents.codex.moving.extract import extract
from manifests.agents.codex.moving.locks import keeping_closed
from manifests.agents.codex.moving.plan import plan_merge
from manifests.agents.codex.moving.settings import overrides
from manifests.agents.codex.moving.survey import File, Survey
from manifests.agents.codex.provider import CODEX
from manifests.agents.codex.rollout import INJECTED
from manifests.agents.kit.detection import provider_home
from manifests.agents.kit.json_values import as_dict, as_text
from manifests.agents.kit.session_files import TextSearch, importing_into, strings_in
from manifests.base.errors import NotResumableError
from manifests.base.text import as_fact, command, count
from manifests.contract.transfer import Arrival, Home, Merged, SessionTransfer

_SAID = ("content", "summary", "arguments", "input", "output", "action")


class _CodexTransfer(SessionTransfer):
    def versions(self, home: Home) -> dict[str, str]:
        survey = Survey(home)
        found = [(*survey.version(each), each) for each in survey.sessions()]
        return {session: token for _, token, session in sorted(found, reverse=True)}

    def ids(self, home: Home) -> list[str]:
        return Survey(home).sessions()

    def search(self, home: Home, text: str) -> set[str]:
        survey, search = Survey(home), TextSearch(text, _said_in)

        def is_in(file: File, end: int | None = None) -> bool:
            if end is None and not file.path.endswith(".zst"):
                return search.is_in_file(file.path)
            with suppress(FileNotFoundError, NotResumableError):
                return any(map(search.is_in_lines, file.lines_before(end)))
            return False

        hits = {file for file in survey.by_key.values() if is_in(file)}
        return {
            session
            for session in (survey.sessions() if hits else ())
            for file, end in survey.parts(session).items()
            if file in hits and (end is None or is_in(file, end))
        }

    def extract(self, home: Home, session: str, into: Path) -> None:
        extract(home, session, into)

    def home_for(self, project: Path) -> Path:
        return provider_home(*HOME)

    def merge(self, incoming: Home, session: str, to: Arrival) -> Merged:
        there = Survey(incoming)
        with ExitStack() as held:
            if not to.dry_run:
                held.enter_context(importing_into(to.home))
            locked: set[str] = set()
            while True:  # Codex may add a turn before the locks are taken, so compare again
                here = Survey(Home(to.home, to.home))
                arriving = Arriving(plan_merge(there, session, here), there, here, to.project)
                is_due = arriving.is_due()
                unlocked = (arriving.heads.keys() & here.threads.keys()) - locked
                if not (is_due and unlocked):
                    break
                held.enter_context(keeping_closed(here, sorted(unlocked), dry_run=to.dry_run))
                locked |= unlocked
            if is_due and not to.dry_run:
                arriving.write()
        return _describe(arriving, here, to, is_moved=is_due)


def _said_in(entry: dict[str, Any]) -> Iterable[str]:
    """Not the instructions and context that Codex sends with every thread."""
    payload = as_dict(entry.get("payload"))
    if entry.get("type") == "compacted" or payload.get("type") in ("user_message", "agent_message"):
        return [as_text(payload.get("message"))]
    if as_dict(payload.get("item")).get("type") in ("UserMessage", "AgentMessage"):
        return strings_in(payload["item"].get("content"))
    if entry.get("type") != "response_item" or payload.get("role") in ("developer", "system"):
        return ()
    said = strings_in([payload.get(key) for key in _SAID])
    skipped = (*INJECTED, "data:") if payload.get("role") == "user" else ("data:",)
    return (text for text in said if not text.startswith(skipped))


def _describe(arriving: Arriving, here: Survey, to: Arrival, *, is_moved: bool) -> Merged:
    session = arriving.plan.session
    ending = arriving.heads[session].ending
    own = list(ending.permissions())
    others = {each for head in arriving.heads.values() for each in head.ending.permissions()}
    permissions = (*own, *(f"{each} (a sub-agent's)" for each in sorted(others - set(own))))
    settings = machine.settings_of(to.home) or {}
    codex = CODEX.setting_for(to.home / CODEX.store_name) + "codex"
    project, steps = to.project, []
    if not is_moved:
        row, head = here.rows.get(session), here.head(session)
        recorded = as_text(row.cwd) if row else ending.cwd
        if Path(recorded).is_absolute() and Path(recorded).is_dir() and Path(recorded) != project:
            project = Path(recorded)
        if head and head.is_archived:
            steps.append(f"{codex} {command('unarchive', session)}")
    resume = command("resume", *overrides(settings, project, permissions), session)
    return Merged(
        arriving.plan.outcome,
        session,
        " && ".join([command("cd", project), *steps, f"{codex} {resume}"]),
        permissions,
        tuple(_notes(arriving, here, settings)) if is_moved else (),
        tuple(machine.check_arrival(to.home, session, as_fact(ending.provider))),
        None if project == to.project else str(project),
    )


def _notes(arriving: Arriving, here: Survey, settings: dict[str, Any]) -> Iterator[str]:
    head = arriving.heads[arriving.plan.session]
    usual = as_text(settings.get("model_provider")) or "openai"
    if settings and head.ending.provider not in ("", usual):
        provider = as_fact(head.ending.provider, 60)
        yield f"its model provider is {provider}, and Codex's picker lists threads of {usual} here"
    if roots := head.ending.other_roots():
        yield f"its workspace had {count(len(roots), 'more folder')}; name any with --add-dir"
    goals = arriving.goals.get(rows.THREAD_GOALS, [])
    again = "Start Codex here once before an import to avoid that"
    if goals and not (here.databases / rows.GOALS).exists():
        yield f"its goal is left out, as Codex has no database here yet. {again}"
    elif any(goal.get("status") == "active" for goal in goals):
        yield "it has an active goal, which Codex goes on with once it is resumed"
    if head.piece.source.base() and not (here.databases / HISTORY).exists():
        yield (
            "the model gets the whole history, but the screen starts at its last fork or revert, "
            "as Codex has run no thread here yet"
        )


TRANSFER = _CodexTransfer()
