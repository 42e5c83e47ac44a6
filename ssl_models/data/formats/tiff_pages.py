"""Which pages of a TIFF file make up its image, and which way up that is.

tifffile groups the pages of a file into series. The first series is the image, and its keyframe is the page whose tags
describe all of its pages.
"""

import io
import re
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags

from ssl_models.data.formats.photos import BrokenImage

_UUID_OF_FILE = re.compile(r"<(?:\w+:)?OME\b[^>]*\bUUID=[\"']([^\"']*)")
_UUID_OF_PLANES = re.compile(r"<(?:\w+:)?UUID\b[^>]*>\s*([^<\s]+)")
_MAX_PREVIEW_SHARE = 0.25
"""Of the image's area. A slide also holds a thumbnail and a photo of its label, and need not mark them."""


def open_tiff(source: bytes | str) -> tifffile.TiffFile:
    """Open a file's bytes or path. Of an OME-TIFF set, the file gives the planes that it holds itself."""

    def open_with(**flags: Any) -> tifffile.TiffFile:
        return tifffile.TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source, **flags)

    tiff = open_with()
    description = tiff.ome_metadata or ""
    holds_all_planes = set(_UUID_OF_PLANES.findall(description)) <= set(_UUID_OF_FILE.findall(description))
    if holds_all_planes:
        return tiff
    tiff.close()
    return open_with(is_ome=False, is_mmstack=False, is_imagej=False)


def further_images(tiff: Any) -> list[Any]:
    """Return the series after the first that are neither previews nor masks."""
    first, *others = tiff.series
    max_preview_area = _MAX_PREVIEW_SHARE * _area(first.keyframe)
    unmarked = [series for series in others if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    return [series for series in unmarked if _area(series.keyframe) > max_preview_area]


def read_pages(tiff: Any) -> tuple[np.ndarray, str]:
    """Return all pages as one array, and its axes as tifffile names them. Raise `BrokenImage` if they make none."""
    first = tiff.series[0]
    further = further_images(tiff)
    if not further:
        return first.asarray(maxworkers=1), first.axes
    are_alike = all(series.shape == first.shape and series.dtype == first.dtype for series in further)
    if first.axes != "YX" or not are_alike:
        raise BrokenImage(
            f"it holds {1 + len(further):,} images; save each apart, or add --as-photos to take the first"
        )
    return np.stack([series.asarray(maxworkers=1) for series in (first, *further)]), "IYX"


def orientation_of(page: Any) -> int:
    """Return a page's EXIF orientation, from 1 to 8."""
    orientation = page.tags.valueof(ExifTags.Base.Orientation)
    return int(orientation) if orientation in range(1, 9) else 1


def _area(page: Any) -> int:
    return page.imagelength * page.imagewidth
