"""Rules for a library's session database, which is found by its tables under any path."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from sqlite3 import Connection

from manifests.agents.kit.sessions import gone_sessions, progress_mark
from manifests.base.findings import Finding, Session, finding
from manifests.base.text import as_fact
from manifests.contract.agent import Agent, Inspection
from manifests.contract.view import RunView
from manifests.model.manifest import Manifest
from manifests.sqlite.health import column_names, quoted, table_names

_STORE_MARK = "store:"


@dataclass
class Thread:
    """One session in one database."""

    id: str
    items: int = 0
    status: str = ""
    recency: tuple[str, int] = ("", 0)
    progress: int | None = None
    counters: dict[str, int] = field(default_factory=dict)  # more marks, each stored as KEY:SESSION
    marks: dict[str, int] = field(default_factory=dict)  # marks whose keys are complete
    findings: list[Finding] = field(default_factory=list)


class SessionStore(Agent, ABC):
    items_fact: str
    if_lost: str  # what the library does with a session that is not there
    has_tables: Callable[[Connection], bool]

    @abstractmethod
    def read(
        self, view: RunView, database: Connection, path: str, findings: list[Finding]
    ) -> list[Thread]:
        """Read the sessions. Problems of the whole database are added to `findings`."""

    def required_databases(self, view: RunView) -> list[str]:
        return [path for path, _ in view.databases_with(self.has_tables)]

    def inspect(self, view: RunView) -> Inspection:
        inspection, stores = Inspection(), self.required_databases(view)
        findings, marks = inspection.findings, inspection.marks
        opened = view.databases_with(self.has_tables)
        threads = [(t, path) for path, db in opened for t in self.read(view, db, path, findings)]
        if not stores:
            message = f"no sound database has the tables of {self.name}; {self.if_lost}"
            return Inspection([finding("database-missing", message)])
        if not threads and not findings:
            for path in stores:
                code = "database-empty" if view.databases[path].sequences else "no-session"
                findings.append(finding(code, "holds no session to resume", path))
        threads.sort(key=lambda pair: pair[0].recency, reverse=True)
        uses = Counter(thread.id for thread, _ in threads)
        for thread, path in threads:
            name = thread.id if uses[thread.id] == 1 else f"{thread.id}@{path}"
            inspection.sessions.append(Session(id=name, status=thread.status, items=thread.items))
            findings += [found.model_copy(update={"session": name}) for found in thread.findings]
            marks |= {f"{key}:{name}": n for key, n in thread.counters.items()} | thread.marks
            if thread.progress is not None:
                marks[progress_mark(name)] = thread.progress
        marks |= {_STORE_MARK + path: 1 for path in stores}
        inspection.facts = {
            "sessions": len(threads),
            self.items_fact: sum(thread.items for thread, _ in threads),
        }
        return inspection

    def compare(self, view: RunView, now: Inspection, before: Manifest) -> list[Finding]:
        findings = list(gone_sessions(now, before.header, None, self.if_lost))
        for mark in before.header.marks:
            if mark.startswith(_STORE_MARK) and now.marks and mark not in now.marks:
                path = mark.removeprefix(_STORE_MARK)
                # `judge_bytes` already reports a session database that cannot be opened.
                if view.database(path) is not None or not self.is_session_database(path):
                    message = f"no longer holds sessions; {self.if_lost}"
                    findings.append(finding("database-missing", message, path))
        return findings


def unknown_tables(
    database: Connection, path: str, known: Collection[str], owner: str, sessions: Collection[str]
) -> Iterator[Finding]:
    """Other tables whose column `owner` names a session. An application may have added them."""
    for table in table_names(database):
        if table not in known and owner in column_names(database, table):
            owners = database.execute(f"SELECT DISTINCT {owner} FROM {quoted(table)}")
            if any(str(name) in sessions for (name,) in owners):
                message = "has a session's rows in a table that runsync does not know"
                yield finding("schema-newer", f"{message}: {as_fact(table, 60)}", path)
