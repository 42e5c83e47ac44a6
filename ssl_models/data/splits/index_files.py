"""Writing an index as a CSV file, which `--data` reads back to the same run."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from ssl_models.core.errors import UserError
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import UNLABELLED, Images, class_name
from ssl_models.data.sources.path_lists import INDEX_COLUMNS, LITERAL, QUOTED_PATH
from ssl_models.data.splits.holdout import group_names

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_OTHER_MEANINGS = ("#", "~", "'", '"', QUOTED_PATH, *_FORMULA_STARTS)

LabelCells = Mapping[str, Sequence[str]]
"""For each further column, a path for each image of a split, or ""."""


def write_index(file: Path, splits: Mapping[str, tuple[Images, LabelCells]]) -> int:
    """Return the number of rows. A file that holds anything else is never replaced, since users edit their index."""
    folder = os.path.join(os.path.abspath(file.parent), "")
    columns = list(dict.fromkeys(name for _, cells in splits.values() for name in cells))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # A further column may not pass for one of the first four.
    writer.writerow(
        [*INDEX_COLUMNS, *(_as_text(f"{name}_file" if name in INDEX_COLUMNS else name) for name in columns)]
    )
    for split, (images, cells) in splits.items():
        writer.writerows(_rows(split, images, [cells[name] for name in columns], folder))
    content = text.getvalue().encode(errors="surrogateescape")
    if file.exists() and file.stat().st_size and file.read_bytes() != content:
        raise UserError(f"--index is {file}, which exists and holds something else. Remove it, or give another name.")
    write_atomically(file, content)
    return sum(len(images) for images, _ in splits.values())


def _rows(split: str, images: Images, label_columns: Sequence[Sequence[str]], folder: str) -> Iterator[list[str]]:
    labels = [_as_text(name, is_literal=class_name(name) != name) for name in images.classes]
    for at, (label, group) in enumerate(zip(images.labels.tolist(), group_names(images), strict=True)):
        yield [
            _as_path(images.name(at), folder),
            "" if label == UNLABELLED else labels[label],
            _as_text(split),
            _as_text(group),
            *(_as_path(cells[at], folder) for cells in label_columns),
        ]


def _as_text(value: str, is_literal: bool = False) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = value.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value)
    return LITERAL + value if is_literal or is_formula or value.startswith(LITERAL) else value


def _as_path(name: str, folder: str) -> str:
    """Return it relative to the index's `folder` if it lies below that, so that the two can move together."""
    path = name.removeprefix(folder)
    is_plain = path.isprintable() and "\\" not in path and path == path.strip() and not path.startswith(_OTHER_MEANINGS)
    return path if is_plain else QUOTED_PATH + quote(path, errors="surrogateescape")
