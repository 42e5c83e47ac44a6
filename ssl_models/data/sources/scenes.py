"""A large image, of which a window is read without the rest where its format allows that."""

import io
import math
import os
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, Literal

import numpy as np
import tifffile
from PIL import Image, ImageOps
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ssl_models.data.formats.orientations import stored_window, upright_shape
from ssl_models.data.formats.photos import MAX_PIXELS, BrokenImage, decode, open_image, upright_size
from ssl_models.data.formats.rasters import (
    GDAL_NODATA,
    NPY,
    Raster,
    as_npy,
    band_axis,
    from_array,
    is_dicom,
    is_photo,
    is_tiff,
    read_npy,
    read_raster,
    reading,
    require_plain_colours,
    tiff_nodata,
    tiff_raster,
)
from ssl_models.data.formats.tiff_pages import further_images, open_tiff, orientation_of
from ssl_models.data.images import Images

_LARGEST_SEGMENT = 1 << 24
_WINDOWED = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)


class Scene:
    """A window is a small file of its own, with the scene's values. All methods may raise `BrokenImage`."""

    shape: tuple[int, int]
    """Height and width of the upright image."""

    def __init__(self, images: Images, index: int) -> None:
        self._images = images
        self._index = index
        self._path = images.name(index)
        self._read_in_place: Literal["npy", "tiff"] | None = None
        with reading():
            if os.path.isfile(self._path):
                self._open_in_place()
            if not self.is_windowed:
                self.shape = self._decoded_shape(images.read(index))

    @property
    def is_windowed(self) -> bool:
        """Otherwise the first window decodes all of it, and the scene keeps that."""
        return self._read_in_place is not None

    def window(self, top: int, left: int, size: int) -> bytes:
        rows = slice(top, min(top + size, self.shape[0]))
        columns = slice(left, min(left + size, self.shape[1]))
        with reading():
            if self._read_in_place == "npy":
                return _array_as_file(self._mapped()[rows, columns])
            if self._read_in_place == "tiff":
                return self._of_tiff(rows, columns)
            return self._of_decoded(rows, columns)

    def _open_in_place(self) -> None:
        with open(self._path, "rb") as file:
            start = file.read(132)
        if start.startswith(NPY):
            self.shape = self._mapped().shape[:2]
            self._read_in_place = "npy"
        elif is_tiff(start):
            with open_tiff(self._path) as tiff:
                series = tiff.series[0]
                stored_shape = None if further_images(tiff) else _shape_if_windowed(series)
                if stored_shape is not None:
                    self.shape = upright_shape(stored_shape, orientation_of(series.keyframe))
                    self._read_in_place = "tiff"

    def _mapped(self) -> Any:
        return _bands_last(np.load(self._path, mmap_mode="r", allow_pickle=False))

    def _of_tiff(self, rows: slice, columns: slice) -> bytes:
        with open_tiff(self._path) as tiff:
            series = tiff.series[0]
            page = series.keyframe
            rows, columns = stored_window(rows, columns, self.shape, orientation_of(page))
            if series.dataoffset is None:
                values = np.dstack([_from_segments(tiff, frame, rows, columns) for frame in series.pages])
            else:
                whole = np.memmap(self._path, tiff.byteorder + series.dtype.char, "r", series.dataoffset, series.shape)
                values = np.atleast_3d(_bands_last(whole, series.axes)[rows, columns]).astype(series.dtype)
            return _as_tiff(tiff_raster(page, values), EXTRASAMPLE.ASSOCALPHA in page.extrasamples)

    def _decoded_shape(self, content: bytes) -> tuple[int, int]:
        if not (content.startswith(NPY) or is_tiff(content) or is_dicom(content)) and is_photo(content):
            with suppress(OSError):  # It may still be repaired.
                return upright_size(open_image(content))[::-1]
        whole: Any = self._decoded
        return whole.size[::-1] if isinstance(whole, Image.Image) else getattr(whole, "values", whole).shape[:2]

    @cached_property
    def _decoded(self) -> Image.Image | Raster | np.ndarray:
        content = self._images.read(self._index)
        if content.startswith(NPY):
            return _bands_last(read_npy(content))
        if is_photo(content) and not is_dicom(content):
            with suppress(OSError, ValueError):
                return ImageOps.exif_transpose(open_image(content))
            with suppress(BrokenImage):  # That repairs what it can. Pillow does not know every TIFF.
                return decode(content, MAX_PIXELS)[0]
            return require_plain_colours(read_raster(content))
        return read_raster(content)

    def _of_decoded(self, rows: slice, columns: slice) -> bytes:
        whole = self._decoded
        if isinstance(whole, Raster):
            return _as_tiff(whole._replace(values=whole.values[rows, columns]))
        if isinstance(whole, np.ndarray):
            return _array_as_file(whole[rows, columns])
        part = whole.crop((columns.start, rows.start, columns.stop, rows.stop))
        if part.mode not in ("1", "L", "LA", "P", "RGBA"):
            part = part.convert("RGBA" if part.mode == "PA" else "RGB")
        file = io.BytesIO()
        part.save(file, "PNG", compress_level=0)
        return file.getvalue()


