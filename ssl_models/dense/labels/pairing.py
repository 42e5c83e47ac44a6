"""Which label belongs to which image: in folders, beside the images, as COCO's or YOLO's outlines, or in a table."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.formats.csv_files import decode_text
from ssl_models.data.formats.photos import DICOM_SUFFIXES, SUFFIXES, UNREADABLE_SUFFIXES, BrokenImage
from ssl_models.data.images import MISSING, Images, Rows, Store, plain_images
from ssl_models.data.index import WHOLE
from ssl_models.data.sources.folders import Listing, image_rows, image_suffixes, suffix
from ssl_models.data.sources.label_names import (
    IMAGE_FOLDERS,
    below_shared_folder,
    comparable,
    is_mask_name,
    match_labels,
    names_labels,
    pair_as_named,
    suggests_masks,
    tell_apart,
    unfused,
)
from ssl_models.data.sources.split_names import is_split_layout, is_split_name
from ssl_models.dense.classes.tables import FoundTables, tables_in
from ssl_models.dense.labels.coco import NAMED_AS_COCO, CocoLabels, coco_files
from ssl_models.dense.labels.files import UnusableLabels
from ssl_models.dense.labels.yolo import find_yolo

log = logging.getLogger(__name__)

LABEL_SUFFIXES = SUFFIXES | {"npy"}
_TEXTS = ("json", "xml", "txt")
_OTHER_LABELS = {
    "exr",
    "pfm",
    "mat",
    "h5",
    "hdf5",
    "npz",
    "pt",
    "nii",
    "gz",
    *_TEXTS,
    *UNREADABLE_SUFFIXES,
    *DICOM_SUFFIXES,
}
_MOST_KINDS = 8
_FORMS = "PNG, TIFF or .npy"
_OF_COCO = re.compile(r"(^|/)(panoptic_\w+|\w+_pixelmaps)/", re.IGNORECASE)
_NIFTI = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_IMAGE_ENDINGS = ("", *IMAGE_FOLDERS, "sat", "jpg", "jpeg")


class SeveralReadings(UnusableLabels):
    """The files are images with dense labels, but a flag must say which are which."""


class LabelReader(Protocol):
    """Reads one kind of layout. `dense_index` makes an index of what it gives."""

    kind: str
    """What holds one kind of labels: "folder", "column", "COCO file" or "YOLO folder"."""
    location: object
    has_groups: bool

    @property
    def sources(self) -> Sequence[str]:
        """Its folders or columns of labels, in lower case."""

    @property
    def splits(self) -> Collection[str]: ...

    def why_absent(self, source: str) -> str | None:
        """For a folder that is there, and yet not among the `sources`."""

    def images(self, split: str) -> Images: ...

    def paths(self, split: str) -> Sequence[str]:
        """Of its images, below the source."""

    def groups(self, split: str) -> Sequence[str]:
        """Of its images, if it `has_groups`."""

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        """For each image of the split, its label's row in the store, or MISSING. `task` may end a label's name."""

    def class_tables(self, source: str) -> FoundTables:
        """Those that come with the data, by their names."""


def read_listing(
    listing: Listing, image_column: str | None, for_masks: bool, description: str | None = None
) -> LabelReader:
    """`description` is the path of a YOLO data set's YAML file, if the user named one."""
    paths = listing.paths
    wanted = IMAGE_FOLDERS if image_column is None else (image_column.casefold(),)
    is_coco = any(map(NAMED_AS_COCO.search, paths))
    usable = [at for at, x in enumerate(paths) if _is_usable(x, wanted) and not (is_coco and _OF_COCO.search(x))]
    _refuse_volumes(listing, len(usable))
    if not usable:
        image_rows(paths, listing.location, read=listing.store.read)  # It says why, if there are no images either.
        raise UserError(f"{listing.location} holds no labels. Put the scans into images/, and their masks into masks/.")
    # Masks and COCO's JSON come first, since YOLO's text files are often made from them.
    if description is not None or not (image_column or is_coco or _has_files_of_labels(listing, usable)):
        polygons = find_yolo(listing, description)
        if polygons is not None:
            return polygons
        if description is not None:
            raise UserError(f"{description} describes no images with YOLO's text files. Give a folder as --data.")
    folders = LabelFolders(listing, sorted(usable, key=paths.__getitem__), image_column, for_masks)
    if not folders.sources and (files := coco_files(listing)):
        return CocoLabels(listing, files, usable)
    folders.refuse_without_labels(for_masks)
    return folders


