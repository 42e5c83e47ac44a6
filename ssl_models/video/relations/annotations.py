"""The benchmarks' pickled annotations, read by an unpickler that can build nothing but plain containers."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.video.features.videos import Names, Videos
from ssl_models.video.relations.related import Relations

SUFFIXES = (".pickle", ".pkl")
_MOST_BYTES = 256 << 20
_MOST_COPIES = 8


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("builtins", "__builtin__") and name in ("set", "frozenset"):
            return set if name == "set" else frozenset
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_annotation(file: Path) -> Mapping[str, Any]:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES:,} bytes")
        with file.open("rb") as stream:
            return dict(_Unpickler(stream).load().items())
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{file} is no whole pickle of lists, sets and dictionaries ({error}), and nothing in it was run."
        ) from None


@contextmanager
def following_layout(file: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{file} is no annotation of FIVR, CC_WEB_VIDEO, EVVE or VCDB: {cause}.") from None


class Listed:
    """Finds a benchmark's ids among some videos, and remembers those that are absent."""

    def __init__(self, videos: Videos) -> None:
        originals = videos.without_copies()
        self._names, self._originals = Names([videos.ids[x] for x in originals], exact_case=True), originals
        self.absent: set[str] = set()

    def one(self, name: object) -> int | None:
        """VCDB holds some videos twice, and either copy will do."""
        if not isinstance(name, str | int):
            raise TypeError(f"a video's id is a {type(name).__name__}")
        if not (found := self._names.candidates(str(name))):
            self.absent.add(str(name))
        elif len(found) > _MOST_COPIES:
            raise UserError(f"The annotation's {name!r} fits {len(found):,} videos. Name each file after its id.")
        return int(self._originals[found[0]]) if found else None

    def many(self, names: Any) -> np.ndarray:
        return np.array(sorted({found for found in map(self.one, names) if found is not None}), np.int64)


def vcdb_relations(annotation: Mapping[str, Any], listed: Listed) -> Relations:
    pairs = ([listed.one(name) for name in pair["videos"]] for pair in annotation["video_pairs"])
    whole = [[first, second] for first, second in pairs if first is not None and second is not None and first != second]
    negatives = listed.many(annotation["negs"])
    return Relations(whole, are_pairs=True, negatives=negatives, absent=frozenset(listed.absent))
