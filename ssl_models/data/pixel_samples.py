"""A fixed sample of the values that a data set stores."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ssl_models.data.decode import BrokenImage, decode
from ssl_models.data.images import Images
from ssl_models.data.levels import array_of, decode_as
from ssl_models.data.randomness import Purpose, hash_keys, permutation
from ssl_models.data.rasters import Raster, is_photo, read_raster

_GLANCED_AT, _FEWEST_FILES, _MOST_FILES = 64, 8, 256
_MOST_VALUES_READ, _MOST_VALUES_KEPT, _PIXELS_OF_A_FILE = 1 << 28, 1 << 23, 4096


class Seen(NamedTuple):
    name: str
    raster: Raster
    """A column of a few of its pixels, and beside it a column of their right neighbours."""
    side: int
    is_photo: bool
    is_viewable: bool
    """Whether a viewer shows it well, as it does a 16-bit picture that uses the whole range."""


def _contents(images: Images, most: int) -> Iterator[tuple[int, bytes]]:
    for index in permutation(len(images), Purpose.SUBSET)[:most].tolist():
        with suppress(BrokenImage):
            yield index, images.read(index)


def is_readable_as_photo(images: Images) -> bool:
    with suppress(BrokenImage):
        return bool(decode(next(_contents(images, _MOST_FILES))[1], 8))
    return False


def has_more_than_photos(images: Images) -> bool:
    return not all(is_photo(content) for _, content in _contents(images, _GLANCED_AT))


def sample_values(images: Images) -> Iterator[Seen]:
    files, read = 0, 0
    for index, content in _contents(images, _MOST_FILES):
        with suppress(BrokenImage):
            whole, photo = read_raster(content), is_photo(content)
            few = whole._replace(values=_some_pixels(whole.values, index))
            yield Seen(images.name(index), few, max(whole.values.shape[:2]), photo, photo or _fills_its_type(few))
            files, read = files + 1, read + whole.values.size
        if files >= _FEWEST_FILES and read > _MOST_VALUES_READ:
            return


def sample_photos(images: Images) -> Iterator[Seen]:
    for index, content in _contents(images, 2 * _FEWEST_FILES):
        with suppress(BrokenImage):
            image, size = decode_as(content, None, 64)
            yield Seen(images.name(index), Raster(_some_pixels(array_of(image), index)), max(size), True, True)


def _some_pixels(values: np.ndarray, index: int) -> np.ndarray:
    height, width, bands = values.shape
    count = min(_PIXELS_OF_A_FILE, _MOST_VALUES_KEPT // (_MOST_FILES * bands))
    places = np.arange(height * width) if height * width <= count else hash_keys(index, np.arange(count))
    return values[places[:, None] // width % height, np.minimum(places[:, None] % width + (0, 1), width - 1)]


def _fills_its_type(raster: Raster) -> bool:
    low, high = raster.values.min(), raster.values.max()
    if raster.kind == "float":
        return raster.bands == 1 and bool(low >= 0 and 0.25 < high <= 1)
    is_picture = raster.bands - raster.has_alpha == (3 if raster.is_colour else 1)
    return is_picture and raster.kind in ("uint8", "uint16") and bool(4 * int(high) > np.iinfo(raster.kind).max)
