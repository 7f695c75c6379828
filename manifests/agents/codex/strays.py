"""Files among the rollouts that Codex does not look at, because of their names."""

from collections.abc import Iterator, Mapping

from manifests.agents.codex.detect import is_codex_rollout
from manifests.agents.codex.rollout import Name, Rollout, read_rollout
from manifests.agents.kit.detection import matches
from manifests.base.findings import Finding, finding
from manifests.contract.view import RunView

_STORE = r"(?:archived_)?sessions/(?:[^./][^/]*/)*[^./][^/]*"  # without hidden files and folders
_LOOSE = r"(?:\d+/){0,3}rollout-[^/]*"  # when the run is a folder of rollouts


def stray_files(view: RunView) -> list[str]:
    others = (path for path in view.entries if not is_codex_rollout(path))
    return [p for p in others if view.has_file(p) and matches(f"{_STORE}|{_LOOSE}", p)]


def check_stray(view: RunView, path: str, rollouts: Mapping[str, Rollout]) -> Iterator[Finding]:
    """`rollouts` has those with proper names, by key."""
    if not (".jsonl" in path or view.head(path, 1) == b"{"):
        return
    stray = read_rollout(view, path)
    if not stray.id:
        return
    # A file syncer adds its remark to the end of the name, or before the extension.
    twins = [each for key, each in rollouts.items() if key in path and each.id == stray.id]
    twin = max(twins, key=lambda each: Name.of(each.path).segment, default=None)
    if twin is None:
        message = "is a rollout under a name or in a folder that Codex does not search"
        remedy = "Name it sessions/YYYY/MM/DD/rollout-YYYY-MM-DDThh-mm-ss-ID.jsonl to resume it."
        yield finding("transcript-ignored", message, path, remedy=remedy)
    elif stray.entries > twin.entries:
        message = "is a copy with more entries than the rollout that Codex reads"
        found = finding("transcript-ignored", message, path, session=stray.id, severity="blocks")
        # A backup that the user made before trimming a rollout is longer too.
        yield found if "conflict" in path.lower() else found.as_warning()
    else:
        message = "is a copy of a rollout, which Codex does not read"
        yield finding("transcript-ignored", message, path, session=stray.id)
