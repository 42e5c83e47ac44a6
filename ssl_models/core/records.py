"""Recognise the files and folders that ssl_models wrote, so that they are neither a user's files nor data.

A folder is known by its record, the file that its command writes first. A record or a report is known by its name and
its first keys, since a user's own file may well be called `index.json`. Only the start of a file is read, so this is
quick for a large one and also works for one that was cut short.
"""

import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

log = logging.getLogger(__name__)

Kind = Literal[
    "a run", "embeddings", "a feature store", "predictions", "predicted classes", "an export", "imported weights"
]
"""The kinds of output folder, as messages call them."""

PAGE_START = "<!DOCTYPE html>\n<!-- A report of ssl_models -->\n"
"""How each of our HTML reports begins."""

PLOT_MARK = "A plot of ssl_models"
"""What each of our plots has among its PNG metadata."""

_START_BYTES = 4096
"""How much of a file is read to recognise it."""

_ANY_KEY = "*"


class _Record(NamedTuple):
    """A file that marks its folder as one of ours."""

    kind: Kind
    first_keys: tuple[str, ...] = ()
    """The keys with which its JSON object begins."""
    fragment: bytes = b""
    """For a file that is no JSON, the bytes that its start contains."""

    def matches(self, start: bytes) -> bool:
        """Return whether a file that begins with these bytes is this record."""
        if self.fragment:
            return self.fragment in start
        return _has_outline(start, ("{", *self.first_keys))


_RECORDS = {
    "environment.json": _Record("a run", ("ssl_models",)),
    "summary.json": _Record("a run", ("format_version", "step")),
    "checkpoints/step-*/state.json": _Record("a run", ("format_version", "step")),
    "index.json": _Record("embeddings", ("format_version", "weights")),
    "embeddings-00000.safetensors": _Record("embeddings", fragment=rb'"identity":"[{\"network'),
    "store.json": _Record("a feature store", ("format_version", "weights")),
    "predictions.json": _Record("predictions", ("format_version", "network")),
    "classes.json": _Record("predicted classes", ("format_version", "classifier")),
    "export.json": _Record("an export", ("format_version", "format")),
}
"""By a glob for the path in the output folder. Imported weights have no record, so their folder is never reused."""

_RESEMBLING_DATA: dict[Kind, tuple[str, ...]] = {
    "a run": ("source.zip", "wandb"),
    "embeddings": ("neighbours.png", "dense.png"),
    "predictions": ("side-by-side", "overlays", "worst", "probabilities"),
}
"""The files and folders in each kind of output that could pass for data. Predictions also have one for each task."""

_REPORT_OUTLINES = (
    ("{", "format_version", "protocol"),  # Scores.
    ("{", _ANY_KEY, "{", "images", "total_bytes"),  # A check of images, by split.
    ("{", _ANY_KEY, "{", "videos", "total_bytes"),  # A check of videos.
    ("[", "{", "video", "score", "video_span"),  # The hits of a search.
    ("[", "{", "items", "["),  # Groups of duplicates.
)
"""The brackets and keys with which each kind of JSON report begins."""


def kinds_in(folder: Path) -> set[Kind]:
    """Return the kinds of output whose records lie in `folder`."""
    kinds = set()
    for pattern, record in _RECORDS.items():
        if any(record.matches(_start_of(file)) for file in folder.glob(pattern)):
            kinds.add(record.kind)
    return kinds


def is_report(file: Path) -> bool:
    """Return whether `file` is one that --json, --html or --plot wrote."""
    start = _start_of(file)
    is_empty_list = b"".join(start.split()) == b"[]"  # A search without hits.
    is_plot = start.startswith(b"\x89PNG") and PLOT_MARK.encode() in start
    if is_empty_list or is_plot or start.startswith(PAGE_START.encode()):
        return True
    return any(_has_outline(start, outline) for outline in _REPORT_OUTLINES)


def users_files(root: Path, paths: Sequence[str], is_whole: bool = True) -> list[str]:
    """Return those of `paths`, which are relative to `root`, that ssl_models did not write.

    Unless the listing `is_whole` and so includes the records, they are looked for in the folders above its files.
    """

    def read(path: str, count: int) -> bytes:
        with (root / path).open("rb") as file:
            return file.read(count)

    possible_records = paths if is_whole else _possible_records_above(paths)
    outputs = outputs_among(possible_records, read)
    if not outputs:
        return list(paths)
    return [paths[row] for row in without_outputs(paths, outputs, root)]


def outputs_among(paths: Iterable[str], read: Callable[[str, int], bytes]) -> set[str]:
    """Return the files and folders that lie beside a record in `paths`, and that could pass for data.

    Args:
        paths: A listing of a folder or an archive.
        read: Returns at least so many bytes of a file, or all of them for -1.
    """
    outputs: set[str] = set()
    for path in paths:
        if not path.endswith((".json", ".safetensors")):
            continue
        folder, slash, name = path.rpartition("/")
        record = _RECORDS.get(name)
        if record is None:
            continue
        with suppress(OSError, ValueError, KeyError):
            if record.matches(read(path, _START_BYTES)):
                entries = list(_RESEMBLING_DATA.get(record.kind, ()))
                if record.kind == "predictions":
                    entries += json.loads(read(path, -1))["tasks"]
                outputs |= {folder + slash + entry for entry in entries}
    return outputs


def without_outputs(paths: Sequence[str], outputs: set[str], location: object) -> list[int]:
    """Return the rows of `paths` that are not `outputs` and lie in none of them, and log how many were left out."""
    folders = tuple(f"{output}/" for output in outputs)
    rows = [row for row, path in enumerate(paths) if path not in outputs and not path.startswith(folders)]
    if len(rows) < len(paths):
        log.info(f"{len(paths) - len(rows):,} file(s) in {location} were written by ssl_models, and are not data.")
    return rows


def _possible_records_above(paths: Sequence[str]) -> list[str]:
    """Return the path that each record would have in each folder above one of `paths`."""
    folders: set[Path] = set()
    for parent in set(map(os.path.dirname, paths)):
        folders.add(Path(parent))
        folders.update(Path(parent).parents)
    return [(folder / name).as_posix() for folder in folders for name in _RECORDS]


def _start_of(file: Path) -> bytes:
    """Return the first bytes of a file, or none if it is no regular file or cannot be read."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(_START_BYTES)
    return b""


def _has_outline(start: bytes, wanted: Sequence[str]) -> bool:
    """Return whether the start of a file is JSON whose first brackets and keys are the `wanted` ones."""
    text = start[:_START_BYTES].decode(errors="replace")
    if not text.startswith(wanted[0]):
        return False
    outline = _outline(text, len(wanted))
    if len(outline) < len(wanted):
        return False
    return all(expected in (actual, _ANY_KEY) for actual, expected in zip(outline, wanted, strict=True))


def _outline(text: str, length: int) -> list[str]:
    """Return up to `length` of the first brackets and keys in JSON: `{`, `a`, `b`, `[` for `{"a": 1, "b": [2`."""
    outline: list[str] = []
    position = 0
    with suppress(ValueError):  # The text may end within a string.
        while position < len(text) and len(outline) < length:
            character = text[position]
            if character == '"':
                string, position = json.JSONDecoder().raw_decode(text, position)
                is_key = text.startswith(":", position)
                if is_key:
                    outline.append(string)
            else:
                if character in "{}[]":
                    outline.append(character)
                position += 1
    return outline
