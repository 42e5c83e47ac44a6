"""From a file's bytes to the RGB pixels that a viewer would show."""

import io
import warnings
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 256_000_000
MAX_FILE_BYTES = 1 << 30
HEIC_REMEDY = "pip install pillow-heif"

SUFFIXES = {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "jp2"}
SUFFIXES |= {"ppm", "pgm", "pbm", "pnm"}
UNREADABLE_SUFFIXES = dict.fromkeys(
    ("arw", "cr2", "cr3", "dcm", "dng", "exr", "jxl", "nef", "orf", "psd", "raf", "rw2", "svg", "tga"),
    "convert them to JPEG or PNG",
)
"""Image formats that cannot be read, each with its remedy."""

# A file's content decides its format, and only among these: Pillow's EPS reader would start a program.
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "JPEG2000", "PPM"]
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    FORMATS.append("HEIF")
    SUFFIXES |= {"heic", "heif"}
else:
    UNREADABLE_SUFFIXES |= dict.fromkeys(("heic", "heif"), HEIC_REMEDY)


class BrokenImage(Exception):
    """One image cannot be read; the message says why."""


def decode(content: bytes, longest: int) -> tuple[Image.Image, tuple[int, int]]:
    """An upright RGB image with no side above `longest`, and its stored width and height.

    Transparent parts become white, and an animation gives its first frame.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
            stored = image.size
            if stored[0] * stored[1] > MAX_PIXELS:
                raise Image.DecompressionBombError
            return prepare(image, longest), stored
    except Image.DecompressionBombError:
        raise BrokenImage(f"it has more than {MAX_PIXELS:,} pixels; shrink it or cut it into tiles") from None
    except UnidentifiedImageError:
        if content[4:11] in (b"ftyphei", b"ftypmif") and "HEIF" not in FORMATS:
            raise BrokenImage(f"it is a HEIC image; {HEIC_REMEDY}") from None
        raise BrokenImage("it is not an image in a known format" if content else "it is empty") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many types on damaged input.
        raise BrokenImage(str(error) or type(error).__name__) from None


def prepare(image: Image.Image, longest: int) -> Image.Image:
    """As `decode`, for an opened image, which it may change."""
    image = _to_rgb(_read_at_least(image, longest))
    if max(image.size) > longest:
        # For shrinking, Hamming is about as sharp as bicubic, with half the taps.
        image = image.resize(_fit(image.size, longest), Image.Resampling.HAMMING, reducing_gap=3)
    return image


def _fit(size: tuple[int, int], longest: int) -> tuple[int, int]:
    scale = longest / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _read_at_least(image: Image.Image, longest: int) -> Image.Image:
    if max(image.size) > longest:
        image.draft(None, _fit(image.size, longest))  # A JPEG decodes at 1/2, 1/4 or 1/8 size for much less.
    image.load()
    # Damaged metadata does not spoil the pixels, which are turned before the metadata is rewritten.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips these at 255.
        white = 1 if image.mode == "F" else 65535
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