def _array_as_file(window: np.ndarray) -> bytes:
    """A .npy file does not name its axes, so the bands of a narrow window could be taken for a side."""
    if window.ndim == 2 or band_axis(window.shape) == 2:
        return as_npy(window)
    return _as_tiff(from_array(window, "YXS"))


def _bands_last(values: Any, axes: str = "QYX") -> Any:
    """A view, which reads nothing."""
    return values if values.ndim == 2 else from_array(values, axes).values


def _shape_if_windowed(series: Any) -> tuple[int, int] | None:
    page = series.keyframe
    is_plain = page.photometric in _WINDOWED or (page.photometric, page.compression) == (
        PHOTOMETRIC.YCBCR,
        COMPRESSION.JPEG,
    )
    if not is_plain or len(series.shape) > 3 or page.imagedepth > 1 or 1 < page.bitspersample < 8:
        return None
    bands = band_axis(series.shape, series.axes) if len(series.shape) == 3 else None
    height, width = (side for axis, side in enumerate(series.shape) if axis != bands)
    is_in_segments = (height, width) == (page.imagelength, page.imagewidth) and math.prod(
        page.chunks
    ) <= _LARGEST_SEGMENT
    return (height, width) if series.dataoffset is not None or is_in_segments else None


def _from_segments(tiff: Any, frame: Any, rows: slice, columns: slice) -> np.ndarray:
    """(h, w, bands) of one page, from only those of its tiles or strips that the window touches."""
    page = frame.keyframe
    planes, _, height, width, samples = page.shaped
    high, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (min(page.rowsperstrip, height), width)
    down, across, marker = -(-height // high), -(-width // wide), tiff_nodata(page)
    found = np.full((rows.stop - rows.start, columns.stop - columns.start, planes, samples), marker or 0).astype(
        page.dtype
    )
    touched = (range(span.start // side, (span.stop - 1) // side + 1) for span, side in ((rows, high), (columns, wide)))
    for plane, row, column in product(range(planes), *touched):
        index, top, left = (plane * down + row) * across + column, row * high, column * wide
        if count := frame.databytecounts[index]:  # A sparse file leaves out those without data.
            tiff.filehandle.seek(frame.dataoffsets[index])
            encoded = tiff.filehandle.read(count)
            tables = {"jpegtables": frame.jpegtables, "jpegheader": page.jpegheader}
            segment = page.decode(encoded, index, **tables)[0][0]
            part = segment[
                max(rows.start - top, 0) : rows.stop - top, max(columns.start - left, 0) : columns.stop - left
            ]
            found[max(top - rows.start, 0) :, max(left - columns.start, 0) :, plane][: len(part), : part.shape[1]] = (
                part
            )
    return found.reshape(*found.shape[:2], -1)


def _as_tiff(raster: Raster, is_premultiplied: bool = False) -> bytes:
    values = raster.values
    if values.dtype == bool and raster.bands > 1:
        values = values * np.uint8(255)
    extra_sample = "unassalpha" if raster.has_alpha else "unspecified"
    if is_premultiplied and raster.has_alpha and not np.isin(values[..., -1], (0, 255, 65535)).all():
        extra_sample = "assocalpha"  # The two differ only where a pixel is partly transparent.
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        values[..., 0] if raster.bands == 1 else values,
        photometric="rgb" if raster.is_colour else "minisblack" if raster.palette is None else "palette",
        planarconfig="contig" if raster.bands > 1 else None,
        extrasamples=[extra_sample] * (raster.bands - (3 if raster.is_colour else 1)) or None,
        colormap=raster.palette,
        extratags=[] if raster.nodata is None else [(GDAL_NODATA, "s", 0, repr(raster.nodata), False)],
        metadata=None,
    )
    return file.getvalue()
