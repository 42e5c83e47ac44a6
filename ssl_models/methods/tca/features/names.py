"""From a video's name, as a label file or a person writes it, to its place among the ids."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from ssl_models.errors import UserError
from ssl_models.methods.tca.extraction.suffixes import VIDEO_SUFFIXES

_SUFFIX = re.compile(rf"\.({'|'.join(VIDEO_SUFFIXES)})$")


class Names:
    """A name may differ from its id in letter case and slashes, lack its suffix or folders, or have more folders.

    With `exact_case` it may not differ in case: YouTube's ids, which the benchmarks use, do.
    """

    def __init__(self, ids: Sequence[str], exact_case: bool = False) -> None:
        self._ids, self._exact, self._exact_case = ids, {name: index for index, name in enumerate(ids)}, exact_case

    def find(self, name: str) -> int | None:
        found = self.candidates(name)
        if len(found) > 1:
            raise UserError(f"{name!r} may be {self._ids[found[0]]} or {self._ids[found[1]]}. Write its whole path.")
        return found[0] if found else None

    def candidates(self, name: str) -> list[int]:
        if name in self._exact:
            return [self._exact[name]]
        parts, ending = self._split(name)
        found = []
        for index, own_parts, own_ending in self._by_stem.get(parts[-1], ()):
            shared = min(len(parts), len(own_parts))
            if parts[-shared:] == own_parts[-shared:] and (ending == own_ending or not (ending and own_ending)):
                found.append((shared, index))
        return [index for shared, index in found if shared == max(found)[0]]

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[int, list[str], str]]]:
        by_stem = defaultdict(list)
        for index, name in enumerate(self._ids):
            parts, ending = self._split(name)
            by_stem[parts[-1]].append((index, parts, ending))
        return by_stem

    def _split(self, name: str) -> tuple[list[str], str]:
        """The folders and stem, and the suffix. Spreadsheets drop a number's leading zeros."""
        name = unicodedata.normalize("NFC", name).strip().replace("\\", "/")
        ending = found[0] if (found := _SUFFIX.search(name.lower())) else ""
        name = name[: len(name) - len(ending)]
        *folders, stem = (name if self._exact_case else name.casefold()).split("/")
        stem = stem.lstrip("0") if stem.isdecimal() else stem
        return [*(folder for folder in folders if folder not in ("", ".")), stem], ending
