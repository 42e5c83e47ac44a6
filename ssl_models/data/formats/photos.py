"""From a file's bytes to the RGB pixels that a viewer would show. Sizes are (width, height), as in Pillow."""

import io
import math
import warnings
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ssl_models.core.current_file import get_current_file
from ssl_models.core.errors import UserError
from ssl_models.data.formats.orientations import upright_shape
from ssl_models.data.formats.repairs import ends_unfilled, repaired

MAX_FILE_BYTES = 1 << 30
MAX_PIXELS = 256_000_000
MAX_COSTLY_PIXELS = 80_000_000
"""The limit for formats whose decoders hold several copies of an image."""
_CHEAP_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "PPM", "GIF", "HEIF")
_PIXELS_AT_ONCE = 1 << 26
"""A larger image is shrunk strip by strip."""
_STRIPS_PER_LIMIT = 32
"""Such a strip has about `_PIXELS_AT_ONCE` divided by this many pixels."""

HEIC_REMEDY = "pip install pillow-heif"
_HEIC_BRANDS = (b"ftyphei", b"ftypmif")

SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "jp2"}
"""The suffixes of the files that always count as images."""
SUFFIXES |= {"ppm", "pgm", "pbm", "pnm"}
SUFFIXES |= {"apng", "dds", "dib", "j2c", "j2k", "jif", "jpf", "jpx", "pcx", "pjpeg", "qoi", "sgi", "tga"}
DICOM_SUFFIXES = {"dcm", "dicom", "ima"}
NIFTI_SUFFIXES = {"nii", "nii.gz"}
ARRAY_SUFFIXES = {"npy", *DICOM_SUFFIXES, *NIFTI_SUFFIXES}
"""These count as images only where there are hardly any others, since they also hold labels, features and reports."""
UNREADABLE_SUFFIXES = dict.fromkeys(
    ("arw", "cr2", "cr3", "dng", "exr", "jxl", "nef", "orf", "psd", "raf", "rw2", "svg"),
    "convert them to JPEG or PNG",
)
"""Image formats that cannot be read, each with its remedy."""

# A file's content decides its format, and only among these: Pillow's EPS reader would start a program.
FORMATS = [
    "JPEG",
    "PNG",
    "WEBP",
    "AVIF",
    "BMP",
    "GIF",
    "TIFF",
    "JPEG2000",
    "PPM",
    "DDS",
    "PCX",
    "QOI",
    "SGI",
    "DIB",
    "TGA",
]
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    FORMATS.insert(0, "HEIF")
    SUFFIXES |= {"heic", "heif"}
else:
    UNREADABLE_SUFFIXES |= dict.fromkeys(("heic", "heif"), HEIC_REMEDY)


class BrokenImage(Exception):
    """One image cannot be read; the message says why."""


def decode(content: bytes, longest: int, exact: bool = False) -> tuple[Image.Image, tuple[int, int]]:
    """Return an upright RGB image with no side above `longest`, and its width and height before it was shrunk.

    Transparent parts become white, and an animation gives its first frame. Unless it must be `exact`, a large JPEG is
    decoded at a fraction of its size. A file that cannot be read even after a repair raises `BrokenImage`.
    """
    try:
        return _decode(content, longest, exact)
    except BrokenImage:
        repaired_content = repaired(content)
        if repaired_content != content:
            with suppress(BrokenImage):
                return _decode(repaired_content, longest, exact, may_be_cut=True)
        raise


def prepare(image: Image.Image, longest: int) -> Image.Image:
    """Return an opened image as `decode` would: upright, in RGB and shrunk. The argument may be changed."""
    _load_at_least(image, longest)
    return _as_shown(image, longest)


def open_image(content: bytes) -> Image.Image:
    """Open a file and read only its header. Raise `BrokenImage` beyond the limits, and else what Pillow raises."""
    max_pixels = MAX_PIXELS
    with suppress(Image.DecompressionBombError):
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        max_pixels = MAX_PIXELS if image.format in _CHEAP_FORMATS else MAX_COSTLY_PIXELS
        if image.width * image.height <= max_pixels:
            return image
    raise BrokenImage(
        f"it has more than {max_pixels:,} pixels; shrink it, or save it as a tiled TIFF and add --tile-size"
    )


def fitted_size(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Return the size with the same proportions whose longer side is `longest`."""
    scale = longest / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and height that a viewer would show."""
    return upright_shape(image.size, orientation_of_image(image))


def orientation_of_image(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1, which is upright, if it is absent or the metadata is damaged."""
    with suppress(Exception):
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _decode(content: bytes, longest: int, exact: bool, may_be_cut: bool = False) -> tuple[Image.Image, tuple[int, int]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            image = open_image(content)
            stored_size = image.size
            decodes_in_full = exact and image.width * image.height <= _PIXELS_AT_ONCE
            _load_at_least(image, MAX_PIXELS if decodes_in_full else longest)
            if may_be_cut and ends_unfilled(image):
                raise BrokenImage("it is cut short")
            full_size = upright_shape(stored_size, orientation_of_image(image))
            return _as_shown(image, longest), full_size
    except UnidentifiedImageError:
        raise BrokenImage(_why_unidentified(content)) from None
    except MemoryError:
        raise UserError(
            f"Out of memory while decoding {get_current_file()}. Shrink it, or lower --num-workers."
        ) from None
    except Exception as error:  # Pillow's readers raise many types on damaged input.
        raise BrokenImage(str(error) or type(error).__name__) from None


def _why_unidentified(content: bytes) -> str:
    if not content:
        return "it is empty"
    if content[4:11] in _HEIC_BRANDS and "HEIF" not in FORMATS:
        return f"it is a HEIC image; {HEIC_REMEDY}"
    return "it is not an image in a known format"


def _load_at_least(image: Image.Image, longest: int) -> None:
    """Decode the pixels in place, at a reduced size if the format can and the longer side stays above `longest`."""
    if max(image.size) > longest:
        image.draft(None, fitted_size(image.size, longest))  # A JPEG decodes at 1/2, 1/4 or 1/8 size for much less.
    image.load()


def _as_shown(image: Image.Image, longest: int) -> Image.Image:
    """Return a loaded image upright, in RGB, and with no side above `longest`."""
    if image.width * image.height > _PIXELS_AT_ONCE:
        factor = max(image.size) // longest
        if factor > 1:
            image = _reduced_in_strips(image, factor)
    # Damaged metadata does not spoil the pixels, which are turned before the metadata is rewritten.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    image = _to_rgb(image)
    if max(image.size) > longest:
        # For shrinking, Hamming is about as sharp as bicubic, with half the taps.
        image = image.resize(fitted_size(image.size, longest), Image.Resampling.HAMMING, reducing_gap=3)
    return image


def _reduced_in_strips(image: Image.Image, factor: int) -> Image.Image:
    """Return the image in RGB and `factor` times smaller. Converting it whole would take several times its memory."""
    reduced = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    reduced_rows_per_strip = max(1, _PIXELS_AT_ONCE // (_STRIPS_PER_LIMIT * factor * image.width))
    strip_height = factor * reduced_rows_per_strip
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        reduced.paste(_to_rgb(strip).reduce(factor), (0, top // factor))
    reduced.getexif()[ExifTags.Base.Orientation] = orientation_of_image(image)
    return reduced


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips these integers and floats at 255.
        white = 1 if image.mode == "F" else 65535
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
