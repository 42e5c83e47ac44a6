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
from PIL import Image, ImageOps
from tifffile import PHOTOMETRIC

from ssl_models.core.current_file import get_current_file
from ssl_models.core.errors import UserError
from ssl_models.data.formats.deep_pictures import deep_header, read_deep
from ssl_models.data.formats.orientations import upright
from ssl_models.data.formats.photos import BrokenImage, open_image, orientation_of_image
from ssl_models.data.formats.tiff_pages import further_images, open_tiff, orientation_of, read_pages

MAX_BANDS = 1024
MAX_DECODED_BYTES = 1 << 31
NPY = b"\x93NUMPY"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GDAL_NODATA = 42113
_JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG"
_MODALITIES_WITH_UNITS = ("CT", "PT", "RTDOSE")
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
    palette: np.ndarray | None = None
    """(3, colours) in 0..65535, for a TIFF whose one band holds indices into them."""
    has_units: bool = False
    """Whether the file says that its values are physical ones, such as Hounsfield units."""
    bits: int | None = None
    """How many bits a DICOM file without such units says that its greys have."""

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
    def is_picture(self) -> bool:
        """Whether it holds one grey band, or red, green and blue, and at most their opacity besides."""
        return self.bands - self.has_opacity == (3 if self.is_colour else 1)

    @property
    def is_photo(self) -> bool:
        return self.kind == "uint8" and self.nodata is None and self.is_picture

    def in_colours(self) -> "Raster":
        """Return it with a palette's colours in place of the indices."""
        if self.palette is None:
            return self
        colours = (self.palette.T >> 8).astype(np.uint8)
        return Raster(colours[self.values[..., 0]], is_colour=True)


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
    if content.startswith(_JPEG) and not is_dicom(content):
        return True
    with suppress(BrokenImage), reading():
        if is_tiff(content):
            return _is_photo_tiff(content)
        if content.startswith(NPY) or is_dicom(content):
            return read_raster(content).is_photo
        header = deep_header(content)
        if header is not None:
            return header.is_8_bit and read_raster(content).is_photo
        return content.startswith(_PNG) or not open_image(content).mode.startswith(("I", "F"))
    return True  # `decode` says what is wrong with it.


def _is_photo_tiff(content: bytes) -> bool:
    with open_tiff(content) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        is_one_page = series.size == page.size and not further_images(tiff)
        if not is_one_page or page.imagedepth > 1 or series.dtype not in (np.uint8, bool):
            return False
        if page.photometric == PHOTOMETRIC.PALETTE:
            return True
        if tiff_nodata(page) is not None:
            return False
        return page.samplesperpixel == _COLOURS.get(page.photometric, 1) or read_raster(content).is_photo


def read_raster(content: bytes, first_colour_frame: bool = False) -> Raster:
    """Return the upright values, or raise `BrokenImage`. A DICOM colour film is broken without `first_colour_frame`."""
    with reading():
        if content.startswith(NPY):
            return from_array(read_npy(content))
        if is_tiff(content):
            return _tiff(content)
        return _dicom(content, first_colour_frame) if is_dicom(content) else _picture(content)


def require_plain_colours(photo: Raster) -> Raster:
    """For a photo that Pillow could not decode. Only Pillow converts CMYK and Lab, which must not pass for RGB."""
    if not photo.is_picture:
        raise BrokenImage("its colours are not RGB, and cannot be converted in this compression; save it as RGB")
    return photo


@contextmanager
def reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BrokenImage, UserError):
        raise
    except MemoryError:
        raise UserError(
            f"Out of memory while decoding {get_current_file()}. Add --tile-size, or lower --num-workers."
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
    if values.ndim > 3:
        shape = " x ".join(map(str, values.shape))
        raise BrokenImage(f"it holds several images, as {shape} values; save each apart, with its bands")
    if values.ndim < 2 or values.dtype.kind not in "biuf" or not values.size:
        raise BrokenImage(f"it is an array of {values.dtype} with the shape {values.shape}, and no image of numbers")
    values = values[..., None] if values.ndim == 2 else np.moveaxis(values, band_axis(values.shape, axes), 2)
    if values.shape[2] > MAX_BANDS:
        raise BrokenImage(f"it has more than {MAX_BANDS:,} bands")
    values = values * np.uint8(255) if values.dtype == bool else values
    return Raster(values, is_colour=values.dtype == np.uint8 and values.shape[2] == 3)


def _require_room(shape: Sequence[int], bytes_each: int) -> None:
    if math.prod(shape) * bytes_each > MAX_DECODED_BYTES:
        raise BrokenImage(f"it takes more than {MAX_DECODED_BYTES:,} bytes when decoded; add --tile-size")


def _tiff(content: bytes) -> Raster:
    with open_tiff(content) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        _require_room([1 + len(further_images(tiff)), *series.shape], series.dtype.itemsize)
        values = from_array(*read_pages(tiff)).values
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = max(2**page.bitspersample - 1, 255) - values
        return tiff_raster(page, values)


def tiff_raster(page: Any, stored: np.ndarray) -> Raster:
    """Return the upright raster of a page's (H, W, bands) values, or of a window of them."""
    bands = stored.shape[2]
    is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    return Raster(
        upright(stored, orientation_of(page)),
        is_colour=is_colour,
        has_alpha=bands == (4 if is_colour else 2) and any(page.extrasamples),
        nodata=tiff_nodata(page),
        palette=page.colormap if page.photometric == PHOTOMETRIC.PALETTE and bands == 1 else None,
    )


def tiff_nodata(page: Any) -> float | None:
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof(GDAL_NODATA))
    return None


def _picture(content: bytes) -> Raster:
    header = deep_header(content)
    if header is None:
        return from_pillow(open_image(content))
    _require_room(header.shape, 2)
    values = read_deep(content, header)
    if content.startswith(_PNG) and b"eXIf" in content:
        values = upright(values, orientation_of_image(open_image(content)))
    return _with_usual_bands(values)


def from_pillow(image: Image.Image) -> Raster:
    image = ImageOps.exif_transpose(image)
    if not image.mode.startswith(("I", "F")):
        colours = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = image.convert(f"{colours}A" if image.has_transparency_data else colours)
    return _with_usual_bands(np.atleast_3d(np.asarray(image)))


def _with_usual_bands(values: np.ndarray) -> Raster:
    """In a format for pictures, the number of bands says what they are."""
    bands = values.shape[2]
    return Raster(values, is_colour=bands in (3, 4), has_alpha=bands in (2, 4))


def _dicom(content: bytes, first_colour_frame: bool) -> Raster:
    """Greys are floats in the modality's units, whatever the stored type. Their frames count as bands."""
    if not find_spec("pydicom"):
        raise UserError(f"{get_current_file() or 'This'} is a DICOM file. To read those: pip install pydicom")
    from pydicom import dcmread, pixels, uid

    file = dcmread(io.BytesIO(content), force=True)
    if "Rows" not in file:
        raise BrokenImage("it is a DICOM file without an image")
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit, is_little = file.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    frame_count = int(file.get("NumberOfFrames") or 1)
    _require_room([file.Rows, file.Columns, frame_count], 8)
    is_colour = file.PhotometricInterpretation == "PALETTE COLOR" or file.SamplesPerPixel == 3
    if is_colour and frame_count > 1 and not first_colour_frame:
        raise BrokenImage(
            f"it holds {frame_count:,} colour frames; save each apart, or add --as-photos to take the first"
        )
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
    has_units = file.get("Modality") in _MODALITIES_WITH_UNITS
    return from_array(values, "ZYX")._replace(has_units=has_units, bits=None if has_units else int(file.BitsStored))
