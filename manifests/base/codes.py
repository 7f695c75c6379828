"""Every finding code, with its default severity, meaning and remedy. The codes are API."""

from typing import Literal, NamedTuple

Severity = Literal["blocks", "unchecked", "warns"]


class Code(NamedTuple):
    severity: Severity
    meaning: str
    remedy: str
    waivable: bool = True
    # The cause is this machine or command line, so `run --or-fresh` must not discard the run.
    is_local: bool = False
    # Describes where the run was when pushed. A pull that adapts paths drops it and checks again.
    is_cured_by_adapting: bool = False


RESTORE = "Copy the run again from its source, or restore it with `runsync pull --force URL DIR`."
_HEAL = "Run `runsync scrub URL`, then push from a good copy; or pull with --salvage."

CODES = {
    # Any run
    "run-empty": Code(
        "blocks", "The directory holds no file.", "Check the path, and that it is mounted.", False
    ),
    "run-live": Code("warns", "An agent is working in the run.", "Stop it before you resume."),
    "pull-unfinished": Code(
        "blocks", "A pull was interrupted.", "Run the same pull again to finish it.", False
    ),
    "run-salvaged": Code(
        "blocks",
        "The directory was pulled with --salvage, and some of its data is missing.",
        "Pull a resumable snapshot; or, to go on as it is, push with --accept run-salvaged.",
    ),
    "completeness-unchecked": Code(
        "warns",
        "There is no earlier manifest to compare with, so lost history may go unnoticed.",
        "Move runs with `runsync push`, or run `runsync manifest DIR` before copying them.",
    ),
    "nested-run": Code(
        "warns",
        "A subfolder is a run of a known agent. It is checked, but a pull does not adapt it.",
        "To move that run so that it resumes elsewhere, push its own folder.",
    ),
    "login-stored": Code(
        "warns",
        "A login was stored before runsync knew the agent.",
        "Replace that key or log in again, and prune the earlier snapshots.",
    ),
    "rules-failed": Code(
        "unchecked",
        "The agent's files are in a format that its rules do not know.",
        "Check that --agent is right, or upgrade runsync.",
    ),
    "rules-unavailable": Code(
        "unchecked",
        "The run was judged by rules that are not on this machine.",
        "Pass them with --agent FILE.toml, or upgrade runsync.",
    ),
    "network-filesystem": Code(
        "warns",
        "Locks on a network filesystem may not show a writer on another machine.",
        "Make sure that no other machine is writing to the run.",
    ),
    "expectation-unmet": Code(
        "blocks", "A fact differs from --expect.", "Check that this is the run that you meant."
    ),
    "version-differs": Code(
        "warns",
        "The agent here is not the version that wrote the run.",
        "Install that version if the resume misbehaves.",
    ),
    "version-newer": Code(
        "warns",
        "A newer agent wrote the run than any that runsync's rules were written for.",
        "Upgrade runsync for rules that know this version.",
    ),
    "not-writable": Code(
        "blocks",
        "This user lacks write access to a file or folder that the agent must write.",
        "Correct the owner or mode with chown or chmod.",
        is_local=True,
    ),
    "path-missing": Code(
        "blocks",
        "The run needs a path outside itself that is not on this machine.",
        "Put it there, or pull again with --map OLD=NEW.",
        is_local=True,
    ),
    # Files
    "file-missing": Code("blocks", "A file that the run needs is absent.", RESTORE),
    "file-changed": Code("blocks", "A file differs from the manifest.", RESTORE, False),
    "file-added": Code(
        "warns", "A file is not in the manifest.", "Remove it, or run `runsync manifest DIR`."
    ),
    "mode-changed": Code(
        "warns", "A file's mode differs from the manifest.", "Restore it with chmod."
    ),
    "file-unreadable": Code(
        "blocks",
        "A file or folder cannot be read.",
        "Correct its permissions, or leave it out with --exclude.",
    ),
    "link-outside": Code(
        "blocks",
        "A file that a resume needs is a link out of the run, so no copy holds its content.",
        "Move the file into the run, or take the folder that holds both as the run.",
    ),
    "file-unstable": Code(
        "warns",
        "A file was rewritten every time it was read.",
        "Try again when the agent writes less often, or leave it out with --exclude.",
    ),
    "index-moving": Code(
        "warns",
        "An index file may be a moment older than the databases.",
        "Push again once the agent has stopped.",
    ),
    "repository-moving": Code(
        "blocks",
        "A git repository was repacked or rewritten every time it was read.",
        "Push again once git has finished, or leave the repository out with --exclude.",
    ),
    "repository-incomplete": Code(
        "warns",
        "An exclude pattern drops objects or refs of a git repository that is stored.",
        "Narrow the pattern, or exclude the whole repository. --reset-excludes forgets it.",
    ),
    "json-invalid": Code("blocks", "The agent cannot load a JSON file.", RESTORE),
    # Databases
    "database-missing": Code("blocks", "A session database is absent.", RESTORE),
    "database-empty": Code("blocks", "A session database holds nothing.", RESTORE),
    "database-corrupt": Code("blocks", "A session database is damaged.", RESTORE),
    "database-unchecked": Code(
        "unchecked",
        "A database is encrypted, or needs an extension to be checked.",
        "Check it with the agent's own tools, then pass --accept database-unchecked.",
    ),
    "database-busy": Code(
        "warns",
        "A database that holds no session was left out, because its writer never paused.",
        "Push again once that program has stopped, or leave it out with --exclude.",
    ),
    "database-withheld": Code(
        "warns",
        "A damaged database was left out, because its logins cannot be removed from it.",
        "To store it for salvage, logins and all, push with --include-logins.",
    ),
    "wal-orphaned": Code("blocks", "A write-ahead log has no database.", RESTORE),
    "wal-missing": Code(
        "blocks",
        "A database lacks the write-ahead log that held its last commits.",
        "Copy the -wal file too, or move the run with `runsync push` and `runsync pull`.",
    ),
    "wal-damaged": Code("blocks", "A write-ahead log lost commits.", RESTORE),
    "wal-stale": Code(
        "blocks",
        "A write-ahead log is older than its database and would roll it back.",
        "Move the -wal and -shm files out of the run before anything opens the database.",
    ),
    # History
    "history-missing": Code("blocks", "An agent or session has lost all its history.", RESTORE),
    "history-not-started": Code(
        "warns",
        "An agent was created but has no history yet.",
        "Expect it to start without its task after a resume.",
    ),
    "history-damaged": Code("blocks", "Part of a history cannot be read.", RESTORE),
    "history-rolled-back": Code(
        "blocks",
        "There is less history than the last resumable manifest recorded.",
        f"{RESTORE} If you meant it, push with --accept history-rolled-back.",
    ),
    "index-stale": Code("blocks", "An index file is older than the database.", RESTORE),
    "no-session": Code(
        "blocks",
        "The agent's folder holds no session, so there is nothing to resume.",
        f"If it had sessions: {RESTORE[0].lower()}{RESTORE[1:]}",
    ),
    "session-missing": Code(
        "blocks",
        "The session asked for is not in the run.",
        "List the sessions with `runsync check DIR`.",
        is_local=True,
    ),
    # Strix
    "report-missing": Code(
        "warns",
        "A finding has no Markdown report, and Strix will not write it again.",
        "Copy the file from the source; vulnerabilities.json still holds its content.",
    ),
    "report-unlisted": Code(
        "blocks",
        "A Markdown report is not in vulnerabilities.json, so a new finding would overwrite it.",
        "Restore vulnerabilities.json, or move the report out of the run.",
    ),
    "usage-missing": Code(
        "warns", "The cost so far is not recorded.", "Expect cost and budget to restart at 0."
    ),
    # Sessions
    "session-not-resumable": Code(
        "blocks",
        "The agent would refuse this session in its present state.",
        "Choose another session with --session.",
    ),
    "session-unchecked": Code(
        "unchecked",
        "A session is stored in a place or a format that runsync cannot check.",
        "Check it with the agent's own tools, then pass --accept session-unchecked.",
    ),
    "session-inconsistent": Code(
        "warns",
        "A session's metadata is inconsistent, but the agent can still resume it.",
        "Resume it, and check that the agent still has its history.",
    ),
    "session-gone": Code(
        "warns",
        "A session in the last resumable manifest is no longer here.",
        f"If nobody deleted it: {RESTORE[0].lower()}{RESTORE[1:]}",
    ),
    "session-suspended": Code(
        "warns",
        "A session was stopped in mid-turn, and the agent will continue it with no prompt.",
        "Start the agent on only one copy of the run, or both will do the work.",
    ),
    "agent-unfit": Code(
        "blocks",
        "The agent's release on this machine cannot continue the session.",
        "Install the release that wrote it.",
        is_local=True,
    ),
    "tool-call-unanswered": Code(
        "warns",
        "A session ends in a tool call with no result.",
        "Resume it with an agent version that supplies the missing result.",
    ),
    "history-rejected": Code(
        "warns",
        "A history holds something that the model's API refuses, unless the agent mends it.",
        "If the resume fails with a 400 error, rewind the session to before that entry.",
    ),
    "file-newer-than-read": Code(
        "warns",
        "A project file is newer than the agent's last read of it.",
        "Expect the agent to read it again before it writes; copy with mtimes to avoid that.",
    ),
    "schema-mismatch": Code("blocks", "A database's tables contradict its migrations.", RESTORE),
    "schema-newer": Code(
        "warns",
        "The run has migrations, tables, entries or files that runsync does not know.",
        "Resume with the version that wrote it.",
    ),
    "run-locked": Code(
        "blocks",
        "Another process holds a lock that the agent needs.",
        "Stop that process.",
        is_local=True,
    ),
    "storage-off": Code(
        "blocks",
        "A variable in this environment makes the agent keep sessions in memory only.",
        "Change the variable that the message names.",
        is_local=True,
    ),
    "checkpoint-gone": Code(
        "warns",
        "The checkpoint file is gone: the run is complete, or will start afresh.",
        f"If it was not complete: {RESTORE[0].lower()}{RESTORE[1:]}",
    ),
    "rule-broken": Code("blocks", "A rule in the user's rules file does not hold.", RESTORE),
    # Transcripts and Archon
    "transcript-missing": Code("blocks", "A provider's session file is absent.", RESTORE),
    "transcript-misplaced": Code(
        "blocks",
        "A session file is not where the provider will look for it.",
        "Move the run with `runsync push` and `runsync pull --map OLD=NEW`.",
        is_local=True,
        is_cured_by_adapting=True,
    ),
    "transcript-torn": Code(
        "warns",
        "A session file ends in half a line, which the provider drops.",
        "Expect that last entry to be missing after a resume.",
    ),
    "transcript-behind": Code(
        "blocks", "A session file ends before entries that the agent's database has seen.", RESTORE
    ),
    "transcript-ignored": Code(
        "warns",
        "The agent does not read a session file, such as a file syncer's conflict copy.",
        "Keep the copy that you want under the session's own name, and move the other away.",
    ),
    "provider-missing": Code(
        "blocks",
        "The agent's settings do not define the model provider that a session uses.",
        "Add it. If you define it on the command line, pass --accept provider-missing.",
        is_local=True,
    ),
    "settings-invalid": Code(
        "blocks", "The agent cannot read its settings.", "Correct the file.", is_local=True
    ),
    "transcript-expiring": Code(
        "warns",
        "A session file is old enough for the provider to delete it.",
        "Touch the file before you start the provider.",
    ),
    "run-moved": Code(
        "blocks",
        "The run was moved, and still records the paths of its old location.",
        "Push it with --map OLD=NEW and pull it, which rewrites them.",
        is_local=True,
        is_cured_by_adapting=True,
    ),
    "worktree-broken": Code(
        "blocks",
        "A git worktree and its repository do not point to each other.",
        "Run `git worktree repair WORKTREE` in the repository.",
        is_local=True,
    ),
    "source-changed": Code("blocks", "A captured workflow differs from its digest.", RESTORE),
    # Stores and syncing
    "stored-bytes-damaged": Code(
        "blocks", "A file's stored bytes are missing or wrong.", _HEAL, False
    ),
    "record-damaged": Code(
        "blocks",
        "A record of the store's log cannot be read.",
        "Push from a good copy, or pull with --fallback.",
        False,
    ),
    "not-encrypted": Code(
        "warns",
        "The stored run is not encrypted, although a password was given or its neighbours are.",
        "If it should be, do not trust this store; push to a new URL with --encrypt.",
    ),
    "work-set-aside": Code(
        "warns",
        "A pull moved files to .runsync/replaced/, because the store's history lacks their work.",
        "Copy back what you still need, push, and delete that folder.",
    ),
    "setting-not-stored": Code(
        "warns",
        "A pull kept this machine's own setting, and no push has stored it yet.",
        "The next push of any change stores it. pull --take NAME installs the stored one.",
    ),
    "local-change": Code(
        "blocks",
        "A pull would overwrite or mix with a change made here.",
        "",
        False,
    ),
}
