"""From a file's bytes to the RGB pixels that a viewer would show."""

import io
import warnings
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ssl_models.core.current_file import get_current_file
from ssl_models.core.errors import UserError
from ssl_models.data.formats.repairs import ends_unfilled, repaired

MAX_PIXELS = 256_000_000
MAX_COSTLY_PIXELS = 80_000_000
"""For the formats whose decoders hold several copies of an image."""
_CHEAP_FORMATS = ("JPEG", "MPO", "PNG", "TIFF", "BMP", "PPM", "GIF", "HEIF")
_PIXELS_AT_ONCE = 1 << 26
_QUARTER_TURNS = (5, 6, 7, 8)
MAX_FILE_BYTES = 1 << 30
HEIC_REMEDY = "pip install pillow-heif"

SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "jp2"}
SUFFIXES |= {"ppm", "pgm", "pbm", "pnm"}
SUFFIXES |= {"apng", "dds", "dib", "j2c", "j2k", "jif", "jpf", "jpx", "pcx", "pjpeg", "qoi", "sgi", "tga"}
DICOM_SUFFIXES = {"dcm", "dicom", "ima"}
ARRAY_SUFFIXES = {"npy", *DICOM_SUFFIXES}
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
    """An upright RGB image with no side above `longest`, and its width and height before it was shrunk.

    Transparent parts become white, and an animation gives its first frame. Unless it must be `exact`, a large JPEG is
    decoded at a fraction of its size.
    """
    try:
        return _decode(content, longest, exact)
    except BrokenImage:
        if (other := repaired(content)) != content:
            with suppress(BrokenImage):
                return _decode(other, longest, exact, may_be_cut=True)
        raise


def open_image(content: bytes) -> Image.Image:
    """Only its header is read. Raises `BrokenImage` beyond the limits, and otherwise what Pillow raises."""
    most = MAX_PIXELS
    with suppress(Image.DecompressionBombError):
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        most = MAX_PIXELS if image.format in _CHEAP_FORMATS else MAX_COSTLY_PIXELS
        if image.width * image.height <= most:
            return image
    raise BrokenImage(f"it has more than {most:,} pixels; shrink it, or save it as a tiled TIFF and add --tile-size")


def _decode(content: bytes, longest: int, exact: bool, may_be_cut: bool = False) -> tuple[Image.Image, tuple[int, int]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            image = open_image(content)
            size = image.size
            _read_at_least(image, MAX_PIXELS if exact and size[0] * size[1] <= _PIXELS_AT_ONCE else longest)
            if may_be_cut and ends_unfilled(image):
                raise BrokenImage("it is cut short")
            if orientation_of_image(image) in _QUARTER_TURNS:
                size = size[::-1]
            return _shown(image, longest), size
    except UnidentifiedImageError:
        if content[4:11] in (b"ftyphei", b"ftypmif") and "HEIF" not in FORMATS:
            raise BrokenImage(f"it is a HEIC image; {HEIC_REMEDY}") from None
        raise BrokenImage("it is not an image in a known format" if content else "it is empty") from None
    except MemoryError:
        raise UserError(
            f"Out of memory while decoding {get_current_file()}. Shrink it, or lower --num-workers."
        ) from None
    except Exception as error:  # Pillow's readers raise many types on damaged input.
        raise BrokenImage(str(error) or type(error).__name__) from None


def prepare(image: Image.Image, longest: int) -> Image.Image:
    """As `decode`, for an opened image, which it may change."""
    _read_at_least(image, longest)
    return _shown(image, longest)


def _shown(image: Image.Image, longest: int) -> Image.Image:
    if image.width * image.height > _PIXELS_AT_ONCE and (factor := max(image.size) // longest) > 1:
        image = _reduced_in_bands(image, factor)
    # Damaged metadata does not spoil the pixels, which are turned before the metadata is rewritten.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    image = _to_rgb(image)
    if max(image.size) > longest:
        # For shrinking, Hamming is about as sharp as bicubic, with half the taps.
        image = image.resize(fitted_size(image.size, longest), Image.Resampling.HAMMING, reducing_gap=3)
    return image


def fitted_size(size: tuple[int, int], longest: int) -> tuple[int, int]:
    scale = longest / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _read_at_least(image: Image.Image, longest: int) -> None:
    if max(image.size) > longest:
        image.draft(None, fitted_size(image.size, longest))  # A JPEG decodes at 1/2, 1/4 or 1/8 size for much less.
    image.load()


def upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if orientation_of_image(image) in _QUARTER_TURNS else image.size


def orientation_of_image(image: Image.Image) -> int:
    with suppress(Exception):  # Its metadata may be damaged.
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _reduced_in_bands(image: Image.Image, factor: int) -> Image.Image:
    """Converting or turning it whole would take several times its memory."""
    small = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    rows = factor * max(1, _PIXELS_AT_ONCE // (32 * factor * image.width))
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(_to_rgb(band).reduce(factor), (0, top // factor))
    small.getexif()[ExifTags.Base.Orientation] = orientation_of_image(image)
    return small


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips these at 255.
        white = 1 if image.mode == "F" else 65535
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
