"""Which label belongs to which image: in folders beside the images' own, or in a table's columns."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from ssl_models.compatibility import correction
from ssl_models.data.csv_files import decode_text
from ssl_models.data.decode import DICOM_SUFFIXES, SUFFIXES, UNREADABLE_SUFFIXES, BrokenImage
from ssl_models.data.folders import Listing, image_rows, image_suffixes, suffix
from ssl_models.data.images import MISSING, Images, Rows, Store, plain_images
from ssl_models.data.path_lists import list_paths
from ssl_models.data.sources import TableSplits, locate
from ssl_models.data.splits import WHOLE, is_split_layout, is_split_name
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

IMAGE_FOLDERS = ("images", "image", "jpegimages", "imgs", "img", "rgb", "photos")
MASK_NAMES = ("mask", "segmentation", "annotation", "label", "segmentation_mask", "gt")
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
_FORMS = "PNG, TIFF or .npy"
_COCO = re.compile(r"(instances_|panoptic_|stuff_|coco)[^/]*\.json$", re.IGNORECASE)


class LabelSource(Protocol):
    kind: str
    """What holds one kind of labels: "folder" or "column"."""
    location: object

    @property
    def sources(self) -> Sequence[str]:
        """Its folders or columns of labels, in lower case."""

    @property
    def splits(self) -> Collection[str]: ...

    def why_absent(self, source: str) -> str | None:
        """For a folder that is there, and yet not among the `sources`."""

    def images(self, split: str) -> Images: ...

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        """For each image of the split, its label's row in the store, or MISSING. `task` may end a label's name."""


def open_labelled(location: str, flag: str, image_column: str | None, for_masks: bool = False) -> LabelSource:
    """`for_masks` says that the labels wanted are those with one of MASK_NAMES."""
    found = locate(location, streaming=False, flag=flag)
    if isinstance(found, TableSplits):
        from ssl_models.data.label_columns import LabelColumns

        return LabelColumns(found, image_column, MASK_NAMES)
    return LabelFolders(list_paths(found)[0] if isinstance(found, Path) else found, image_column, for_masks)


def is_mask_name(name: str) -> bool:
    return name.removesuffix("s") in MASK_NAMES


class LabelFolders:
    """Splits may lie above the folders or inside them. Without a usual folder of images, all beside the masks are."""

    kind = "folder"

    def __init__(self, listing: Listing, image_folder: str | None, for_masks: bool) -> None:
        self.location, self._store, paths = listing.location, listing.store, listing.paths
        wanted = IMAGE_FOLDERS if image_folder is None else (image_folder.casefold(),)
        usable = sorted((row for row, path in enumerate(paths) if _is_usable(path, wanted)), key=paths.__getitem__)
        if not usable:
            image_rows(paths, self.location)  # It says why there are none.
        parts = dict(zip(usable, below_shared_folder([paths[row] for row in usable]), strict=True))
        folders = {(depth, name) for own in {x[:-1] for x in parts.values()} for depth, name in enumerate(own)}
        masks = sorted((depth, name) for depth, name in folders if is_mask_name(name))
        named = [(depth, wanted.index(name)) for depth, name in folders if name in wanted]
        named = [x for x in named if not for_masks or x[0] in dict(masks)]
        self._others = {
            path.casefold().split("/")[-1 - up]: suffix(path)
            for path in paths
            if suffix(path) in _OTHER_LABELS
            for up in range(1, min(path.count("/"), 2) + 1)
        }
        if not masks and not (named and any(x not in wanted for depth, x in folders if depth == min(named)[0])):
            self._refuse_other_labels(paths)
        if not named and (image_folder is not None or not masks):
            labels = "a folder named masks" if for_masks else "a folder of labels for each task"
            raise UserError(
                f"{self.location} needs a folder named {wanted[0]}, beside {labels}. --image-column takes another name "
                f"for the images{', and --masks another place for the masks' * for_masks}."
            )
        depth, images = min(named or masks)[0], wanted[min(named)[1]] if named else None
        by_folder: dict[str, list[int]] = defaultdict(list)
        for row, own in parts.items():
            by_folder[own[depth] if len(own) > depth + 1 else ""].append(row)
        holders = [images] if images else [name for name in by_folder if not is_mask_name(name)]
        self._label_rows = {name: rows for name, rows in by_folder.items() if name and name not in holders}
        rows = [row for name in holders for row in by_folder[name]]
        known = image_suffixes([suffix(paths[row]) for row in rows])
        rows = [row for row in rows if suffix(paths[row]) in (SUFFIXES if known <= SUFFIXES else known)]
        self._rows = np.array(sorted(rows, key=paths.__getitem__), np.int64)
        # A file is known by its path without the folder that says what it is.
        dropped = {*self._label_rows, *(holders if len(holders) == 1 else ())}
        self._keys = {
            row: own[:depth] + own[depth + 1 :] if own[depth:-1] and own[depth] in dropped else own
            for row, own in parts.items()
        }
        self.splits = self._split(listing)
        self._matches: dict[tuple[str, str], Rows] = {}

    def _refuse_other_labels(self, paths: Sequence[str]) -> None:
        """Where no folder holds labels that can be read."""
        if coco := next(filter(_COCO.search, paths), None):
            raise UserError(
                f"{self.location} has its labels in COCO's JSON ({os.path.basename(coco)}), which cannot be read. "
                "Draw them as a folder of masks beside the images', for example with pycocotools."
            )
        images = {name for path in paths if suffix(path) in SUFFIXES for name in path.casefold().split("/")[:-1]}
        images |= {*IMAGE_FOLDERS}
        folders = sorted(x for x in self._others.keys() - images if is_mask_name(x) or self._others[x] not in _TEXTS)
        if folders:
            raise UserError(self.why_absent(folders[0]))

    def _split(self, listing: Listing) -> dict[str, list[int]]:
        members: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(self._rows.tolist()):
            folder = self._keys[row][0] if len(self._keys[row]) > 1 else WHOLE
            members[listing.splits.get(listing.paths[row], folder)].append(index)
        if not is_split_layout(members):
            if correction(listed := self._listed_splits(listing)):
                return listed
            members[WHOLE] = list(range(len(self._rows)))
        elif loose := members.pop(WHOLE, None):
            log.warning(f"{len(loose):,} image(s) lie beside the splits' folders, and are left out.")
        return dict(members)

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
            places[self._keys[row][-1]].append(index)
        splits: dict[str, list[int]] = {}
        folder = min(candidates, key=lambda x: ("segmentation" not in x.lower(), x.count("/"), x))
        for name, row in folders[folder].items():
            with suppress(BrokenImage):
                lines = decode_text(listing.store.read(row), "surrogateescape").casefold().splitlines()
                found = [_named_by(line, places) for line in lines if line.strip()]
                if any(len(own) > 1 for own in found):
                    raise UserError(f"{listing.store.name(row)} lists a name that several images have. Rename them.")
                if missing := found.count([]):
                    log.warning(f"{missing:,} line(s) of {listing.store.name(row)} name no image, and are ignored.")
                splits |= {name: sorted({own[0] for own in found if own})} if any(found) else {}
        if is_split_layout(splits):
            log.info(f"The splits are those that {os.path.dirname(listing.store.name(row))} lists.")
            return splits
        log.warning(f"The lists beside {listing.store.name(row)} name too few images, so they give no splits.")
        return {}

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


def _is_usable(path: str, image_folders: Collection[str]) -> bool:
    is_scan = suffix(path) in DICOM_SUFFIXES and any(part in image_folders for part in path.casefold().split("/"))
    return is_scan or suffix(path) in LABEL_SUFFIXES


def _named_by(line: str, places: Mapping[str, list[int]]) -> list[int]:
    """The line, or its first word, is an image's name or path, with or without its suffix."""
    names = [re.split(r"[\\/]", text.strip(" \t\"',;"))[-1] for text in (re.split(r"[\s,;]", line.strip())[0], line)]
    return next((places[x] for name in names for x in (name, name.rpartition(".")[0]) if x in places), [])


