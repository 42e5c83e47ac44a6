"""Windows of a TIFF file, read without the rest of it, and written as small TIFF files of their own.

tifffile decodes the tiles and strips, and they are put together here. Its zarr store could do that too, but takes a
third longer for a window and 0.4 s to import.
"""

import io
import math
from itertools import product
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ssl_models.data.formats.band_names import band_names_tag
from ssl_models.data.formats.orientations import stored_window, upright_shape
from ssl_models.data.formats.rasters import GDAL_NODATA, Raster, band_axis, bands_last, tiff_nodata, tiff_raster
from ssl_models.data.formats.tiff_pages import further_images, open_tiff, orientation_of

_MAX_SEGMENT_VALUES = 1 << 24
"""A segment is a tile or a strip, which is decoded whole. Larger ones would save nothing."""
_PLAIN_COLOUR_SPACES = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)


def shape_if_windowed(path: str) -> tuple[int, int] | None:
    """Return the upright height and width of a TIFF file of which `read_window` can read a part, and else None."""
    with open_tiff(path) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        if further_images(tiff) or len(series.shape) > 3 or not _has_plain_values(page):
            return None
        sides = list(series.shape)
        if len(sides) == 3:
            del sides[band_axis(series.shape, series.axes)]
        height, width = sides
        is_contiguous = series.dataoffset is not None
        pages_are_whole_images = height == page.imagelength and width == page.imagewidth
        if is_contiguous or (pages_are_whole_images and math.prod(page.chunks) <= _MAX_SEGMENT_VALUES):
            return upright_shape((height, width), orientation_of(page))
        return None


def read_window(path: str, shape: tuple[int, int], rows: slice, columns: slice) -> bytes:
    """Return a window of the upright image, whose height and width are `shape`, as the bytes of a TIFF file."""
    with open_tiff(path) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        rows, columns = stored_window(rows, columns, shape, orientation_of(page))
        if series.dataoffset is None:
            values = np.dstack([_window_from_segments(tiff, frame, rows, columns) for frame in series.pages])
        else:
            whole = np.memmap(path, tiff.byteorder + series.dtype.char, "r", series.dataoffset, series.shape)
            values = np.atleast_3d(bands_last(whole, series.axes)[rows, columns]).astype(series.dtype)
        return as_tiff(tiff_raster(page, values), is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples)


def as_tiff(raster: Raster, is_premultiplied: bool = False) -> bytes:
    """Return the bytes of an uncompressed TIFF file that holds a raster, with what it says of its values."""
    values = raster.values
    if values.dtype == bool and raster.bands > 1:
        values = values * np.uint8(255)

    if raster.is_colour:
        photometric = "rgb"
    elif raster.palette is not None:
        photometric = "palette"
    else:
        photometric = "minisblack"

    extra_bands = raster.bands - (3 if raster.is_colour else 1)
    if not raster.has_alpha:
        extra_sample = "unspecified"
    elif is_premultiplied and not np.isin(values[..., -1], (0, 255, 65535)).all():
        extra_sample = "assocalpha"  # The two kinds of alpha differ only where a pixel is partly transparent.
    else:
        extra_sample = "unassalpha"

    tags: list[tuple[Any, ...]] = [band_names_tag(raster.band_names)] if raster.band_names else []
    if raster.nodata is not None:
        tags.append((GDAL_NODATA, "s", 0, repr(raster.nodata), False))

    file = io.BytesIO()
    tifffile.imwrite(
        file,
        values[..., 0] if raster.bands == 1 else values,
        photometric=photometric,
        planarconfig="contig" if raster.bands > 1 else None,
        extrasamples=[extra_sample] * extra_bands or None,
        colormap=raster.palette,
        extratags=tags,
        metadata=None,
    )
    return file.getvalue()


def _has_plain_values(page: Any) -> bool:
    """Return whether a page's decoded values mean the same in a file of their own, without any conversion."""
    is_jpeg_in_colour = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG  # It gives RGB.
    has_plain_colours = page.photometric in _PLAIN_COLOUR_SPACES or is_jpeg_in_colour
    is_volume = page.imagedepth > 1
    has_packed_values = 1 < page.bitspersample < 8
    return has_plain_colours and not is_volume and not has_packed_values


def _window_from_segments(tiff: Any, frame: Any, rows: slice, columns: slice) -> np.ndarray:
    """Return the (h, w, bands) window of one page, from only those of its tiles or strips that the window touches."""
    page = frame.keyframe
    planes, _depth, height, width, samples = page.shaped  # The bands lie in planes or in samples.
    segment_height = page.tilelength if page.is_tiled else min(page.rowsperstrip, height)
    segment_width = page.tilewidth if page.is_tiled else width
    grid_rows = math.ceil(height / segment_height)
    grid_columns = math.ceil(width / segment_width)

    window_height = rows.stop - rows.start
    window_width = columns.stop - columns.start
    window = np.full((window_height, window_width, planes, samples), tiff_nodata(page) or 0).astype(page.dtype)
    touched = product(range(planes), _touched_segments(rows, segment_height), _touched_segments(columns, segment_width))
    for plane, grid_row, grid_column in touched:
        index = (plane * grid_rows + grid_row) * grid_columns + grid_column
        if not frame.databytecounts[index]:  # A sparse file leaves out the segments without data.
            continue
        segment = _decode_segment(tiff, frame, index)
        segment_rows, window_rows = _overlap(rows, grid_row * segment_height, segment.shape[0])
        segment_columns, window_columns = _overlap(columns, grid_column * segment_width, segment.shape[1])
        window[window_rows, window_columns, plane] = segment[segment_rows, segment_columns]
    return window.reshape(window_height, window_width, -1)


def _touched_segments(span: slice, segment_length: int) -> range:
    return range(span.start // segment_length, (span.stop - 1) // segment_length + 1)


def _overlap(span: slice, segment_start: int, segment_length: int) -> tuple[slice, slice]:
    """Return where a segment and a window's `span` overlap on one axis: within the segment, and within the window."""
    start = max(span.start, segment_start)
    stop = max(start, min(span.stop, segment_start + segment_length))
    return slice(start - segment_start, stop - segment_start), slice(start - span.start, stop - span.start)


def _decode_segment(tiff: Any, frame: Any, index: int) -> np.ndarray:
    """Return the (h, w, samples) values of one tile or strip."""
    page = frame.keyframe
    tiff.filehandle.seek(frame.dataoffsets[index])
    encoded = tiff.filehandle.read(frame.databytecounts[index])
    values, _position, _shape = page.decode(encoded, index, jpegtables=frame.jpegtables, jpegheader=page.jpegheader)
    return values[0]  # The first axis is the depth, which is 1.
