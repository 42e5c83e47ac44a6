"""Which image files of a folder are the labels of others. A job on images must not take those for photos."""

from collections.abc import Sequence
from contextlib import suppress

from ssl_models.core.console import quietly
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import read_raster
from ssl_models.data.images import MISSING
from ssl_models.data.sources.folders import Listing, suffix
from ssl_models.data.sources.label_names import below_shared_folder, names_labels, tell_apart
from ssl_models.dense.labels.pairing import LabelFolders

_JPEG = ("jpg", "jpeg")
_STRETCHES, _STRETCH = 16, 256
_LOOKED_AT = 8
_FLAT_SHARE = 0.7
"""In a mask, at least this share of the pixels equal their neighbour."""


def label_rows(listing: Listing, rows: Sequence[int]) -> set[int]:
    """Return those of `rows` that are named like another image, and by their folder or their look are its labels."""
    if not _may_hold_labels([listing.paths[row] for row in rows]):
        return set()
    labels: set[int] = set()
    with quietly(), suppress(UserError):
        found = LabelFolders(listing, sorted(rows, key=listing.paths.__getitem__), None, for_masks=False)
        for source in found.sources:
            with suppress(UserError):
                matches = (found.labels(split, source, source)[1].tolist() for split in found.splits)
                paired_rows = [row for of_split in matches for row in of_split if row != MISSING]
                if paired_rows and _are_labels(listing, source, paired_rows, found.has_image_folder):
                    labels.update(found.rows_of(source))
    return labels


def _may_hold_labels(paths: Sequence[str]) -> bool:
    """A quick look, which rules out most folders of photos."""
    folders = {path.rpartition("/")[0] for path in paths}
    if any(map(names_labels, {name for folder in folders for name in folder.casefold().split("/")})):
        return True
    for start in range(0, len(paths), max(_STRETCH, len(paths) // _STRETCHES)):
        stretch = paths[start : start + _STRETCH]
        if tell_apart(below_shared_folder(stretch), list(map(suffix, stretch))):
            return True
    return False


def _are_labels(listing: Listing, source: str, rows: Sequence[int], has_image_folder: bool) -> bool:
    """A class may be called mask or edge too, and a PNG beside a JPEG may be the same photo."""
    sample = rows[:: len(rows) // _LOOKED_AT + 1]
    if names_labels(source) and has_image_folder:
        return True
    if any(suffix(listing.paths[row]) in _JPEG for row in sample):
        return False
    return 2 * sum(_is_flat(listing, row) for row in sample) > len(sample)


def _is_flat(listing: Listing, row: int) -> bool:
    with suppress(BrokenImage):
        values = read_raster(listing.store.read(row)).values
        return values.shape[1] > 1 and (values[:, 1:] == values[:, :-1]).all(axis=2).mean() >= _FLAT_SHARE
    return False
