"""From a file's bytes to the values that it stores, in any type and any number of bands.

Axes are named as tifffile names them: Y and X are the sides, S holds a pixel's samples, and Q is of unknown meaning.
"""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from tifffile import PHOTOMETRIC

from ssl_models.core.current_file import get_current_file
from ssl_models.core.errors import UserError
from ssl_models.data.formats import dicom, modalities, slices
from ssl_models.data.formats.band_names import read_band_names
from ssl_models.data.formats.deep_pictures import deep_header, read_deep
from ssl_models.data.formats.orientations import upright
from ssl_models.data.formats.photos import BrokenImage, open_image, orientation_of_image
from ssl_models.data.formats.tiff_pages import further_images, open_tiff, orientation_of, read_pages

MAX_BANDS = 1024
MAX_DECODED_BYTES = 1 << 31
GDAL_NODATA = 42113
"""The TIFF tag that names the value of pixels without data."""
UNNAMED_AXES = "QYX"
"""Stands for an array that does not say which of its axes holds the bands."""

SIGNATURE_BYTES = 132
"""This much of a file's start tells its format."""
NPY = b"\x93NUMPY"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG"
_FIRST_ELEMENTS_OF_OLD_DICOM = (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")

_BANDS_OF_COLOUR_SPACE = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.CIELAB: 3, PHOTOMETRIC.SEPARATED: 4}
_MAX_REASON_LENGTH = 300

for _library in ("tifffile", "imagecodecs", "pydicom", "PIL.TiffImagePlugin"):  # They remark on every file's metadata.
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class Raster(NamedTuple):
    """The values that an image file stores, and what the file says about them."""

    values: np.ndarray
    """(H, W, bands), upright."""
    is_colour: bool = False
    """Whether the file says that its first bands are red, green and blue."""
    has_alpha: bool = False
    """Whether it says that its last band is opacity. Writers also say that of an infrared band."""
    nodata: float | None = None
    """The value that marks pixels without data."""
    palette: np.ndarray | None = None
    """(3, colours) in 0..65535, for a TIFF whose one band holds indices into them."""
    modality: str = ""
    """DICOM's code for the kind of scan, such as CT or MR, if it is known."""
    bits: int | None = None
    """How many bits a DICOM file without such units says that its greys have."""
    band_names: tuple[str, ...] = ()
    """What a GeoTIFF calls each band, if it names any."""
    volume: slices.VolumeFacts | None = None
    """For a slice, what is known of its volume."""
    with_neighbours: np.ndarray | None = None
    """For a slice, (H, W, 3): the slice before it, itself, and the one after."""

    @property
    def has_units(self) -> bool:
        """Whether its values are physical ones, such as Hounsfield units."""
        return self.modality in modalities.WITH_UNITS

    @property
    def lacks_units(self) -> bool:
        """Whether its values have no fixed unit: those of MRI and X-ray, and of any volume that is not known as CT."""
        return self.modality in modalities.WITHOUT_UNITS or (self.volume is not None and not self.has_units)

    @property
    def kind(self) -> str:
        """The name of the values' type, such as "uint16". Floats of any width are "float"."""
        return "float" if self.values.dtype.kind == "f" else self.values.dtype.name

    @property
    def bands(self) -> int:
        """The number of values in a pixel."""
        return self.values.shape[2]

    @property
    def has_opacity(self) -> bool:
        """Whether the last band is declared as opacity and looks like it: mostly opaque or clear, or constant."""
        if not self.has_alpha:
            return False
        alpha = self.values[..., -1]
        fully_opaque = 1 if self.kind == "float" else np.iinfo(alpha.dtype).max
        is_opaque = alpha == fully_opaque
        if is_opaque.any() and (is_opaque | (alpha == 0)).mean() > 0.5:
            return True
        return bool(alpha.min() == alpha.max())

    @property
    def is_picture(self) -> bool:
        """Whether it holds one grey band, or red, green and blue, and at most their opacity besides."""
        shown_bands = self.bands - 1 if self.has_opacity else self.bands
        return shown_bands == (3 if self.is_colour else 1)

    @property
    def is_photo(self) -> bool:
        """Whether it is an 8-bit picture with data in every pixel, so that a viewer shows all of it."""
        return self.kind == "uint8" and self.nodata is None and self.is_picture

    def in_colours(self) -> "Raster":
        """Return the raster with a palette's colours in place of the indices."""
        if self.palette is None:
            return self
        colours = (self.palette.T >> 8).astype(np.uint8)  # (colours, 3)
        return Raster(colours[self.values[..., 0]], is_colour=True)


