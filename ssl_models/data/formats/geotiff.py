"""Where a GeoTIFF's pixels lie on the earth, and writing other values on the same grid."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from ssl_models.data.formats.band_names import band_names_tag
from ssl_models.data.formats.rasters import GDAL_NODATA, is_tiff, reading
from ssl_models.data.formats.tiff_pages import open_tiff, orientation_of

_PLACING_TAGS = (33922, 34264, 50844)
"""Tie points, an affine transform, and a sensor's rational polynomials. Any of them places an image."""
_DESCRIBING_TAGS = (33550, 34735, 34736, 34737)
"""The size of a pixel, and the three tags that name the coordinate system."""
_ORIENTATION = 274
_TILE_SIDE = 256
_MAX_CLASSIC_BYTES = 2**31
"""Values beyond this may not fit in a classic TIFF's 4 GiB, so they are written as BigTIFF."""


class Grid(NamedTuple):
    """The tags that place a GeoTIFF's pixels. They refer to the pixels as stored, whatever the orientation says."""

    tags: list[tuple[int, int, int, Any]]
    """Each one's code, type, count and value."""
    orientation: int


class Bands(NamedTuple):
    """What a GeoTIFF says of its values."""

    names: Sequence[str]
    nodata: float
    colours: np.ndarray | None = None
    """(3, values) in 0..65535, for one band of class numbers."""


def read_grid(source: bytes | str) -> Grid | None:
    """Return the grid of a TIFF file's path or of any image's bytes, or None if it has none."""
    if isinstance(source, bytes) and not is_tiff(source):
        return None
    with reading(), open_tiff(source) as tiff:
        page = tiff.series[0].keyframe
        if not any(code in page.tags for code in _PLACING_TAGS):
            return None
        tags = [page.tags[code].astuple()[:4] for code in _PLACING_TAGS + _DESCRIBING_TAGS if code in page.tags]
        # The values are bytes in the file's own order, which numbers must not stay in.
        portable = [
            (code, kind, count, content if kind == tifffile.DATATYPE.ASCII else page.tags[code].value)
            for code, kind, count, content in tags
        ]
        return Grid(portable, orientation_of(page))


def write_geotiff(file: Path, open_values: Callable[[], np.ndarray], grid: Grid, bands: Bands) -> None:
    """Write a tiled and compressed GeoTIFF.

    Args:
        file: Where to.
        open_values: Returns the (H, W, bands) values in the order in which the grid's file stores its pixels. It is
            called again for each tile, so that a memory-mapped array never has more than that in memory.
        grid: Where the pixels lie.
        bands: What they mean.
    """
    values = open_values()
    height, width, band_count = values.shape

    def tiles() -> Iterator[np.ndarray]:
        for top in range(0, height, _TILE_SIDE):
            for left in range(0, width, _TILE_SIDE):
                yield np.array(open_values()[top : top + _TILE_SIDE, left : left + _TILE_SIDE])

    tags = [
        *grid.tags,
        (_ORIENTATION, "H", 1, grid.orientation),
        (GDAL_NODATA, "s", 0, str(bands.nodata)),
    ]
    tifffile.imwrite(
        file,
        tiles(),
        shape=values.shape if band_count > 1 else (height, width),
        dtype=values.dtype,
        tile=(_TILE_SIDE, _TILE_SIDE),
        compression="zlib",
        maxworkers=1,  # More would gather hundreds of megabytes of tiles first.
        bigtiff=values.nbytes > _MAX_CLASSIC_BYTES,
        photometric="minisblack" if bands.colours is None else "palette",
        planarconfig="contig" if band_count > 1 else None,
        colormap=bands.colours,
        extratags=[*((*tag, True) for tag in tags), band_names_tag(bands.names)],
        metadata=None,
    )
