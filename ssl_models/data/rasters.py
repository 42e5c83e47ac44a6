"""From a file's bytes to the values that it stores, in any type and any number of bands."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ImageOps
from tifffile import PHOTOMETRIC

from ssl_models.data.decode import BrokenImage, open_image
from ssl_models.errors import UserError
from ssl_models.in_hand import in_own_hand

MAX_BANDS = 1024
MAX_DECODED_BYTES = 1 << 31
NPY = b"\x93NUMPY"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GDAL_NODATA = 42113
_PNG = b"\x89PNG"
_COLOURS = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.CIELAB: 3, PHOTOMETRIC.SEPARATED: 4}

for _library in ("tifffile", "imagecodecs", "pydicom"):  # They remark on every file's metadata.
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class Raster(NamedTuple):
    values: np.ndarray
    """(H, W, bands)."""
    is_colour: bool = False
    """Whether the file says that its first bands are red, green and blue."""
    has_alpha: bool = False
    """Whether it says that its last band is opacity. Writers also say that of an infrared band."""
    nodata: float | None = None

    @property
    def kind(self) -> str:
        return "float" if self.values.dtype.kind == "f" else self.values.dtype.name

    @property
    def bands(self) -> int:
        return self.values.shape[2]

    @property
    def has_opacity(self) -> bool:
        """Whether the last band also looks like opacity: mostly opaque or clear, or the same everywhere."""
        if not self.has_alpha:
            return False
        last = self.values[..., -1]
        opaque = last == (1 if self.kind == "float" else np.iinfo(last.dtype).max)
        return bool((opaque.any() and (opaque | (last == 0)).mean() > 0.5) or last.min() == last.max())

    @property
    def is_photo(self) -> bool:
        colours = self.bands - self.has_opacity
        return self.kind == "uint8" and self.nodata is None and colours == (3 if self.is_colour else 1)


def form(kind: str, bands: int) -> str:
    return f"{bands} band{'s' * (bands != 1)} of {kind}"


def is_dicom(content: bytes) -> bool:
    """Old files have no preamble, and begin with an element of group 8."""
    return content[128:132] == b"DICM" or content[:4] in (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")


def is_tiff(content: bytes) -> bool:
    """A DICOM file's preamble may be a TIFF header."""
    return content.startswith(_TIFF) and not is_dicom(content)


def is_photo(content: bytes) -> bool:
    """Whether the 8-bit RGB that a viewer shows is all of it. For the usual formats only the header is read."""
    with suppress(BrokenImage), reading():
        if is_tiff(content):
            with tifffile.TiffFile(io.BytesIO(content)) as tiff:
                series, page = tiff.series[0], tiff.series[0].keyframe
                if series.dtype not in (np.uint8, bool) or tiff_nodata(page) is not None or {*"CQ"} & {*series.axes}:
                    return False
                return page.samplesperpixel == _COLOURS.get(page.photometric, 1) or read_raster(content).is_photo
        if content.startswith(NPY) or is_dicom(content):
            return read_raster(content).is_photo
        return not _is_deep_png(content) and not open_image(content).mode.startswith(("I", "F"))
    return True  # `decode` says what is wrong with it.


def read_raster(content: bytes) -> Raster:
    """Raises `BrokenImage`."""
    with reading():
        if content.startswith(NPY):
            return from_array(read_npy(content))
        if is_tiff(content):
            return _tiff(content)
        return _dicom(content) if is_dicom(content) else _picture(content)


@contextmanager
def reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BrokenImage, UserError):
        raise
    except MemoryError:
        raise UserError(
            f"Out of memory while decoding {in_own_hand()}. Add --tile-size, or lower --num-workers."
        ) from None
    except Exception as error:  # The readers raise many types on damaged input.
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise BrokenImage("it is not an image in a known format" if "cannot identify" in reason else reason) from None


def read_npy(content: bytes) -> np.ndarray:
    stream, header = io.BytesIO(content), np.lib.format.read_array_header_1_0
    shape = (header if np.lib.format.read_magic(stream)[0] == 1 else np.lib.format.read_array_header_2_0)(stream)[0]
    if not 0 < math.prod(shape) <= len(content):
        raise ValueError("the header does not describe the file")
    return np.load(io.BytesIO(content), allow_pickle=False)


def as_npy(values: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), values, allow_pickle=False)
    return file.getvalue()


def band_axis(shape: Sequence[int], axes: str = "QYX") -> int:
    """Of three axes, named as tifffile names them. Unnamed, two equal ones are the sides, and else the longer two."""
    if axes[0] != "Q":
        return 2 if axes[2] not in "YX" else 0
    return 2 if shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] <= shape[0]) else 0


