"""What the folders of an index say where nothing else does: its splits, its classes and its groups."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from ssl_models.data.images import Images
from ssl_models.data.index import WHOLE, Index, Splits, Texts, numbered, texts
from ssl_models.data.sources.split_names import is_split_layout, is_split_name
from ssl_models.data.stores import Rows

log = logging.getLogger(__name__)

Folder = tuple[str, ...]
"""The parts of a folder's path."""


class _Folders:
    """The folders of some paths. The work is done once for each folder, since a million paths share a few.

    Attributes:
        shared: The innermost folder that holds all paths.
        below_shared: The distinct folders, without `shared`.
        codes: For each path, its folder as an index into `below_shared`.
    """

    def __init__(self, paths: Texts) -> None:
        self.codes, names = numbered([path.rpartition("/")[0] for path in paths.tolist()])
        folders = [tuple(name.split("/")) if name else () for name in names]
        self.shared = _common_start(folders)
        self.below_shared = [folder[len(self.shared) :] for folder in folders]

    def names_at(self, depth: int) -> list[str]:
        """Return each distinct folder's part at that depth below the shared one, or "" if it is not as deep."""
        return [folder[depth] if depth < len(folder) else "" for folder in self.below_shared]

    def column_at(self, depth: int) -> Texts:
        """Return the same as `names_at`, but for each path."""
        return texts(self.names_at(depth))[self.codes]


def splits_of(index: Index) -> Splits:
    """Return, for each split of `parts_of`, a function that gives its `Images`."""
    return {name: partial(_images_of, make_part) for name, make_part in parts_of(index).items()}


def parts_of(index: Index, has_classes: bool = True) -> dict[str, Callable[[], Index]]:
    """Return, for each split, a function that gives its rows with their classes and groups.

    A source without splits is offered as `WHOLE`, and each of its top folders by its name, for --split.
    """
    if index.splits is None:
        splits, has_splits = _splits_by_folders(_Folders(index.paths))
    else:
        splits = index.splits
        has_splits = True

    rows_by_split = _rows_by_name(splits)
    in_no_split = rows_by_split.pop("", np.zeros(0, np.int64))
    parts: dict[str, Callable[[], Index]] = {
        name: partial(_part, index, rows, name, has_classes) for name, rows in rows_by_split.items()
    }
    if not has_splits or not parts:
        parts[WHOLE] = partial(with_folders, index, WHOLE, has_classes)
    elif len(in_no_split):
        example = index.paths[in_no_split[0]]
        log.info(
            f"{len(in_no_split):,} image(s) of {index.location} are in no split, such as {example}. They are left out."
        )
    return parts


def with_folders(index: Index, split: str, has_classes: bool = True) -> Index:
    """Fill in the classes and groups that the source does not give, for the index of one split.

    An image's class is the first folder below those that all images share. Its group is its folder at the first depth
    at which the images of a class lie in several: the patient in `ill/patient_7/slice_1.png`.
    """
    needs_classes = has_classes and index.labels is None
    if not needs_classes and index.groups is not None:
        return index
    folders = _Folders(index.paths)
    if needs_classes:
        enclosing = _enclosing_folders(folders.shared, split, index.location)
        index = replace(index, labels=folders.column_at(0), folders=enclosing)
    if index.groups is None:
        depth = _first_branching_depth(folders, index.labels)
        if depth is not None:
            index = replace(index, groups=folders.column_at(depth), group_kind="folders", groups_are_given=False)
    return index


def _images_of(make_part: Callable[[], Index]) -> Images:
    return make_part().images()


def _part(index: Index, rows: Rows, split: str, has_classes: bool) -> Index:
    return with_folders(index.take(rows), split, has_classes)


def _common_start(folders: Sequence[Folder]) -> Folder:
    return tuple(os.path.commonprefix(folders))  # noqa: RUF071 (It compares tuples part by part.)


def _splits_by_folders(folders: _Folders) -> tuple[Texts, bool]:
    """Return each path's split and True, for train/cat/ or cat/train/. Else return its top folder and False."""
    if is_split_layout(set(folders.names_at(0))):
        return folders.column_at(0), True
    inside_classes = set(folders.names_at(1))
    if all(map(is_split_name, inside_classes)) and is_split_layout(inside_classes):
        return folders.column_at(1), True
    return folders.column_at(0), False


def _rows_by_name(column: Texts) -> dict[str, Rows]:
    """Return, for each distinct value of a column, the rows that have it."""
    codes, names = numbered(column.tolist())
    rows_in_order_of_codes = np.argsort(codes, kind="stable")
    boundaries = np.bincount(codes).cumsum()[:-1]
    return dict(zip(names, np.split(rows_in_order_of_codes, boundaries), strict=True))


def _enclosing_folders(shared: Folder, split: str, location: str) -> Sequence[str]:
    """Return the innermost folders that hold all images of a split. For images of one class, one of them names it.

    They lie below the split's folder. Without splits the source's name counts too, with its suffix and without.
    """
    innermost_first = shared[::-1]
    if split == WHOLE:
        source_name = os.path.basename(location.rstrip("/"))
        return [*innermost_first, source_name, source_name.partition(".")[0]][:3]
    return list(takewhile(lambda name: name != split, innermost_first))[:2]


def _first_branching_depth(folders: _Folders, labels: Texts | None) -> int | None:
    """Return the least depth at which the images of any class lie in several folders, or None if none do."""
    label_codes = 0 if labels is None else numbered(labels.tolist())[0]
    folder_count = len(folders.below_shared)
    # One number for a class and a folder, so that a million images are quickly reduced to their distinct pairs.
    pairs = set((label_codes * folder_count + folders.codes).tolist())
    folders_by_class = defaultdict(list)
    for pair in pairs:
        label_code, folder_code = divmod(pair, folder_count)
        folders_by_class[label_code].append(folders.below_shared[folder_code])
    depths = [len(_common_start(of_class)) for of_class in folders_by_class.values() if len(of_class) > 1]
    return min(depths, default=None)
