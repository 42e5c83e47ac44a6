"""Which image files of a folder are the labels of others. A job on images must not take those for photos."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ssl_models.core.console import quietly
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import NIFTI_SUFFIXES, BrokenImage
from ssl_models.data.formats.rasters import read_raster
from ssl_models.data.images import MISSING
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.label_names import (
    SAMPLED_STRETCHES,
    STRETCH_LENGTH,
    below_shared_folder,
    names_labels,
    suggests_masks,
    tell_apart,
)
from ssl_models.data.sources.paired_files import PairedFiles
from ssl_models.data.volumes.nifti import read_volume

_JPEG_SUFFIXES = ("jpg", "jpeg")
_SAMPLED_FILES = 8
_MIN_FLAT_SHARE = 0.7
"""In a mask, at least this share of the pixels equal their neighbour."""


def label_rows(listing: Listing, rows: Sequence[int]) -> set[int]:
    """Return those of `rows` that are named like another image, and by their folder or their look are its labels."""
    labels = _label_volumes(listing, rows)
    if not _may_hold_labels([listing.paths[row] for row in rows]):
        return labels
    # A layout that a dense task would refuse is no fault in a job on images: its files just stay images.
    with quietly(), suppress(UserError):
        files = PairedFiles(listing, sorted(rows, key=listing.paths.__getitem__), None, for_masks=False)
        for source in files.sources:
            with suppress(UserError):
                if _holds_labels(listing, files, source):
                    labels.update(files.rows_of(source))
    return labels


def _label_volumes(listing: Listing, rows: Sequence[int]) -> set[int]:
    """Return the rows of volumes that are named like masks and look so, beside others that are not."""
    if suffix(listing.paths[rows[0]]) not in NIFTI_SUFFIXES:
        return set()
    named_like_masks = [row for row in rows if suggests_masks(listing.paths[row].rpartition("/")[2].casefold())]
    are_some = 0 < len(named_like_masks) < len(rows)
    return set(named_like_masks) if are_some and _are_mostly_flat(listing, named_like_masks) else set()


def _may_hold_labels(paths: Sequence[str]) -> bool:
    """Take a quick look at the names, which rules out most folders of photos."""
    folders = {path.rpartition("/")[0] for path in paths}
    folder_names = {name for folder in folders for name in folder.casefold().split("/")}
    if any(map(names_labels, folder_names)):
        return True
    step = max(STRETCH_LENGTH, len(paths) // SAMPLED_STRETCHES)
    for start in range(0, len(paths), step):
        stretch = paths[start : start + STRETCH_LENGTH]
        if tell_apart(below_shared_folder(stretch), list(map(suffix, stretch))):
            return True
    return False


def _holds_labels(listing: Listing, files: PairedFiles, source: str) -> bool:
    """Return whether the files of a folder or ending are labels.

    Names alone do not settle it: a class may be called mask or edge too, and a PNG beside a JPEG may be the same photo.
    """
    paired_rows = [
        row for split in files.splits for row in files.label_rows(split, source, source).tolist() if row != MISSING
    ]
    if not paired_rows:
        return False
    if names_labels(source) and files.has_image_folder:
        return True
    return _are_mostly_flat(listing, paired_rows)


def _are_mostly_flat(listing: Listing, rows: Sequence[int]) -> bool:
    sample = rows[:: len(rows) // _SAMPLED_FILES + 1]
    if any(suffix(listing.paths[row]) in _JPEG_SUFFIXES for row in sample):
        return False
    flat_rows = [row for row in sample if _is_flat(listing, row)]
    return 2 * len(flat_rows) > len(sample)


def _is_flat(listing: Listing, row: int) -> bool:
    """Return whether most pixels of a file equal their left neighbour, as in a mask and unlike in a photo."""
    try:
        content = listing.store.read(row)
        if suffix(listing.paths[row]) in NIFTI_SUFFIXES:
            return _is_flat_where_filled(read_volume(content).values)
        values = read_raster(content).values  # (H, W, bands)
    except BrokenImage:
        return False
    if values.shape[1] <= 1:
        return False
    equals_neighbour = (values[:, 1:] == values[:, :-1]).all(axis=2)
    return equals_neighbour.mean() >= _MIN_FLAT_SHARE


def _is_flat_where_filled(voxels: np.ndarray) -> bool:
    """Return whether a volume is flat wherever it is not 0. A scan may be mostly empty too, but varies elsewhere."""
    is_filled = voxels[1:] != 0
    equals_neighbour = voxels[1:] == voxels[:-1]
    return bool(equals_neighbour[is_filled].sum() >= _MIN_FLAT_SHARE * is_filled.sum())
