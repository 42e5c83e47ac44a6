"""Sort the files of a folder into images and their dense labels, by the names of folders or the endings of files."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import Listing, image_suffixes, suffix, without_suffix
from ssl_models.data.sources.label_names import (
    IMAGE_FOLDERS,
    NAMED_AS_COCO,
    Parts,
    below_shared_folder,
    comparable,
    is_mask_name,
    match_labels,
    pair_as_named,
    suggests_masks,
    tell_apart,
    unfused,
)
from ssl_models.data.sources.split_names import is_split_layout, is_split_name
from ssl_models.data.stores import Rows

log = logging.getLogger(__name__)

_MAX_KINDS_OF_IMAGES = 8
"""More folders of images than this are classes or places, not the same scenes from several sensors."""
_IMAGE_ENDINGS = ("", *IMAGE_FOLDERS, "sat", "jpg", "jpeg")

_is_split_folder = lru_cache(1024)(is_split_name)


class AmbiguousLayout(UserError):
    """The files are images with dense labels, but a flag must say which are which."""


class PairedFiles:
    """The images of a listing, their splits, and their files of labels. A source is one folder or ending of labels.

    Splits may lie above the folders or inside them. Without a usual folder of images, all folders beside the masks
    hold images. Where no folder holds labels, they lie beside their images, and a constant ending tells them apart.

    Args:
        listing: All files.
        usable: The listing's rows of the files that may be images or labels, in the order of their paths.
        image_folder: The name of the images' folder or ending, if the user gave one.
        for_masks: Whether a folder of images counts only beside a folder of masks.

    Attributes:
        image_names: The names that the images' folder may have, the likeliest first.
        has_image_folder: Whether a folder has such a name.
        image_rows: The listing's rows of the images, in the order of their paths.
        splits: For each split, its images as indices into `image_rows`.
    """

    def __init__(self, listing: Listing, usable: Sequence[int], image_folder: str | None, for_masks: bool) -> None:
        self._listing = listing
        self.image_names = IMAGE_FOLDERS if image_folder is None else (image_folder.casefold(),)
        self.has_image_folder = False
        # A file's key is its path. Sorting removes from it the folder or the ending that says what the file is.
        self._keys = dict(zip(usable, below_shared_folder([listing.paths[row] for row in usable]), strict=True))
        self._label_rows: dict[str, list[int]] = {}
        self._matches: dict[tuple[str, str], Rows] = {}

        rows = self._sort_by_folders(image_folder is not None, for_masks)
        if not self._label_rows and not any(map(NAMED_AS_COCO.search, listing.paths)):
            rows = self._sort_by_endings(rows or list(usable))
        self.image_rows = self._readable_images(rows)

        self.splits: dict[str, list[int]] = {}
        if len(self.image_rows):
            for source in list(filter(suggests_masks, self._label_rows)):
                self._divide_source_by_endings(source)
            self.splits = self._find_splits()

    @property
    def sources(self) -> list[str]:
        """The names of the folders or endings that hold labels, in lower case."""
        return sorted(self._label_rows)

    def rows_of(self, source: str) -> list[int]:
        """Return the listing's rows of all files of a source."""
        return self._label_rows[source]

    def label_rows(self, split: str, source: str, task: str) -> Rows:
        """Return the listing's row of each image's label in a split, or MISSING. `task` may end a label's name."""
        if (source, task) not in self._matches:
            rows = self._label_rows[source]
            images = self._keys_of(self.image_rows.tolist())
            labels = self._keys_of(rows)
            indices = match_labels(images, labels, lambda label: self._listing.store.name(rows[label]), (source, task))
            self._matches[source, task] = np.append(rows, MISSING)[indices]  # MISSING, being -1, picks the last.
        return self._matches[source, task][self.splits[split]]

    def _keys_of(self, rows: Iterable[int]) -> list[Parts]:
        return [self._keys[row] for row in rows]

    def _sort_by_folders(self, is_image_folder_given: bool, for_masks: bool) -> list[int]:
        """Take the folders beside those of the images for sources, and return the rows of the images."""
        folders = {key[:-1] for key in self._keys.values()}
        names = {name for folder in folders for name in folder}
        has_plain_mask_name = any(map(is_mask_name, names))
        is_labels = is_mask_name if has_plain_mask_name else suggests_masks
        if not has_plain_mask_name and names.isdisjoint(self.image_names):
            folders = self._unfuse_folders(folders)

        levels = {(depth, name) for folder in folders for depth, name in enumerate(folder)}
        mask_depths = {depth for depth, name in levels if is_labels(name)}
        image_levels = [
            (depth, self.image_names.index(name))
            for depth, name in levels
            if name in self.image_names and (depth in mask_depths or not for_masks)
        ]
        if image_levels:
            depth, preference = min(image_levels)
        elif mask_depths and not is_image_folder_given:
            depth = min(mask_depths)
        else:
            return []

        rows_by_folder: dict[str, list[int]] = defaultdict(list)
        for row, key in self._keys.items():
            folder_name = key[depth] if len(key) > depth + 1 else ""
            rows_by_folder[folder_name].append(row)
        if image_levels:
            image_folders = [self.image_names[preference]]
        else:
            image_folders = [name for name in rows_by_folder if not is_labels(name)]
        if not image_folders:
            return []

        self.has_image_folder = bool(image_levels)
        self._refuse_several_kinds({name: rows_by_folder[name] for name in image_folders}, depth)
        self._label_rows = {name: rows for name, rows in rows_by_folder.items() if name and name not in image_folders}
        names_of_kinds = set(self._label_rows)
        if len(image_folders) == 1:
            names_of_kinds.update(image_folders)
        self._drop_from_keys(names_of_kinds, depth)
        return [row for name in image_folders for row in rows_by_folder[name]]

    def _unfuse_folders(self, folders: Collection[Parts]) -> set[Parts]:
        """Write a folder such as trainannot as train/annot in all keys, and return the folders that result."""
        unfused_folders = {folder: tuple(part for name in folder for part in unfused(name)) for folder in folders}
        self._keys = {row: unfused_folders[key[:-1]] + key[-1:] for row, key in self._keys.items()}
        return set(unfused_folders.values())

    def _drop_from_keys(self, folder_names: Collection[str], depth: int) -> None:
        for row, key in self._keys.items():
            if len(key) > depth + 1 and key[depth] in folder_names:
                self._keys[row] = key[:depth] + key[depth + 1 :]

    def _refuse_several_kinds(self, rows_by_folder: Mapping[str, Sequence[int]], depth: int) -> None:
        """Refuse folders such as S1 and S2, which show the same scenes: only one of them can be the images."""
        names = [name for name in rows_by_folder if name and not is_split_name(name)]
        if not 1 < len(names) <= _MAX_KINDS_OF_IMAGES:
            return
        first = [key[depth + 1 :] for key in self._keys_of(rows_by_folder[names[0]])]
        second = [key[depth + 1 :] for key in self._keys_of(rows_by_folder[names[1]])]
        if 2 * comparable(first, second).shared_stems > max(len(first), len(second)):
            choices = " or ".join(f"--image-column {name}" for name in sorted(names))
            raise AmbiguousLayout(
                f"{self._listing.location} has several folders of images of the same scenes. Add {choices}."
            )

    def _sort_by_endings(self, rows: list[int]) -> list[int]:
        """Take the endings other than that of the images for sources, and return the rows of the images."""
        rows_by_ending = self._group_by_ending(rows)
        if not rows_by_ending:
            first_path = self._listing.paths[rows[0]].casefold().split("/")
            return rows if any(name in self.image_names for name in first_path) else []

        image_ending = self._image_ending(rows_by_ending)
        self._label_rows = {ending: rows for ending, rows in rows_by_ending.items() if ending not in ("", image_ending)}
        return rows_by_ending[image_ending]

    def _group_by_ending(self, rows: Sequence[int]) -> dict[str, list[int]]:
        """Return the rows of each ending, and drop it from their keys. Empty unless the files form such sets."""
        kinds = tell_apart(self._keys_of(rows), [suffix(self._listing.paths[row]) for row in rows])
        if not kinds:
            return {}
        rows_by_ending = defaultdict(list)
        for row, (ending, key) in zip(rows, kinds, strict=True):
            rows_by_ending[ending].append(row)
            self._keys[row] = key
        return dict(rows_by_ending)

    def _image_ending(self, endings: Collection[str]) -> str:
        """Return the ending of the images: the user's, a usual one, or the only one that suggests no masks."""
        given = () if self.image_names == IMAGE_FOLDERS else self.image_names
        for ending in (*given, *_IMAGE_ENDINGS):
            if ending in endings:
                return ending
        not_of_masks = [ending for ending in endings if not suggests_masks(ending)]
        if len(not_of_masks) == 1:
            return not_of_masks[0]
        raise UserError(
            f"The files of {self._listing.location} end in {', '.join(sorted(endings)[:12])}. "
            "Say which are the images with --image-column ENDING."
        )

    def _readable_images(self, rows: Sequence[int]) -> Rows:
        """Return those of the rows whose suffixes count as images, in the order of their paths."""
        paths = self._listing.paths
        suffixes = image_suffixes([suffix(paths[row]) for row in rows])
        readable = [row for row in rows if suffix(paths[row]) in suffixes]
        return np.array(sorted(readable, key=paths.__getitem__), np.int64)

    def _divide_source_by_endings(self, source: str) -> None:
        """Make a source of each ending in a folder that has several files for each image, as Cityscapes has."""
        images = self._keys_of(self.image_rows.tolist())
        labels = self._keys_of(self._label_rows[source])
        if pair_as_named(images, labels, [source]) or 2 * comparable(images, labels).shared_stems > len(labels):
            return
        rows_by_ending = self._group_by_ending(self._label_rows[source])
        if rows_by_ending:
            del self._label_rows[source]
            self._label_rows |= {f"{source}_{ending}".strip("_"): rows for ending, rows in rows_by_ending.items()}

    def _find_splits(self) -> dict[str, list[int]]:
        """Return the splits of a README or of the top folders, else those of lists, else those of deeper folders."""
        rows = self.image_rows.tolist()
        splits = _indices_by_name(map(self._declared_split_or_top_folder, rows))
        if not is_split_layout(splits):
            listed_splits = self._listed_splits()
            if listed_splits:
                return listed_splits
            deeper_splits = _indices_by_name(map(self._split_folder, rows))
            if not is_split_layout(deeper_splits):
                return {**splits, WHOLE: list(range(len(rows)))}
            splits = deeper_splits

        in_no_split = splits.pop(WHOLE, None)
        if in_no_split:
            log.info(f"{len(in_no_split):,} image(s) lie beside the splits' folders, and are left out.")
        return self._without_unlabelled_splits(splits)

    def _declared_split_or_top_folder(self, row: int) -> str:
        key = self._keys[row]
        top_folder = key[0] if len(key) > 1 else WHOLE
        return self._listing.splits.get(self._listing.paths[row], top_folder)

    def _split_folder(self, row: int) -> str:
        """Return the file's outermost folder that is named like a split, or WHOLE."""
        return next(filter(_is_split_folder, self._keys[row][:-1]), WHOLE)

    def _without_unlabelled_splits(self, splits: dict[str, list[int]]) -> dict[str, list[int]]:
        labelled = {self._split_folder(row) for rows in self._label_rows.values() for row in rows}
        if not labelled or not labelled < splits.keys():
            return splits
        unlabelled = sorted(filter(is_split_name, splits.keys() - labelled))
        if unlabelled:
            log.info(f"Splits of {self._listing.location} without labels, which are left out: {', '.join(unlabelled)}.")
        return {name: images for name, images in splits.items() if name not in unlabelled}

    def _listed_splits(self) -> dict[str, list[int]]:
        """Return the splits of lists such as train.txt and val.txt, whose lines each begin with an image's name."""
        lists = _split_lists(self._listing.paths)
        if not lists:
            return {}
        images_by_name = defaultdict(list)
        for image, row in enumerate(self.image_rows.tolist()):
            whole_stem = without_suffix(os.path.basename(self._listing.paths[row])).casefold()
            for name in {self._keys[row][-1], whole_stem}:
                images_by_name[name].append(image)

        splits = {}
        for split, row in lists.items():
            with suppress(BrokenImage):
                images = self._images_in_list(row, images_by_name)
                if images:
                    splits[split] = images

        last_list = self._listing.store.name(list(lists.values())[-1])
        if not is_split_layout(splits):
            raise AmbiguousLayout(
                f"The lists beside {last_list} do not name images of both a training and a validation split. "
                "Fix them, or to hold images out instead, add --exclude '*.txt'."
            )
        log.info(f"The splits are those that {os.path.dirname(last_list)} lists.")
        return splits

    def _images_in_list(self, row: int, images_by_name: Mapping[str, list[int]]) -> list[int]:
        """Return the images that the list in this row of the listing names, as sorted indices into `image_rows`."""
        store = self._listing.store
        lines = decode_text(store.read(row), "surrogateescape").casefold().splitlines()
        images_of_lines = [_images_named_by(line, images_by_name) for line in lines if line.strip()]
        if any(len(images) > 1 for images in images_of_lines):
            raise UserError(f"{store.name(row)} lists a name that several images have. Rename them.")
        missing = images_of_lines.count([])
        if missing:
            log.info(f"{missing:,} line(s) of {store.name(row)} name images that are not here.")
        return sorted({images[0] for images in images_of_lines if images})