def read_raster(content: bytes, first_colour_frame: bool = False) -> Raster:
    """Return the values of an image file in any format, or raise `BrokenImage`.

    A DICOM film in colour counts as broken, unless `first_colour_frame` asks for its first frame.
    """
    with reading():
        if content.startswith(NPY):
            return from_array(read_npy(content))
        if content.startswith(slices.SIGNATURE):
            return _read_slice(content)
        if is_tiff(content):
            return _read_tiff(content)
        if is_dicom(content):
            return _read_dicom(content, first_colour_frame)
        return _read_picture(content)


def is_photo(content: bytes) -> bool:
    """Return whether the 8-bit RGB that a viewer shows is all of a file. The usual formats need only their header."""
    if content.startswith(_JPEG) and not is_dicom(content):
        return True
    if content.startswith(slices.SIGNATURE):
        return False
    with suppress(BrokenImage), reading():
        if is_tiff(content):
            return _is_photo_tiff(content)
        if content.startswith(NPY) or is_dicom(content):
            return read_raster(content).is_photo
        header = deep_header(content)
        if header is not None:
            return header.is_8_bit and read_raster(content).is_photo
        return content.startswith(_PNG) or not _has_deep_mode(open_image(content))
    return True  # The file is broken, and `photos.decode` says what is wrong with it.


def is_dicom(content: bytes) -> bool:
    """Return whether a file begins as DICOM does. Old files have no preamble, and begin with an element of group 8."""
    return content[128:132] == b"DICM" or content[:4] in _FIRST_ELEMENTS_OF_OLD_DICOM


def is_tiff(content: bytes) -> bool:
    """Return whether a file is a TIFF, and not a DICOM file whose preamble is a TIFF header."""
    return content.startswith(_TIFF) and not is_dicom(content)


def form(kind: str, bands: int) -> str:
    """Describe a raster's values for messages, as in "4 bands of uint16"."""
    noun = "band" if bands == 1 else "bands"
    return f"{bands} {noun} of {kind}"


def require_plain_colours(photo: Raster) -> Raster:
    """Return the raster of a photo that Pillow could not decode, or raise `BrokenImage` unless it is grey or RGB.

    Only Pillow converts CMYK and Lab, which must not pass for RGB.
    """
    if not photo.is_picture:
        raise BrokenImage("its colours are not RGB, and cannot be converted in this compression; save it as RGB")
    return photo


@contextmanager
def reading() -> Iterator[None]:
    """Silence the warnings of the libraries that read a file, and turn their errors into `BrokenImage`."""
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
        reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH] or type(error).__name__
        if "cannot identify" in reason:
            reason = "it is not an image in a known format"
        raise BrokenImage(reason) from None


def read_npy(content: bytes) -> np.ndarray:
    """Return the array of a .npy file. Its header is checked first, since NumPy allocates whatever that claims."""
    stream = io.BytesIO(content)
    major_version, _ = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
    shape, _, _ = read_header(stream)
    if not 0 < math.prod(shape) <= len(content):
        raise ValueError("the header does not describe the file")
    return np.load(io.BytesIO(content), allow_pickle=False)


def as_npy(values: np.ndarray) -> bytes:
    """Return the bytes of a .npy file that holds the array."""
    file = io.BytesIO()
    np.save(file, values, allow_pickle=False)
    return file.getvalue()


def band_axis(shape: Sequence[int], axes: str = UNNAMED_AXES) -> int:
    """Return which of three axes holds the bands: 0 or 2.

    Where the axes have no names, two equal ones are the sides, and else the longer two.
    """
    if axes[0] != "Q":
        return 0 if axes[2] in "YX" else 2
    first, middle, last = shape
    if first == middle:
        return 2
    if middle == last:
        return 0
    return 2 if last <= first else 0


def from_array(values: np.ndarray, axes: str = UNNAMED_AXES) -> Raster:
    """Return the raster of an (H, W), (H, W, bands) or (bands, H, W) array. Three bands of bytes are taken for RGB."""
    if values.ndim > 3:
        values = values.squeeze()
        axes = UNNAMED_AXES
    if values.ndim > 3:
        shape = " x ".join(map(str, values.shape))
        raise BrokenImage(f"it holds several images, as {shape} values; save each apart, with its bands")
    if values.ndim < 2 or values.dtype.kind not in "biuf" or not values.size:
        raise BrokenImage(f"it is an array of {values.dtype} with the shape {values.shape}, and no image of numbers")

    values = values[..., None] if values.ndim == 2 else np.moveaxis(values, band_axis(values.shape, axes), 2)
    bands = values.shape[2]
    if bands > MAX_BANDS:
        raise BrokenImage(f"it has more than {MAX_BANDS:,} bands")
    if values.dtype == bool:
        values = values * np.uint8(255)
    return Raster(values, is_colour=values.dtype == np.uint8 and bands == 3)


