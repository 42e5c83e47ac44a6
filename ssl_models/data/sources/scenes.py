"""A large image, of which a window is read without the rest where its format allows that."""

import io
import os
from contextlib import suppress
from functools import cached_property
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from ssl_models.data.formats.geotiff import Grid, read_grid
from ssl_models.data.formats.photos import MAX_PIXELS, BrokenImage, decode, open_image, upright_size
from ssl_models.data.formats.rasters import (
    NPY,
    SIGNATURE_BYTES,
    Raster,
    as_npy,
    band_axis,
    bands_last,
    from_array,
    is_dicom,
    is_photo,
    is_tiff,
    read_npy,
    read_raster,
    reading,
    require_plain_colours,
)
from ssl_models.data.formats.slices import write_slice
from ssl_models.data.formats.tiff_windows import as_tiff, read_window, shape_if_windowed
from ssl_models.data.images import Images

_PNG_MODES = ("1", "L", "LA", "P", "RGBA")
"""Pillow's modes, beside RGB, that a PNG file keeps as they are."""


class Scene:
    """One of `images`, from which windows are cut. All methods may raise `BrokenImage`.

    A window is a small file of its own with the scene's values, so that it is decoded like any other image.
    """

    shape: tuple[int, int]
    """Height and width of the upright image."""

    def __init__(self, images: Images, index: int) -> None:
        self._images = images
        self._index = index
        self._path = images.name(index)
        self._windowed_format: Literal["npy", "tiff"] | None = None
        with reading():
            if os.path.isfile(self._path):
                self._open_in_place()
            if not self.is_windowed:
                self.shape = self._shape_of_content(images.read(index))

    @property
    def is_windowed(self) -> bool:
        """Whether a window is read alone. Otherwise the first window decodes all of it, and the scene keeps that."""
        return self._windowed_format is not None

    def read_grid(self) -> Grid | None:
        """Return where its pixels lie, if it is a GeoTIFF."""
        if self._windowed_format == "npy":
            return None
        return read_grid(self._path if self.is_windowed else self._images.read(self._index))

    def window(self, top: int, left: int, size: int) -> bytes:
        """Return a file of the square with this corner and side, cut off at the scene's edges."""
        height, width = self.shape
        rows = slice(top, min(top + size, height))
        columns = slice(left, min(left + size, width))
        with reading():
            if self._windowed_format == "npy":
                return _array_as_file(self._memory_mapped()[rows, columns])
            if self._windowed_format == "tiff":
                return read_window(self._path, self.shape, rows, columns)
            return self._window_of_decoded(rows, columns)

    def _open_in_place(self) -> None:
        """Set the format and the shape if windows can be read straight from the file."""
        with open(self._path, "rb") as file:
            signature = file.read(SIGNATURE_BYTES)
        if signature.startswith(NPY):
            self.shape = self._memory_mapped().shape[:2]
            self._windowed_format = "npy"
        elif is_tiff(signature):
            shape = shape_if_windowed(self._path)
            if shape is not None:
                self.shape = shape
                self._windowed_format = "tiff"

    def _memory_mapped(self) -> np.ndarray:
        return bands_last(np.load(self._path, mmap_mode="r", allow_pickle=False))

    def _shape_of_content(self, content: bytes) -> tuple[int, int]:
        """Return the height and width: from the header of a usual photo, and else by decoding the file."""
        is_for_pillow = not (content.startswith(NPY) or is_tiff(content) or is_dicom(content))
        if is_for_pillow and is_photo(content):
            with suppress(OSError):  # It may still be repaired.
                width, height = upright_size(open_image(content))
                return height, width
        whole = self._decoded
        if isinstance(whole, Image.Image):
            return whole.height, whole.width
        values = whole.values if isinstance(whole, Raster) else whole
        return values.shape[:2]

    @cached_property
    def _decoded(self) -> Image.Image | Raster | np.ndarray:
        """The whole upright scene: a photo as Pillow's image, a .npy file as its array, and any other as a raster."""
        content = self._images.read(self._index)
        if content.startswith(NPY):
            return bands_last(read_npy(content))
        if is_photo(content) and not is_dicom(content):
            return _decode_photo(content)
        return read_raster(content)

    def _window_of_decoded(self, rows: slice, columns: slice) -> bytes:
        whole = self._decoded
        if isinstance(whole, Raster) and whole.volume and whole.with_neighbours is not None:
            return write_slice(whole.with_neighbours[rows, columns].transpose(2, 0, 1), whole.volume)
        if isinstance(whole, Raster):
            return as_tiff(whole._replace(values=whole.values[rows, columns]))
        if isinstance(whole, np.ndarray):
            return _array_as_file(whole[rows, columns])
        return _photo_as_file(whole.crop((columns.start, rows.start, columns.stop, rows.stop)))


def _decode_photo(content: bytes) -> Image.Image | Raster:
    """Decode a photo at its full size, and if possible in its own mode, so that a mask keeps its palette's indices."""
    with suppress(OSError, ValueError):
        return ImageOps.exif_transpose(open_image(content))
    with suppress(BrokenImage):
        repaired_image, _ = decode(content, MAX_PIXELS)
        return repaired_image
    return require_plain_colours(read_raster(content))  # Pillow does not know every TIFF.


def _photo_as_file(window: Image.Image) -> bytes:
    if window.mode not in _PNG_MODES:
        window = window.convert("RGBA" if window.mode == "PA" else "RGB")
    file = io.BytesIO()
    window.save(file, "PNG", compress_level=0)
    return file.getvalue()


def _array_as_file(window: np.ndarray) -> bytes:
    """Return an (h, w) or (h, w, bands) window as a .npy file, or as a TIFF if its bands could be taken for a side."""
    if window.ndim == 2 or band_axis(window.shape) == 2:
        return as_npy(window)
    return as_tiff(from_array(window, "YXS"))
