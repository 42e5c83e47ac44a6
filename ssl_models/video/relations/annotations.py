"""The benchmarks' pickled annotations, read by an unpickler that can build nothing but plain containers."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.video.features.names import Names
from ssl_models.video.features.videos import Videos
from ssl_models.video.relations.related import Relations

SUFFIXES = (".pickle", ".pkl")
_MAX_BYTES = 256 << 20
_MAX_VIDEOS_PER_ID = 8


class _PlainUnpickler(pickle.Unpickler):
    """Refuses every class and function but sets, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("builtins", "__builtin__") and name in ("set", "frozenset"):
            return set if name == "set" else frozenset
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_annotation(file: Path) -> Mapping[str, Any]:
    """Return the dictionary that a benchmark's .pickle file holds."""
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        with file.open("rb") as stream:
            return dict(_PlainUnpickler(stream).load().items())
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{file} is no whole pickle of lists, sets and dictionaries ({error}), and nothing in it was run."
        ) from None


@contextmanager
def explaining_layout_errors(file: object) -> Iterator[None]:
    """Turn what goes wrong in walking an annotation of an unknown layout into a `UserError` that names `file`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{file} is no annotation of FIVR, CC_WEB_VIDEO, EVVE or VCDB: {cause}.") from None


class IdLookup:
    """Finds a benchmark's ids among some videos, and collects in `absent` those that are not there."""

    def __init__(self, videos: Videos) -> None:
        self._originals = videos.without_copies()
        self._names = Names([videos.ids[index] for index in self._originals], exact_case=True)
        self.absent: set[str] = set()

    def find(self, name: object) -> int | None:
        """Return the index of the video with this id, or None. VCDB holds some videos twice, and either will do."""
        if not isinstance(name, str | int):
            raise TypeError(f"a video's id is a {type(name).__name__}")
        candidates = self._names.candidates(str(name))
        if not candidates:
            self.absent.add(str(name))
            return None
        if len(candidates) > _MAX_VIDEOS_PER_ID:
            raise UserError(f"The annotation's {name!r} fits {len(candidates):,} videos. Name each file after its id.")
        return int(self._originals[candidates[0]])

    def find_all(self, names: Iterable[object]) -> np.ndarray:
        """Return the rising indices of those of the ids that are there."""
        return np.array(sorted({index for index in map(self.find, names) if index is not None}), np.int64)


def vcdb_relations(annotation: Mapping[str, Any], lookup: IdLookup) -> Relations:
    """Return the pairs of VCDB of which both videos are there, with its distractors as the negatives."""
    pairs = []
    for pair in annotation["video_pairs"]:
        first, second = [lookup.find(name) for name in pair["videos"]]
        if first is not None and second is not None and first != second:
            pairs.append([first, second])
    negatives = lookup.find_all(annotation["negs"])
    return Relations(pairs, are_pairs=True, negatives=negatives, absent=frozenset(lookup.absent))
