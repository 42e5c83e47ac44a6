"""Which layout a listing of files has: label files that are named like their images, or COCO's or YOLO's outlines."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import DICOM_SUFFIXES, NIFTI_SUFFIXES, SUFFIXES, UNREADABLE_SUFFIXES
from ssl_models.data.images import Images, plain_images
from ssl_models.data.sources.folders import Listing, image_rows, suffix
from ssl_models.data.sources.label_names import (
    IMAGE_FOLDERS,
    NAMED_AS_COCO,
    below_shared_folder,
    is_mask_name,
    names_labels,
)
from ssl_models.data.sources.paired_files import PairedFiles
from ssl_models.data.stores import Rows, Store
from ssl_models.dense.classes.tables import FoundTables, tables_in
from ssl_models.dense.labels.coco import CocoLabels, coco_files
from ssl_models.dense.labels.readers import LabelReader
from ssl_models.dense.labels.yolo import find_yolo

LABEL_SUFFIXES = SUFFIXES | NIFTI_SUFFIXES | {"npy"}
_TEXT_SUFFIXES = ("json", "xml", "txt")
_ARRAY_SUFFIXES = ("exr", "pfm", "mat", "h5", "hdf5", "npz", "pt", "gz", "nrrd", "mha")
_UNREADABLE_LABEL_SUFFIXES = {*_ARRAY_SUFFIXES, *_TEXT_SUFFIXES, *UNREADABLE_SUFFIXES, *DICOM_SUFFIXES}
_READABLE_FORMS = "PNG, TIFF, NIfTI or .npy"
_COCO_PIXEL_MAPS = re.compile(r"(^|/)(panoptic_\w+|\w+_pixelmaps)/", re.IGNORECASE)


def read_listing(
    listing: Listing, image_column: str | None, for_masks: bool, description: str | None = None
) -> LabelReader:
    """Return the reader for the layout that the files have, or raise a `UserError` that says what is missing.

    Args:
        listing: All files of the data.
        image_column: The folder or file ending of the images, if the user named one.
        for_masks: Whether the labels wanted are those in a folder that is named like masks.
        description: The path of a YOLO data set's YAML file, if the user named one.
    """
    is_coco = any(map(NAMED_AS_COCO.search, listing.paths))
    usable = _usable_rows(listing, image_column, is_coco)

    # Masks and COCO's JSON come first, since YOLO's text files are often made from them.
    may_be_yolo = description is not None or not (image_column or is_coco or _has_label_files(listing, usable))
    if may_be_yolo:
        yolo = find_yolo(listing, description)
        if yolo is not None:
            return yolo
        if description is not None:
            raise UserError(f"{description} describes no images with YOLO's text files. Give a folder as --data.")

    folders = LabelFolders(listing, sorted(usable, key=listing.paths.__getitem__), image_column, for_masks)
    if not folders.sources:
        json_files = coco_files(listing)
        if json_files:
            return CocoLabels(listing, json_files, usable)
    folders.refuse_without_labels(for_masks)
    return folders


class LabelFolders:
    """A `LabelReader` of label files, which lie in folders of their own or beside their images."""

    kind = "folder"
    has_groups = False

    def __init__(self, listing: Listing, usable: Sequence[int], image_folder: str | None, for_masks: bool) -> None:
        self.location = listing.location
        self._listing = listing
        self._files = PairedFiles(listing, usable, image_folder, for_masks)
        self.sources = self._files.sources
        self.splits = self._files.splits

    def refuse_without_labels(self, for_masks: bool) -> None:
        """Raise a `UserError` if there are no images, or if the labels are in a format that cannot be read."""
        has_images = len(self._files.image_rows) > 0
        if self.sources and has_images:
            return
        unreadable = self._folders_of_unreadable_labels()
        if unreadable:
            raise UserError(self.why_absent(unreadable[0]))
        if not has_images:
            labels = "a folder named masks" if for_masks else "a folder of labels for each task"
            masks_flag = ", and --masks another place for the masks" if for_masks else ""
            raise UserError(
                f"{self.location} needs a folder named {self._files.image_names[0]}, beside {labels}; or each label "
                f"beside its image, as a_mask.png. --image-column takes another name for the images{masks_flag}."
            )

    def why_absent(self, source: str) -> str | None:
        ending = self._unreadable_suffixes.get(source)
        if ending is None:
            return None
        return (
            f"{source} in {self.location} holds .{ending} files, which cannot be read. Save them as {_READABLE_FORMS}."
        )

    def images(self, split: str) -> Images:
        return plain_images(self._listing.store, self._image_rows(split))

    def paths(self, split: str) -> list[str]:
        return [self._listing.paths[row] for row in self._image_rows(split).tolist()]

    def groups(self, split: str) -> list[str]:
        return []

    def labels(self, split: str, source: str, task: str) -> tuple[Store, Rows]:
        return self._listing.store, self._files.label_rows(split, source, task)

    def class_tables(self, source: str) -> FoundTables:
        return self._tables

    def _image_rows(self, split: str) -> Rows:
        return self._files.image_rows[self.splits[split]]

    @cached_property
    def _tables(self) -> FoundTables:
        return tables_in(self._listing)

    @cached_property
    def _unreadable_suffixes(self) -> dict[str, str]:
        """The suffix of the files that may be labels and cannot be read, by the names of their two nearest folders."""
        suffixes = {}
        for path in self._listing.paths:
            if suffix(path) in _UNREADABLE_LABEL_SUFFIXES:
                for folder in _folder_names(path)[-2:]:
                    suffixes[folder] = suffix(path)
        return suffixes

    def _folders_of_unreadable_labels(self) -> list[str]:
        """Return the folders without images that hold arrays, or that are named like masks and hold text files."""
        image_paths = [path for path in self._listing.paths if suffix(path) in SUFFIXES]
        image_folders = {folder for path in image_paths for folder in _folder_names(path)} | set(IMAGE_FOLDERS)
        return sorted(
            folder
            for folder, ending in self._unreadable_suffixes.items()
            if folder not in image_folders and (is_mask_name(folder) or ending not in _TEXT_SUFFIXES)
        )


def _folder_names(path: str) -> list[str]:
    return path.casefold().split("/")[:-1]


def _usable_rows(listing: Listing, image_column: str | None, is_coco: bool) -> list[int]:
    """Return the rows of the files that may be images or labels, and refuse a listing that has none."""
    image_folders = IMAGE_FOLDERS if image_column is None else (image_column.casefold(),)
    rows = [row for row, path in enumerate(listing.paths) if _is_usable(path, image_folders)]
    if is_coco:
        rows = [row for row in rows if not _COCO_PIXEL_MAPS.search(listing.paths[row])]
    if not rows:
        image_rows(listing.paths, listing.location, read=listing.store.read)  # It says why, if there are no images.
        raise UserError(f"{listing.location} holds no labels. Put the scans into images/, and their masks into masks/.")
    return rows


def _is_usable(path: str, image_folders: Collection[str]) -> bool:
    """Return whether a file may be an image or a label. A DICOM file counts only inside a folder of images."""
    ending = suffix(path)
    if ending in LABEL_SUFFIXES:
        return True
    return ending in DICOM_SUFFIXES and any(part in image_folders for part in path.casefold().split("/"))


def _has_label_files(listing: Listing, usable: Sequence[int]) -> bool:
    """Return whether a folder outside those of the images is named for labels, and holds image files or arrays."""
    folders = {parts[:-1] for parts in below_shared_folder([listing.paths[row] for row in usable])}
    return any(names_labels(name) for folder in folders if "images" not in folder for name in folder[-2:])
