"""A fixed sample of the values that a data set stores."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ssl_models.core.randomness import Purpose, hash_keys, permutation
from ssl_models.data.formats.photos import BrokenImage, decode
from ssl_models.data.formats.rasters import Raster, is_photo, read_raster
from ssl_models.data.images import Images
from ssl_models.data.pixels.levels import array_of, decode_as
from ssl_models.data.pixels.shares import is_shown_well
from ssl_models.data.sources.tiles import TileStore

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
    scene: int
    """The same for all tiles of one file."""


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
            whole = read_raster(content).in_colours()
            photo = is_photo(content)
            few = whole._replace(values=_some_pixels(whole.values, index))
            is_viewable = photo or (few.is_picture and is_shown_well(few))
            yield Seen(images.name(index), few, max(whole.values.shape[:2]), photo, is_viewable, _scene(images, index))
            files += 1
            read += whole.values.size
        if files >= _FEWEST_FILES and read > _MOST_VALUES_READ:
            return


def sample_photos(images: Images) -> Iterator[Seen]:
    """`images` must be read as 8-bit RGB."""
    for index, content in _contents(images, 2 * _FEWEST_FILES):
        with suppress(BrokenImage):
            image, size = decode_as(content, images.values, 64)
            few = Raster(_some_pixels(array_of(image), index))
            yield Seen(images.name(index), few, max(size), True, True, _scene(images, index))


def _scene(images: Images, index: int) -> int:
    return int(images.store.scenes_of(images.rows[index])) if isinstance(images.store, TileStore) else index


def _some_pixels(values: np.ndarray, index: int) -> np.ndarray:
    height, width, bands = values.shape
    count = min(_PIXELS_OF_A_FILE, _MOST_VALUES_KEPT // (_MOST_FILES * bands))
    places = np.arange(height * width) if height * width <= count else hash_keys(index, np.arange(count))
    return values[places[:, None] // width % height, np.minimum(places[:, None] % width + (0, 1), width - 1)]
