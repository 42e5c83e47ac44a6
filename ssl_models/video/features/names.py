"""Finding a video by a name that a user or a benchmark wrote, which is seldom exactly its id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from ssl_models.core.errors import UserError

VIDEO_SUFFIXES = {"mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "wmv", "mpg", "mpeg", "ts", "mts", "m2ts"}
VIDEO_SUFFIXES |= {"3gp", "ogv", "ogm", "3g2", "asf", "divx", "dv", "f4v", "h264", "h265", "hevc", "ivf", "m2t", "m2v"}
VIDEO_SUFFIXES |= {"mpe", "mxf", "nut", "qt", "rm", "rmvb", "vob", "y4m"}
_SUFFIX = re.compile(rf"\.({'|'.join(VIDEO_SUFFIXES)})$")

_VideosByPath = dict[tuple[str, ...], list[tuple[int, str]]]
"""From a path's folders and stem to the index and the suffix of each video that has them."""


class Names:
    """Looks videos up by name.

    A name may differ from its id in letter case and slashes, lack its suffix or folders, or have more folders. With
    `exact_case` it may not differ in case, since that tells apart YouTube's ids, which the benchmarks use.
    """

    def __init__(self, ids: Sequence[str], exact_case: bool = False) -> None:
        self._ids = ids
        self._index_of = {name: index for index, name in enumerate(ids)}
        self._exact_case = exact_case

    def exactly(self, name: str) -> int | None:
        """Return the index of the video whose id is exactly `name`, if there is one."""
        return self._index_of.get(name)

    def find(self, name: str) -> int | None:
        """Return the index of the video that `name` means, or None. An ambiguous name raises `UserError`."""
        candidates = self.candidates(name)
        if len(candidates) > 1:
            first, second = (self._ids[index] for index in candidates[:2])
            raise UserError(f"{name!r} may be {first} or {second}. Write its whole path.")
        return candidates[0] if candidates else None

    def candidates(self, name: str) -> list[int]:
        """Return the indices of the videos that `name` may mean. Those that share the most folders with it win."""
        if name in self._index_of:
            return [self._index_of[name]]
        parts, suffix = self._split(name)
        by_path_end, by_whole_path = self._by_parts
        for dropped_folders in range(len(parts)):
            # The whole name may be the end of an id, or the end of the name may be a whole id.
            lookup = by_whole_path if dropped_folders else by_path_end
            matches = [
                index
                for index, id_suffix in lookup.get(parts[dropped_folders:], ())
                if suffix == id_suffix or not suffix or not id_suffix
            ]
            if matches:
                return matches
        return []

    @cached_property
    def _by_parts(self) -> tuple[_VideosByPath, _VideosByPath]:
        """The videos by each end of their paths, and by their whole paths."""
        by_path_end: _VideosByPath = defaultdict(list)
        by_whole_path: _VideosByPath = defaultdict(list)
        for index, name in enumerate(self._ids):
            parts, suffix = self._split(name)
            by_whole_path[parts].append((index, suffix))
            for start in range(len(parts)):
                by_path_end[parts[start:]].append((index, suffix))
        return by_path_end, by_whole_path

    def _split(self, name: str) -> tuple[tuple[str, ...], str]:
        """Return a name's normalised folders and stem, and its video suffix or ""."""
        name = unicodedata.normalize("NFC", name).strip().replace("\\", "/")
        match = _SUFFIX.search(name.lower())
        suffix = match[0] if match else ""
        name = name[: len(name) - len(suffix)]
        if not self._exact_case:
            name = name.casefold()
        *folders, stem = name.split("/")
        if stem.isdecimal():
            stem = stem.lstrip("0")  # Spreadsheets drop a number's leading zeros.
        return (*(folder for folder in folders if folder not in ("", ".")), stem), suffix
