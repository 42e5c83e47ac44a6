"""What the folders of an index say where nothing else does: its splits, its classes and its groups."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from ssl_models.data.images import Images, Rows
from ssl_models.data.index import WHOLE, Index, Splits, Texts, numbered, texts
from ssl_models.data.sources.split_names import is_split_layout, is_split_name

log = logging.getLogger(__name__)

Folder = tuple[str, ...]


class _Folders:
    """The folders of some paths. The work is done once for each folder, since a million paths share a few."""

    def __init__(self, paths: Texts) -> None:
        self.codes, names = numbered([path.rpartition("/")[0] for path in paths.tolist()])
        whole = [tuple(name.split("/")) if name else () for name in names]
        self.shared: Folder = tuple(os.path.commonprefix(whole))  # noqa: RUF071
        self.below_shared = [folder[len(self.shared) :] for folder in whole]

    def names_at(self, depth: int) -> list[str]:
        """For each folder, its part at that depth below the shared one, or "" if it is not as deep."""
        return [folder[depth] if depth < len(folder) else "" for folder in self.below_shared]

    def column_at(self, depth: int) -> Texts:
        return texts(self.names_at(depth))[self.codes]


def parts_of(index: Index, has_classes: bool = True) -> dict[str, Callable[[], Index]]:
    """Return, for each split, a function that gives its rows with their classes and groups.

    A source without splits is offered as `WHOLE`, and each of its top folders by its name, for --split.
    """
    if index.splits is not None:
        splits, is_whole = index.splits, False
    else:
        splits, is_whole = _split_folders(_Folders(index.paths))
    members = _members(splits)
    loose = members.pop("", np.zeros(0, np.int64))
    parts: dict[str, Callable[[], Index]] = {
        name: partial(_part, index, rows, name, has_classes) for name, rows in members.items()
    }
    if is_whole or not parts:
        parts[WHOLE] = partial(with_folders, index, WHOLE, has_classes)
    elif len(loose):
        example = index.paths[loose[0]]
        log.info(f"{len(loose):,} image(s) of {index.location} are in no split, such as {example}. They are left out.")
    return parts


def splits_of(index: Index) -> Splits:
    return {name: partial(_images_of, part) for name, part in parts_of(index).items()}


def _images_of(part: Callable[[], Index]) -> Images:
    return part().images()


def _split_folders(folders: _Folders) -> tuple[Texts, bool]:
    """Return each path's split, and whether those are only top folders that do not form a train/val layout."""
    if is_split_layout(set(folders.names_at(0))):
        return folders.column_at(0), False
    inside_classes = set(folders.names_at(1))
    if all(map(is_split_name, inside_classes)) and is_split_layout(inside_classes):
        return folders.column_at(1), False
    return folders.column_at(0), True


def _members(names: Texts) -> dict[str, Rows]:
    codes, distinct = numbered(names.tolist())
    order = np.argsort(codes, kind="stable")
    return dict(zip(distinct, np.split(order, np.bincount(codes).cumsum()[:-1]), strict=True))


def _part(index: Index, rows: Rows, split: str, has_classes: bool) -> Index:
    return with_folders(index.take(rows), split, has_classes)


def with_folders(index: Index, split: str, has_classes: bool = True) -> Index:
    """Fill in the classes and groups that the source does not give.

    An image's class is the first folder below those that all images share. Its group is its folder at the first depth
    at which the images of a class lie in several: the patient in `ill/patient_7/slice_1.png`.
    """
    needs_classes = has_classes and index.labels is None
    if not needs_classes and index.groups is not None:
        return index
    folders = _Folders(index.paths)
    if needs_classes:
        index = replace(index, labels=folders.column_at(0), folders=_holders(folders.shared, split, index.location))
    if index.groups is None:
        depth = _first_branching(folders, index.labels)
        if depth is not None:
            index = replace(index, groups=folders.column_at(depth), group_kind="folders", groups_are_given=False)
    return index


def _holders(shared: Folder, split: str, location: str) -> Sequence[str]:
    """Return the two innermost folders that hold all images of a split, below the split's own."""
    innermost_first = shared[::-1]
    if split == WHOLE:
        source_name = os.path.basename(location.rstrip("/"))
        return [*innermost_first, source_name, source_name.partition(".")[0]][:3]
    return list(takewhile(lambda name: name != split, innermost_first))[:2]


def _first_branching(folders: _Folders, labels: Texts | None) -> int | None:
    label_codes = 0 if labels is None else numbered(labels.tolist())[0]
    count = len(folders.below_shared)
    folders_of_class = defaultdict(list)
    for pair in set((label_codes * count + folders.codes).tolist()):
        folders_of_class[pair // count].append(folders.below_shared[pair % count])
    depths = [len(os.path.commonprefix(found)) for found in folders_of_class.values() if len(found) > 1]  # noqa: RUF071
    return min(depths, default=None)
