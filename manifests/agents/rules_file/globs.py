"""The path patterns of a rules file: `*` and `?` within a name, `**` for any depth."""

import re
from collections.abc import Iterable

from manifests.model.paths import split_root


class Glob:
    """Matches whole paths, from the top of the run or, as `ROOT://...`, of an attached root."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.root, below = split_root(text)
        self._names = below.split("/")
        self.is_literal = not ("*" in below or "?" in below)
        parts = ("(?:[^/]+/)*" if name == "**" else f"{_regex(name)}/" for name in self._names)
        # A final `**` matches a folder's contents, but not the folder itself.
        last = "[^/]+/" if self._names[-1] == "**" else ""
        self._fullmatch = re.compile("".join(parts) + last).fullmatch

    def matches(self, path: str) -> bool:
        root, below = split_root(path)
        return root == self.root and self._fullmatch(f"{below}/") is not None

    def leads_through(self, folder: str, *, at_any_depth: bool = True) -> bool:
        """Whether a match could lie in `folder`. Without `at_any_depth`, `**` does not count."""
        root, below = split_root(folder)
        names = below.split("/")
        for own, name in zip(self._names, names, strict=False):
            if own == "**":
                return at_any_depth and root == self.root
            if not re.fullmatch(_regex(own), name):
                return False
        return root == self.root and len(names) < len(self._names)


def any_matches(globs: Iterable[Glob], path: str) -> bool:
    return any(glob.matches(path) for glob in globs)


def _regex(name: str) -> str:
    return re.sub(r"(\\\*)+", "[^/]*", re.escape(name)).replace(r"\?", "[^/]")