def _indices_by_name(names: Iterable[str]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, name in enumerate(names):
        indices[name].append(index)
    return dict(indices)


def _split_lists(paths: Sequence[str]) -> dict[str, int]:
    """Return the row of each split's list, from one folder that has lists for both training and evaluation.

    Pascal VOC has such a folder for each kind of labels, and the one for segmentation is preferred.
    """
    lists_by_folder: dict[str, dict[str, int]] = defaultdict(dict)
    for row, path in enumerate(paths):
        if suffix(path) == "txt":
            stem = os.path.basename(path).rpartition(".")[0]
            if is_split_name(stem):
                lists_by_folder[os.path.dirname(path)][stem] = row
    folders = [folder for folder, lists in lists_by_folder.items() if is_split_layout(lists)]
    if not folders:
        return {}
    best = min(folders, key=lambda folder: ("segmentation" not in folder.lower(), folder.count("/"), folder))
    return lists_by_folder[best]


def _images_named_by(line: str, images_by_name: Mapping[str, list[int]]) -> list[int]:
    """Return the images whose name or path, with or without its suffix, is the line's first word or the whole line."""
    first_word = re.split(r"[\s,;]", line.strip())[0]
    for text in (first_word, line):
        file_name = re.split(r"[\\/]", text.strip(" \t\"',;"))[-1]
        for name in (file_name, without_suffix(file_name)):
            if name in images_by_name:
                return images_by_name[name]
    return []
