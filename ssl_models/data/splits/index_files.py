"""Writing an index as a CSV file, which `--data` reads back to the same run."""

import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.storage import write_atomically
from ssl_models.data.formats.spreadsheets import FORMULA_STARTS, text_cell
from ssl_models.data.images import ALONE, UNLABELLED, Images, class_name
from ssl_models.data.sources.path_lists import INDEX_COLUMNS, QUOTED_PATH
from ssl_models.data.splits.patients import groups_of
from ssl_models.data.volumes.names import SERIES_ENDING, are_slices, file_name_of

_SPECIAL_PATH_STARTS = ("#", "~", "'", '"', QUOTED_PATH, *FORMULA_STARTS)
"""A path that begins so would mean something else, to the index's reader or to a spreadsheet."""

LabelCells = Mapping[str, Sequence[str]]
"""The columns of label files of one split: for each column's name, a path for each image, or ""."""


def write_index(file: Path, splits: Mapping[str, tuple[Images, LabelCells]]) -> int:
    """Write a row for each image or volume of each split, and return the number of rows.

    A file that holds anything else is never replaced, since users edit their index.
    """
    folder = os.path.join(os.path.abspath(file.parent), "")
    splits = {name: _one_slice_of_each_volume(images, cells) for name, (images, cells) in splits.items()}
    content = _as_csv(splits, folder).encode(errors="surrogateescape")
    if file.exists() and file.stat().st_size and file.read_bytes() != content:
        raise UserError(f"--index is {file}, which exists and holds something else. Remove it, or give another name.")
    write_atomically(file, content)
    return sum(len(images) for images, _ in splits.values())


def _one_slice_of_each_volume(images: Images, cells: LabelCells) -> tuple[Images, LabelCells]:
    """Return the slices that stand for their volumes, with their cells. Other images stay as they are."""
    if not are_slices(images):
        return images, cells
    last_slices = {file_name_of(images.name(index)): index for index in range(len(images))}
    if any(name.endswith(SERIES_ENDING) for name in last_slices):
        raise UserError("An index names files, and a DICOM series is a folder. Leave out --index.")
    indices = list(last_slices.values())
    return images.take(np.array(indices)), {
        name: [column[index] for index in indices] for name, column in cells.items()
    }


def _as_csv(splits: Mapping[str, tuple[Images, LabelCells]], folder: str) -> str:
    label_columns = list(dict.fromkeys(name for _, cells in splits.values() for name in cells))
    # A column of label files must not pass for one of the index's own columns.
    label_headers = [f"{name}_file" if name in INDEX_COLUMNS else name for name in label_columns]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*INDEX_COLUMNS, *map(text_cell, label_headers)])
    for split, (images, cells) in splits.items():
        label_paths = [cells[name] for name in label_columns]
        writer.writerows(_rows(split, images, label_paths, folder))
    return text.getvalue()


def _rows(split: str, images: Images, label_paths: Sequence[Sequence[str]], folder: str) -> Iterator[list[str]]:
    """Yield each image's cells: its path, label, split and group, and then its files of labels."""
    # A class such as "None" or "3.0" would be read back as something else, unless it is marked as literal.
    class_cells = [text_cell(name, is_literal=class_name(name) != name) for name in images.classes]
    for index, (label, group) in enumerate(zip(images.labels.tolist(), _group_names(images), strict=True)):
        yield [
            _path_cell(images.name(index), folder),
            "" if label == UNLABELLED else class_cells[label],
            text_cell(split),
            text_cell(group),
            *(_path_cell(paths[index], folder) for paths in label_paths),
        ]


def _group_names(images: Images) -> list[str]:
    """Return the name of each image's group, or ""."""
    groups = images.groups if are_slices(images) else groups_of(images)
    if groups is None:
        return [""] * len(images)
    return ["" if code == ALONE else groups.names[code] for code in groups.codes.tolist()]


def _path_cell(name: str, folder: str) -> str:
    """Return the cell for a path: relative to the index's `folder` if it lies below that, so both can move together."""
    path = file_name_of(name).removeprefix(folder)
    has_plain_characters = path.isprintable() and "\\" not in path and path == path.strip()
    if has_plain_characters and not path.startswith(_SPECIAL_PATH_STARTS):
        return path
    return QUOTED_PATH + quote(path, errors="surrogateescape")