def from_array(values: np.ndarray, axes: str = "QYX") -> Raster:
    """Three bands of bytes are taken for a photo's."""
    if values.ndim > 3:
        values, axes = values.squeeze(), "QYX"
    if values.ndim not in (2, 3) or values.dtype.kind not in "biuf" or not values.size:
        raise BrokenImage(
            f"it is an array of {values.dtype} with the shape {values.shape}; save each image apart, as real numbers"
        )
    values = values[..., None] if values.ndim == 2 else np.moveaxis(values, band_axis(values.shape, axes), 2)
    if values.shape[2] > MAX_BANDS:
        raise BrokenImage(f"it has more than {MAX_BANDS:,} bands")
    values = values * np.uint8(255) if values.dtype == bool else values
    return Raster(values, is_colour=values.dtype == np.uint8 and values.shape[2] == 3)


def _require_room(shape: Sequence[int], bytes_each: int) -> None:
    if math.prod(shape) * bytes_each > MAX_DECODED_BYTES:
        raise BrokenImage(f"it takes more than {MAX_DECODED_BYTES:,} bytes when decoded; add --tile-size")


def _tiff(content: bytes) -> Raster:
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        series, page = tiff.series[0], tiff.series[0].keyframe
        _require_room(series.shape, series.dtype.itemsize)
        values = from_array(series.asarray(maxworkers=1), series.axes).values
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = max(2**page.bitspersample - 1, 255) - values
        return tiff_raster(page, values)


def tiff_raster(page: Any, values: np.ndarray) -> Raster:
    is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    has_alpha = values.shape[2] == (4 if is_colour else 2) and any(page.extrasamples)
    return Raster(values, is_colour, has_alpha, tiff_nodata(page))


def tiff_nodata(page: Any) -> float | None:
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof(GDAL_NODATA))
    return None


def _is_deep_png(content: bytes) -> bool:
    return content.startswith(_PNG) and content[24:25] == b"\x10"


def _picture(content: bytes) -> Raster:
    image = open_image(content)
    if _is_deep_png(content) and not image.mode.startswith("I"):  # Pillow keeps only 8 bits of these.
        from imagecodecs import png_decode

        values = png_decode(content)
    else:
        image = ImageOps.exif_transpose(image)
        if not image.mode.startswith(("I", "F")):
            colours = "L" if image.mode in ("1", "L", "LA") else "RGB"
            image = image.convert(colours + "A" * image.has_transparency_data)
        values = np.atleast_3d(np.asarray(image))
    return Raster(values, is_colour=values.shape[2] > 2, has_alpha=values.shape[2] in (2, 4))


def _dicom(content: bytes) -> Raster:
    """Greys are floats in the modality's units, whatever the stored type. Their frames count as bands."""
    if not find_spec("pydicom"):
        raise UserError(f"{in_own_hand() or 'This'} is a DICOM file. To read those: pip install pydicom")
    from pydicom import dcmread, pixels, uid

    file = dcmread(io.BytesIO(content), force=True)
    if "Rows" not in file:
        raise BrokenImage("it is a DICOM file without an image")
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit, is_little = file.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    _require_room([file.Rows, file.Columns, int(file.get("NumberOfFrames") or 1)], 8)
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return Raster(pixels.apply_color_lut(pixels.pixel_array(file, index=0), file)[..., :3], is_colour=True)
    if file.SamplesPerPixel == 3:
        return Raster(pixels.pixel_array(file, index=0), is_colour=True)
    stored = pixels.pixel_array(file)
    groups = [*file.get("SharedFunctionalGroupsSequence", ()), *file.get("PerFrameFunctionalGroupsSequence", ())]
    scales = [x.PixelValueTransformationSequence[0] for x in groups if "PixelValueTransformationSequence" in x] or [
        file
    ]
    frames = stored.reshape(len(scales), -1)  # An enhanced file has a scale for all frames, or one for each.
    values = np.stack([pixels.apply_modality_lut(*pair) for pair in zip(frames, scales, strict=True)])
    values = values.reshape(stored.shape).astype(np.float32)
    if file.PhotometricInterpretation == "MONOCHROME1":
        lowest = -(2 ** (file.BitsStored - 1)) if file.PixelRepresentation else 0
        ends = pixels.apply_modality_lut(np.array([lowest, lowest + 2**file.BitsStored - 1]), scales[0])
        values = float(ends.sum()) - values
    if isinstance(padding := file.get("PixelPaddingValue"), int):
        low, high = sorted([padding, file.get("PixelPaddingRangeLimit", padding)])
        values[(stored >= low) & (stored <= high)] = np.nan
    return from_array(values, "ZYX")
