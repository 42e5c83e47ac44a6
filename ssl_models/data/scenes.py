"""A large image, of which a window is read without the rest where its format allows that."""

import io
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps
from tifffile import COMPRESSION, PHOTOMETRIC

from ssl_models.data.decode import open_image, upright_size
from ssl_models.data.images import Images
from ssl_models.data.rasters import (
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
    tiff_nodata,
    tiff_raster,
)

_LARGEST_SEGMENT = 1 << 24
_WINDOWED = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)


class Scene:
    """A window is a small file of its own, with the scene's values. All methods may raise `BrokenImage`."""

    shape: tuple[int, int]
    """Height and width."""
    is_windowed: bool
    """Otherwise the first window decodes all of it, and the scene keeps that."""

    def __init__(self, images: Images, index: int) -> None:
        self._path, self._read = images.name(index), lambda: images.read(index)
        self._cut: Callable[[slice, slice], bytes] = lambda *spans: self._whole(*spans)
        self.is_windowed = False
        with reading():
            if not (os.path.isfile(self._path) and self._open_in_place()):
                self.shape = self._decoded_shape(self._read())

    def window(self, top: int, left: int, size: int) -> bytes:
        with reading():
            return self._cut(slice(top, min(top + size, self.shape[0])), slice(left, min(left + size, self.shape[1])))

    def _open_in_place(self) -> bool:
        with open(self._path, "rb") as file:
            start = file.read(132)
        if start.startswith(NPY):
            self.shape, self._cut, self.is_windowed = self._mapped().shape[:2], self._of_npy, True
        elif is_tiff(start):
            with tifffile.TiffFile(self._path) as tiff:
                if shape := _shape_if_windowed(tiff.series[0]):
                    self.shape, self._cut, self.is_windowed = shape, self._of_tiff, True
        return self.is_windowed

    def _mapped(self) -> Any:
        return _bands_last(np.load(self._path, mmap_mode="r", allow_pickle=False))

    def _of_npy(self, rows: slice, columns: slice) -> bytes:
        return as_npy(self._mapped()[rows, columns])

    def _of_tiff(self, rows: slice, columns: slice) -> bytes:
        with tifffile.TiffFile(self._path) as tiff:
            series, page = tiff.series[0], tiff.series[0].keyframe
            if series.dataoffset is None:
                values = np.dstack([_from_segments(tiff, frame, rows, columns) for frame in series.pages])
            else:
                whole = np.memmap(self._path, tiff.byteorder + series.dtype.char, "r", series.dataoffset, series.shape)
                values = np.atleast_3d(_bands_last(whole, series.axes)[rows, columns]).astype(series.dtype)
            return _as_tiff(
                tiff_raster(page, values), page.colormap if page.photometric == PHOTOMETRIC.PALETTE else None
            )

    def _decoded_shape(self, content: bytes) -> tuple[int, int]:
        if not (content.startswith(NPY) or is_tiff(content) or is_dicom(content)) and is_photo(content):
            return upright_size(open_image(content))[::-1]
        whole: Any = self._decoded
        return whole.size[::-1] if isinstance(whole, Image.Image) else getattr(whole, "values", whole).shape[:2]

    @cached_property
    def _decoded(self) -> Image.Image | Raster | np.ndarray:
        if (content := self._read()).startswith(NPY):
            return _bands_last(read_npy(content))
        if is_photo(content):
            with suppress(OSError):  # Pillow does not know every TIFF.
                return ImageOps.exif_transpose(open_image(content))
        return read_raster(content)

    def _whole(self, rows: slice, columns: slice) -> bytes:
        if isinstance(whole := self._decoded, Raster):
            return _as_tiff(whole._replace(values=whole.values[rows, columns]))
        if isinstance(whole, np.ndarray):
            return as_npy(whole[rows, columns])
        part, file = whole.crop((columns.start, rows.start, columns.stop, rows.stop)), io.BytesIO()
        (part if part.mode in ("1", "L", "LA", "P", "RGBA") else part.convert("RGB")).save(
            file, "PNG", compress_level=0
        )
        return file.getvalue()


def _bands_last(values: Any, axes: str = "QYX") -> Any:
    """A view, which reads nothing."""
    return values if values.ndim == 2 else from_array(values, axes).values


def _shape_if_windowed(series: Any) -> tuple[int, int] | None:
    page = series.keyframe
    is_plain = page.photometric in _WINDOWED or (page.photometric, page.compression) == (
        PHOTOMETRIC.YCBCR,
        COMPRESSION.JPEG,
    )
    if not is_plain or len(series.shape) > 3 or page.imagedepth > 1:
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
            segment = page.decode(tiff.filehandle.read(count), index, jpegtables=frame.jpegtables)[0][0]
            part = segment[
                max(rows.start - top, 0) : rows.stop - top, max(columns.start - left, 0) : columns.stop - left
            ]
            found[max(top - rows.start, 0) :, max(left - columns.start, 0) :, plane][: len(part), : part.shape[1]] = (
                part
            )
    return found.reshape(*found.shape[:2], -1)


def _as_tiff(raster: Raster, palette: np.ndarray | None = None) -> bytes:
    extra = raster.bands - (3 if raster.is_colour else 1)
    tifffile.imwrite(
        file := io.BytesIO(),
        raster.values[..., 0] if raster.bands == 1 else raster.values,
        photometric="rgb" if raster.is_colour else "minisblack" if palette is None else "palette",
        planarconfig="contig" if raster.bands > 1 else None,
        extrasamples=["unassalpha" if raster.has_alpha else "unspecified"] * extra or None,
        colormap=palette,
        extratags=[] if raster.nodata is None else [(GDAL_NODATA, "s", 0, repr(raster.nodata), False)],
        metadata=None,
    )
    return file.getvalue()