def bands_last(values: np.ndarray, axes: str = UNNAMED_AXES) -> np.ndarray:
    """Return an (H, W) or (H, W, bands) view of an array. Of a memory-mapped file, that reads nothing."""
    return values if values.ndim == 2 else from_array(values, axes).values


def from_pillow(image: Image.Image) -> Raster:
    """Return the raster of an opened image. An 8-bit image becomes grey or RGB, and keeps its opacity."""
    image = ImageOps.exif_transpose(image)
    if not _has_deep_mode(image):
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = image.convert(f"{mode}A" if image.has_transparency_data else mode)
    return _picture_raster(np.atleast_3d(np.asarray(image)))


def tiff_raster(page: Any, stored: np.ndarray) -> Raster:
    """Return the upright raster of a TIFF page's (H, W, bands) values, or of a window of them."""
    bands = stored.shape[2]
    is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    has_one_extra_band = bands == (4 if is_colour else 2)
    return Raster(
        upright(stored, orientation_of(page)),
        is_colour=is_colour,
        has_alpha=has_one_extra_band and any(page.extrasamples),
        nodata=tiff_nodata(page),
        palette=page.colormap if page.photometric == PHOTOMETRIC.PALETTE and bands == 1 else None,
        band_names=read_band_names(page, bands),
    )


def tiff_nodata(page: Any) -> float | None:
    """Return the value that marks a TIFF page's pixels without data, if it names one."""
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof(GDAL_NODATA))
    return None


def _has_deep_mode(image: Image.Image) -> bool:
    """Return whether Pillow holds the image as floats, or as integers of more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def _require_room(shape: Sequence[int], bytes_per_value: int) -> None:
    if math.prod(shape) * bytes_per_value > MAX_DECODED_BYTES:
        raise BrokenImage(f"it takes more than {MAX_DECODED_BYTES:,} bytes when decoded; add --tile-size")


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
        if page.samplesperpixel == _BANDS_OF_COLOUR_SPACE.get(page.photometric, 1):
            return True
        return read_raster(content).is_photo  # Only its values show whether an extra band is opacity.


def _read_tiff(content: bytes) -> Raster:
    with open_tiff(content) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        image_count = 1 + len(further_images(tiff))
        _require_room([image_count, *series.shape], series.dtype.itemsize)
        values = from_array(*read_pages(tiff)).values
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            white = max(2**page.bitspersample - 1, 255)
            values = white - values
        return tiff_raster(page, values)


def _read_picture(content: bytes) -> Raster:
    """Read a format for pictures, such as PNG: with Pillow, unless that would change its values."""
    header = deep_header(content)
    if header is None:
        return from_pillow(open_image(content))
    _require_room(header.shape, bytes_per_value=2)
    values = read_deep(content, header)
    if content.startswith(_PNG) and b"eXIf" in content:
        values = upright(values, orientation_of_image(open_image(content)))
    return _picture_raster(values)


def _picture_raster(values: np.ndarray) -> Raster:
    """Return the raster of a format for pictures, in which the number of bands says what they are."""
    bands = values.shape[2]
    return Raster(values, is_colour=bands in (3, 4), has_alpha=bands in (2, 4))


def _read_dicom(content: bytes, first_colour_frame: bool) -> Raster:
    """Read a DICOM file. Greys become floats in the modality's units, and their frames count as bands."""
    dataset = dicom.open_dicom(content)
    frames = dicom.frame_count(dataset)
    _require_room([dataset.Rows, dataset.Columns, frames], bytes_per_value=8)
    if dicom.is_in_colour(dataset):
        if frames > 1 and not first_colour_frame:
            raise BrokenImage(
                f"it holds {frames:,} colour frames; save each apart, or add --as-photos to take the first"
            )
        return Raster(dicom.first_frame_in_colour(dataset), is_colour=True)

    raster = from_array(dicom.grey_values(dataset), "ZYX")
    raster = raster._replace(modality=dicom.modality(dataset))
    return raster if raster.has_units else raster._replace(bits=int(dataset.BitsStored))


def _read_slice(content: bytes) -> Raster:
    """Read the slice of a volume. Its values become floats, as those of DICOM files do."""
    array_file, facts = slices.split_slice(content)
    stack = read_npy(array_file).astype(np.float32).transpose(1, 2, 0)
    return Raster(stack[..., 1:2], modality=facts.modality, volume=facts, with_neighbours=stack)
