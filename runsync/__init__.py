"""Move an AI agent's run between machines, and know that it will resume."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "1.0.0"

# Each name is imported on first use, so that a local command never loads the stores.
_EXPORTS = {
    "manifests.base.errors": "ConflictError ExitCode NotFoundError NotResumableError "
    "RunsyncError UnavailableError UsageError",
    "manifests.base.findings": "Finding Session",
    "manifests.base.progress": "Progress",
    "manifests.contract.adaptation": "Adapted",
    "manifests.local": "CheckResult ManifestResult VerifyResult",
    "manifests.model.manifest": "LeftOut",
    "manifests.model.report": "ErrorInfo Report Result",
    "manifests.sessions.git": "Checkout",
    "manifests.sessions.selection": "SessionInfo SessionsResult Unread",
    "runsync._api.browse": "cat diff ls",
    "runsync._api.run.checkpointer": "Checkpoint",
    "runsync._api.copying": "copy",
    "runsync._api.local": "check manifest verify",
    "runsync._api.run.job": "Job RunResult run",
    "runsync._api.sessions": "sessions",
    "runsync._api.sync": "log pull push status",
    "runsync._api.transfer": "export import_",
    "runsync._api.upkeep": "backup prune restore rm scrub",
    "syncer.copy.copy": "CopyResult",
    "syncer.inspect.browse": "CatResult DiffResult FileInfo RunInfo Side",
    "syncer.inspect.status": "LogResult PathChange SnapshotInfo StatusResult TableChange",
    "syncer.maintain.prune": "PruneResult",
    "syncer.maintain.remove": "RemoveResult",
    "syncer.maintain.scrub": "ScrubResult",
    "syncer.many.fleet": "RunOutcome RunsResult",
    "syncer.many.listing": "LsResult Totals UnsavedJob",
    "syncer.pull.pull": "PullResult",
    "syncer.push.push": "PushResult",
    "syncer.repository.keys": "PasswordRequiredError WrongPasswordError",
    "syncer.resume.start": "StartResult",
    "syncer.sessions.exporting": "ExportResult",
    "syncer.sessions.importing": "ImportResult",
    "syncer.stores.options": "StoreOptions",
}

if TYPE_CHECKING:
    from manifests.base.errors import ConflictError as ConflictError
    from manifests.base.errors import ExitCode as ExitCode
    from manifests.base.errors import NotFoundError as NotFoundError
    from manifests.base.errors import NotResumableError as NotResumableError
    from manifests.base.errors import RunsyncError as RunsyncError
    from manifests.base.errors import UnavailableError as UnavailableError
    from manifests.base.errors import UsageError as UsageError
    from manifests.base.findings import Finding as Finding
    from manifests.base.findings import Session as Session
    from manifests.base.progress import Progress as Progress
    from manifests.contract.adaptation import Adapted as Adapted
    from manifests.local import CheckResult as CheckResult
    from manifests.local import ManifestResult as ManifestResult
    from manifests.local import VerifyResult as VerifyResult
    from manifests.model.manifest import LeftOut as LeftOut
    from manifests.model.report import ErrorInfo as ErrorInfo
    from manifests.model.report import Report as Report
    from manifests.model.report import Result as Result
    from manifests.sessions.git import Checkout as Checkout
    from manifests.sessions.selection import SessionInfo as SessionInfo
    from manifests.sessions.selection import SessionsResult as SessionsResult
    from manifests.sessions.selection import Unread as Unread
    from runsync._api.browse import cat as cat
    from runsync._api.browse import diff as diff
    from runsync._api.browse import ls as ls
    from runsync._api.copying import copy as copy
    from runsync._api.local import check as check
    from runsync._api.local import manifest as manifest
    from runsync._api.local import verify as verify
    from runsync._api.run.checkpointer import Checkpoint as Checkpoint
    from runsync._api.run.job import Job as Job
    from runsync._api.run.job import RunResult as RunResult
    from runsync._api.run.job import run as run
    from runsync._api.sessions import sessions as sessions
    from runsync._api.sync import log as log
    from runsync._api.sync import pull as pull
    from runsync._api.sync import push as push
    from runsync._api.sync import status as status
    from runsync._api.transfer import export as export
    from runsync._api.transfer import import_ as import_
    from runsync._api.upkeep import backup as backup
    from runsync._api.upkeep import prune as prune
    from runsync._api.upkeep import restore as restore
    from runsync._api.upkeep import rm as rm
    from runsync._api.upkeep import scrub as scrub
    from syncer.copy.copy import CopyResult as CopyResult
    from syncer.inspect.browse import CatResult as CatResult
    from syncer.inspect.browse import DiffResult as DiffResult
    from syncer.inspect.browse import FileInfo as FileInfo
    from syncer.inspect.browse import RunInfo as RunInfo
    from syncer.inspect.browse import Side as Side
    from syncer.inspect.status import LogResult as LogResult
    from syncer.inspect.status import PathChange as PathChange
    from syncer.inspect.status import SnapshotInfo as SnapshotInfo
    from syncer.inspect.status import StatusResult as StatusResult
    from syncer.inspect.status import TableChange as TableChange
    from syncer.maintain.prune import PruneResult as PruneResult
    from syncer.maintain.remove import RemoveResult as RemoveResult
    from syncer.maintain.scrub import ScrubResult as ScrubResult
    from syncer.many.fleet import RunOutcome as RunOutcome
    from syncer.many.fleet import RunsResult as RunsResult
    from syncer.many.listing import LsResult as LsResult
    from syncer.many.listing import Totals as Totals
    from syncer.many.listing import UnsavedJob as UnsavedJob
    from syncer.pull.pull import PullResult as PullResult
    from syncer.push.push import PushResult as PushResult
    from syncer.repository.keys import PasswordRequiredError as PasswordRequiredError
    from syncer.repository.keys import WrongPasswordError as WrongPasswordError
    from syncer.resume.start import StartResult as StartResult
    from syncer.sessions.exporting import ExportResult as ExportResult
    from syncer.sessions.importing import ImportResult as ImportResult
    from syncer.stores.options import StoreOptions as StoreOptions
else:
    __all__ = sorted(name for names in _EXPORTS.values() for name in names.split())

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names.split():
                import_module("runsync._process.support").require_posix()
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'runsync' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