def _has_files_of_labels(listing: Listing, usable: Sequence[int]) -> bool:
    """Whether a folder outside those of the images is named for labels, and holds image files or arrays."""
    folders = {parts[:-1] for parts in below_shared_folder([listing.paths[row] for row in usable])}
    return any(names_labels(name) for folder in folders if "images" not in folder for name in folder[-2:])


def _refuse_volumes(listing: Listing, usable: int) -> None:
    volumes = list(filter(_NIFTI.search, listing.paths))
    if 2 * len(volumes) > usable:
        raise UnusableLabels(
            f"{listing.location} holds {len(volumes):,} NIfTI volume(s), such as {volumes[0]}, which cannot be read. "
            f"Save their slices as {_FORMS}, or leave them out with --exclude."
        )


class LabelFolders:
    """Splits may lie above the folders or inside them. Without a usual folder of images, all beside the masks are.

    Where no folder holds labels, they lie beside their images, and a constant ending tells them apart.
    """

    kind = "folder"
    has_groups = False

    def __init__(self, listing: Listing, usable: Sequence[int], image_folder: str | None, for_masks: bool) -> None:
        self.location, self._listing, self._store, paths = listing.location, listing, listing.store, listing.paths
        self._wanted = IMAGE_FOLDERS if image_folder is None else (image_folder.casefold(),)
        self._others = {
            path.casefold().split("/")[-1 - up]: suffix(path)
            for path in paths
            if suffix(path) in _OTHER_LABELS
            for up in range(1, min(path.count("/"), 2) + 1)
        }
        self._keys = dict(zip(usable, below_shared_folder([paths[row] for row in usable]), strict=True))
        """A file is known by its path, without the folder or ending that says what it is."""
        self._label_rows: dict[str, list[int]] = {}
        self.has_image_folder = False
        """Whether a folder is named as that of the images."""
        rows = self._sort_by_folders(image_folder is not None, for_masks)
        if not self._label_rows and not any(map(NAMED_AS_COCO.search, paths)):
            rows = self._sort_by_endings(rows or list(usable))
        known = image_suffixes([suffix(paths[row]) for row in rows])
        rows = [row for row in rows if suffix(paths[row]) in (SUFFIXES if known <= SUFFIXES else known)]
        self._rows = np.array(sorted(rows, key=paths.__getitem__), np.int64)
        for source in list(filter(suggests_masks, self._label_rows)) if rows else ():
            self._split_source(source)
        self.splits = self._split(listing) if rows else {}
        self._matches: dict[tuple[str, str], Rows] = {}

    def _sort_by_folders(self, is_named: bool, for_masks: bool) -> list[int]:
        """Returns the rows of the images."""
        own = {parts[:-1] for parts in self._keys.values()}
        is_labels = is_mask_name if any(is_mask_name(name) for x in own for name in x) else suggests_masks
        if is_labels is suggests_masks and not any(name in self._wanted for x in own for name in x):
            apart = {x: tuple(part for name in x for part in unfused(name)) for x in own}
            self._keys, own = {row: apart[x[:-1]] + x[-1:] for row, x in self._keys.items()}, set(apart.values())
        folders = {(depth, name) for x in own for depth, name in enumerate(x)}
        masks = sorted((depth, name) for depth, name in folders if is_labels(name))
        named = [(depth, self._wanted.index(name)) for depth, name in folders if name in self._wanted]
        named = [x for x in named if not for_masks or x[0] in dict(masks)]
        if not named and (is_named or not masks):
            return []
        depth, images = min(named or masks)[0], self._wanted[min(named)[1]] if named else None
        by_folder: dict[str, list[int]] = defaultdict(list)
        for row, parts in self._keys.items():
            by_folder[parts[depth] if len(parts) > depth + 1 else ""].append(row)
        if not (holders := [images] if images else [name for name in by_folder if not is_labels(name)]):
            return []
        self.has_image_folder = images is not None
        self._refuse_several_kinds({name: by_folder[name] for name in holders}, depth)
        self._label_rows = {name: rows for name, rows in by_folder.items() if name and name not in holders}
        dropped = {*self._label_rows, *(holders if len(holders) == 1 else ())}
        self._keys = {
            row: parts[:depth] + parts[depth + 1 :] if parts[depth:-1] and parts[depth] in dropped else parts
            for row, parts in self._keys.items()
        }
        return [row for name in holders for row in by_folder[name]]

    def _refuse_several_kinds(self, holders: Mapping[str, Sequence[int]], depth: int) -> None:
        """Folders such as S1 and S2 show the same scenes, so only one of them can be the images."""
        names = [name for name in holders if name and not is_split_name(name)]
        if not 1 < len(names) <= _MOST_KINDS:
            return
        first, second = ([self._keys[row][depth + 1 :] for row in holders[name]] for name in names[:2])
        if 2 * comparable(first, second)[2] > max(len(first), len(second)):
            choices = " or ".join(f"--image-column {name}" for name in sorted(names))
            raise SeveralReadings(f"{self.location} has several folders of images of the same scenes. Add {choices}.")

    def _by_endings(self, rows: Sequence[int]) -> dict[str, list[int]]:
        """Empty unless the files form sets that differ in their endings."""
        found = tell_apart([self._keys[row] for row in rows], [suffix(self._listing.paths[row]) for row in rows])
        members = defaultdict(list)
        for row, (ending, key) in zip(rows, found, strict=True) if found else ():
            members[ending].append(row)
            self._keys[row] = key
        return dict(members)

    def _sort_by_endings(self, rows: list[int]) -> list[int]:
        """Returns the rows of the images."""
        if not (members := self._by_endings(rows)):
            return (
                rows if any(name in self._wanted for name in self._listing.paths[rows[0]].casefold().split("/")) else []
            )
        others = [ending for ending in members if not suggests_masks(ending)]
        usual = (*self._wanted, *_IMAGE_ENDINGS) if self._wanted != IMAGE_FOLDERS else _IMAGE_ENDINGS
        images = next((x for x in usual if x in members), others[0] if len(others) == 1 else None)
        if images is None:
            raise UserError(
                f"The files of {self.location} end in {', '.join(sorted(members)[:12])}. "
                "Say which are the images with --image-column ENDING."
            )
        self._label_rows = {ending: own for ending, own in members.items() if ending and ending != images}
        return members[images]

    def _split_source(self, source: str) -> None:
        """A folder with several files for each image, as Cityscapes has, is a source for each ending."""
        images, labels = ([self._keys[row] for row in own] for own in (self._rows.tolist(), self._label_rows[source]))
        if pair_as_named(images, labels, [source]) or 2 * comparable(images, labels)[2] > len(labels):
            return
        if members := self._by_endings(self._label_rows[source]):
            del self._label_rows[source]
            self._label_rows |= {f"{source}_{ending}".strip("_"): rows for ending, rows in members.items()}

    def refuse_without_labels(self, for_masks: bool) -> None:
        if self._label_rows and len(self._rows):
            return
        images = {
            x for path in self._listing.paths if suffix(path) in SUFFIXES for x in path.casefold().split("/")[:-1]
        }
        others = self._others.keys() - images - {*IMAGE_FOLDERS}
        if folders := sorted(x for x in others if is_mask_name(x) or self._others[x] not in _TEXTS):
            raise UserError(self.why_absent(folders[0]))
        if not len(self._rows):
            labels = "a folder named masks" if for_masks else "a folder of labels for each task"
            raise UserError(
                f"{self.location} needs a folder named {self._wanted[0]}, beside {labels}; or each label beside its "
                f"image, as a_mask.png. --image-column takes another name for the images"
                f"{', and --masks another place for the masks' * for_masks}."
            )

    def _split(self, listing: Listing) -> dict[str, list[int]]:
        rows = self._rows.tolist()
        members = _grouped(listing.splits.get(listing.paths[x], (*self._keys[x][:-1], WHOLE)[0]) for x in rows)
        if not is_split_layout(members):
            if listed := self._listed_splits(listing):
                return listed
            if not is_split_layout(deeper := _grouped(map(self._split_folder, rows))):
                return {**members, WHOLE: list(range(len(rows)))}
            members = deeper
        if loose := members.pop(WHOLE, None):
            log.info(f"{len(loose):,} image(s) lie beside the splits' folders, and are left out.")
        labelled = {self._split_folder(row) for own in self._label_rows.values() for row in own}
        if (
            labelled
            and labelled < members.keys()
            and (bare := sorted(filter(is_split_name, members.keys() - labelled)))
        ):
            log.info(f"Splits of {self.location} without labels, which are left out: {', '.join(bare)}.")
            return {name: own for name, own in members.items() if name not in bare}
        return members

    def _split_folder(self, row: int) -> str:
        return next(filter(_is_split_folder, self._keys[row][:-1]), WHOLE)

    def _listed_splits(self, listing: Listing) -> dict[str, list[int]]:
        """From a folder of lists such as train.txt and val.txt, with an image's name at the start of each line.

        Pascal VOC has such a folder for each kind of labels.
        """
        folders: dict[str, dict[str, int]] = defaultdict(dict)
        for row, path in enumerate(listing.paths):
            if suffix(path) == "txt" and is_split_name(name := os.path.basename(path)[:-4]):
                folders[os.path.dirname(path)][name] = row
        if not (candidates := [folder for folder, lists in folders.items() if is_split_layout(lists)]):
            return {}
        places = defaultdict(list)
        for index, row in enumerate(self._rows.tolist()):
            for name in {self._keys[row][-1], os.path.basename(listing.paths[row]).casefold().rpartition(".")[0]}:
                places[name].append(index)
        splits: dict[str, list[int]] = {}
        folder = min(candidates, key=lambda x: ("segmentation" not in x.lower(), x.count("/"), x))
        for name, row in folders[folder].items():
            with suppress(BrokenImage):
                lines = decode_text(listing.store.read(row), "surrogateescape").casefold().splitlines()
                found = [_named_by(line, places) for line in lines if line.strip()]
                if any(len(own) > 1 for own in found):
                    raise UserError(f"{listing.store.name(row)} lists a name that several images have. Rename them.")
                if missing := found.count([]):
                    log.info(f"{missing:,} line(s) of {listing.store.name(row)} name images that are not here.")
                splits |= {name: sorted({own[0] for own in found if own})} if any(found) else {}
        if is_split_layout(splits):
            log.info(f"The splits are those that {os.path.dirname(listing.store.name(row))} lists.")
            return splits
        raise SeveralReadings(
            f"The lists beside {listing.store.name(row)} do not name images of both a training and a validation split. "
            "Fix them, or to hold images out instead, add --exclude '*.txt'."
        )

    @property
    def sources(self) -> list[str]:
        return sorted(self._label_rows)

    def why_absent(self, source: str) -> str | None:
        if (ending := self._others.get(source)) is None:
            return None
        return f"{source} in {self.location} holds .{ending} files, which cannot be read. Save them as {_FORMS}."

    def images(self, split: str) -> Images:
        return plain_images(self._store, self._rows[self.splits[split]])

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        if (source, task) not in self._matches:
            rows = self._label_rows[source]
            images, labels = ([self._keys[row] for row in own] for own in (self._rows.tolist(), rows))
            places = match_labels(images, labels, lambda at: self._store.name(rows[at]), (source, task))
            self._matches[source, task] = np.append(rows, MISSING)[places]
        return self._store, self._matches[source, task][self.splits[split]]

    def class_tables(self, source: str) -> FoundTables:
        return self._tables

    @cached_property
    def _tables(self) -> FoundTables:
        return tables_in(self._listing)

    def rows_of(self, source: str) -> list[int]:
        """Return the listing's rows of all files of a source."""
        return self._label_rows[source]

    def paths(self, split: str) -> list[str]:
        return [self._listing.paths[row] for row in self._rows[self.splits[split]].tolist()]

    def groups(self, split: str) -> list[str]:
        return []


_is_split_folder = lru_cache(1024)(is_split_name)


def _grouped(names: Iterable[str]) -> dict[str, list[int]]:
    members = defaultdict(list)
    for index, name in enumerate(names):
        members[name].append(index)
    return dict(members)


def _is_usable(path: str, image_folders: Collection[str]) -> bool:
    is_scan = suffix(path) in DICOM_SUFFIXES and any(part in image_folders for part in path.casefold().split("/"))
    return is_scan or suffix(path) in LABEL_SUFFIXES


def _named_by(line: str, places: Mapping[str, list[int]]) -> list[int]:
    """The line, or its first word, is an image's name or path, with or without its suffix."""
    names = [re.split(r"[\\/]", text.strip(" \t\"',;"))[-1] for text in (re.split(r"[\s,;]", line.strip())[0], line)]
    return next((places[x] for name in names for x in (name, name.rpartition(".")[0]) if x in places), [])