def below_shared_folder(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Each path's parts in lower case, without its suffix. An archive's paths begin with its own place."""
    stems = [path.casefold().rpartition(".")[0] or path.casefold() for path in paths]
    start = os.path.commonprefix(stems).rfind("/") + 1  # noqa: RUF071
    return [tuple(stem[start:].split("/")) for stem in stems]


def match_labels(
    images: Sequence[tuple[str, ...]],
    labels: Sequence[tuple[str, ...]],
    name_of: Callable[[int], str],
    endings: Collection[str] = (),
) -> Rows:
    """For each image, the index of its label, or MISSING. Both are given as `below_shared_folder` gives them.

    A label is named like its image, and may end as in a_mask.png or a.mask.png. Folders count only where names repeat.
    """
    words = {*(x.casefold() for x in endings), *(x.casefold().removesuffix("s") for x in endings)}
    ending = re.compile(f"[_.-]({'|'.join(map(re.escape, [*sorted(words), 'mask', 'label', 'seg', 'gt']))})$")
    for shorten in (lambda parts: parts[-1:], lambda parts: parts[:-1][:1] + parts[-1:], lambda parts: parts):
        image_keys, label_keys = (["/".join(shorten(parts)) for parts in side] for side in (images, labels))
        if len(set(image_keys)) == len(images) and len({ending.sub("", key) for key in label_keys}) == len(labels):
            break
    owners: dict[str, list[int]] = defaultdict(list)
    for index, key in enumerate(image_keys):
        owners[key].append(index)
    places, strays = np.full(len(images), MISSING), []
    for at, key in enumerate(label_keys):
        found = owners.get(key) or owners.get(ending.sub("", key)) or []
        if len(found) > 1:
            raise UserError(f"Several images are named like {name_of(at)}. Keep one, or rename the others.")
        if not found:
            strays.append(at)
        elif places[found[0]] != MISSING:
            raise UserError(f"{name_of(places[found[0]])} and {name_of(at)} label one image. Keep one.")
        else:
            places[found[0]] = at
    if strays:
        problem = f"{len(strays):,} label(s) are named like no image, such as {name_of(strays[0])}"
        if (places == MISSING).all():
            raise UserError(f"All {problem}. The label of a.jpg is a.png, a_mask.png or a.npy.")
        log.warning(f"{problem}. They are left out.")
    return places
