"""The two flags that shape an index: --exclude leaves files out, and --name-pattern reads their paths."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.index import Index, texts


class Exclusion:
    """The globs of --exclude. Each may match a file or a folder, at any depth and in any letter case.

    It is false if there are no globs.

    Attributes:
        unmatched: The globs that have left nothing out so far.
    """

    def __init__(self, globs: Sequence[str] = ()) -> None:
        self._expressions = {glob: _compile_glob(glob) for glob in globs}
        self.unmatched = set(globs)

    def __bool__(self) -> bool:
        return bool(self._expressions)

    def leaves_out(self, path: str) -> bool:
        """Return whether any glob matches the path, and count those that do as matched."""
        matching = {glob for glob, expression in self._expressions.items() if expression.match(f"/{path}/")}
        self.unmatched -= matching
        return bool(matching)

    def kept(self, paths: Sequence[str], location: object) -> list[int]:
        """Return the indices of the paths that no glob matches. Refuse to leave nothing of `location`."""
        indices = [index for index, path in enumerate(paths) if not self.leaves_out(path)]
        if len(paths) and not indices:
            raise UserError(f"--exclude {' '.join(self._expressions)} leaves nothing of {location}.")
        return indices

    def apply(self, index: Index) -> Index:
        """Return the samples of an index whose paths no glob matches."""
        if not self:
            return index
        return index.take(np.array(self.kept(index.paths.tolist(), index.location), np.int64))


def refuse_unmatched(globs: Collection[str]) -> None:
    """Refuse globs of --exclude that have matched nothing, since they are probably misspelt."""
    if globs:
        raise UserError(
            f"--exclude {min(globs)} matches no file. A glob is compared with the paths below the source, as in "
            "'*.png', 'drafts' or 'train/*_old.jpg'. Put it in quotes, so that the shell leaves it alone."
        )


def with_name_pattern(index: Index, pattern: str | None) -> Index:
    """Replace the labels, groups and splits by what the pattern's named groups find in each path."""
    if pattern is None:
        return index
    expression = re.compile(pattern)
    matches = []
    for path in index.paths.tolist():
        match = expression.search(path)
        if match is None:
            raise UserError(
                f"--name-pattern {pattern} does not match {path} in {index.location}. Change the pattern, or leave "
                "such files out with --exclude."
            )
        matches.append(match)

    columns = {name: texts(match[name] or "" for match in matches) for name in expression.groupindex}
    if "label" in columns:
        index = replace(index, labels=columns["label"], declared_classes=())
    if "split" in columns:
        index = replace(index, splits=columns["split"])
    if "group" in columns:
        index = replace(index, groups=columns["group"], group_kind="groups of --name-pattern", groups_are_given=True)
    return index


def _compile_glob(glob: str) -> re.Pattern[str]:
    """Return an expression that matches "/path/" if the glob matches any whole parts of the path."""
    plain_glob = glob.replace("\\", "/").removeprefix("./").strip("/")
    return re.compile(fnmatch.translate(f"*/{plain_glob}/*"), re.IGNORECASE)
