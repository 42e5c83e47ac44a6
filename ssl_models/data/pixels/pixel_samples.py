"""A fixed sample of the values that a data set stores: a few pixels of each of a few files."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.randomness import Purpose, hash_keys, permutation
from ssl_models.data.formats.photos import BrokenImage, decode
from ssl_models.data.formats.rasters import Raster, is_photo, read_raster
from ssl_models.data.images import Images
from ssl_models.data.pixels.levels import array_of, decode_as
from ssl_models.data.pixels.pictures import is_shown_well
from ssl_models.data.sources.tiles import TileStore

_FILES_GLANCED_AT = 64
_MIN_FILES = 8
_MAX_FILES = 256
_MAX_VALUES_READ = 2**28
"""Once so many values have been decoded, and at least _MIN_FILES files, the sample is complete."""
_MAX_VALUES_KEPT = 2**23
_MAX_PIXELS_PER_FILE = 4096
_PHOTOS_SAMPLED = 16
_PHOTO_SIDE = 64


class FileSample(NamedTuple):
    """A few pixels of one file, and what else a survey needs to know of it."""

    name: str
    raster: Raster
    """(N, 2, bands) values: a column of a few of its pixels, and beside it a column of their right neighbours."""
    side: int
    """The longer side of the whole image."""
    is_photo: bool
    """Whether it is an 8-bit photo."""
    is_viewable: bool
    """Whether a viewer shows it well, as it does a 16-bit picture that uses the whole range."""
    scene: int
    """A number that is the same for all tiles of one file."""


def sample_values(images: Images) -> list[FileSample]:
    """Return samples of the values as the files store them. Files that cannot be read are left out."""
    samples = []
    values_read = 0
    for index, content in _read_some(images, _MAX_FILES):
        with suppress(BrokenImage):
            raster = read_raster(content).in_colours()
            samples.append(_sample_of_raster(images, index, raster, is_photo(content)))
            values_read += raster.values.size
        if len(samples) >= _MIN_FILES and values_read > _MAX_VALUES_READ:
            break
    return samples


def sample_photos(images: Images, reading: ValueMap | None) -> list[FileSample]:
    """Return samples of the images as 8-bit RGB. `reading` is the decoder's mapping: None or AS_A_VIEWER."""
    samples = []
    for index, content in _read_some(images, _PHOTOS_SAMPLED):
        with suppress(BrokenImage):
            photo, size = decode_as(content, reading, _PHOTO_SIDE)
            sample = FileSample(
                name=images.name(index),
                raster=Raster(_pairs_of_neighbours(array_of(photo), key=index)),
                side=max(size),
                is_photo=True,
                is_viewable=True,
                scene=_scene_of(images, index),
            )
            samples.append(sample)
    return samples


def has_more_than_photos(images: Images) -> bool:
    """Return whether any of a few files is something other than an 8-bit photo."""
    return not all(is_photo(content) for _, content in _read_some(images, _FILES_GLANCED_AT))


def is_readable_as_photo(images: Images) -> bool:
    """Return whether Pillow decodes the first file of the sample."""
    _, content = next(_read_some(images, _MAX_FILES))
    try:
        decode(content, longest=8)
    except BrokenImage:
        return False
    return True


def _read_some(images: Images, count: int) -> Iterator[tuple[int, bytes]]:
    """Yield the index and the bytes of `count` images in a fixed random order, but for those that cannot be read."""
    for index in permutation(len(images), Purpose.SUBSET)[:count].tolist():
        with suppress(BrokenImage):
            yield index, images.read(index)


def _sample_of_raster(images: Images, index: int, raster: Raster, is_a_photo: bool) -> FileSample:
    few_pixels = raster._replace(values=_pairs_of_neighbours(raster.values, key=index), with_neighbours=None)
    return FileSample(
        name=images.name(index),
        raster=few_pixels,
        side=max(raster.values.shape[:2]),
        is_photo=is_a_photo,
        is_viewable=is_a_photo or (few_pixels.is_picture and is_shown_well(few_pixels)),
        scene=_scene_of(images, index),
    )


def _scene_of(images: Images, index: int) -> int:
    if isinstance(images.store, TileStore):
        return int(images.store.scenes_of(images.rows[index]))
    return index


def _pairs_of_neighbours(values: np.ndarray, key: int) -> np.ndarray:
    """From (H, W, bands) values, return (N, 2, bands): pixels that `key` picks, each with its right neighbour."""
    height, width, bands = values.shape
    count = min(_MAX_PIXELS_PER_FILE, _MAX_VALUES_KEPT // (_MAX_FILES * bands))
    positions = np.arange(height * width) if height * width <= count else hash_keys(key, np.arange(count))
    rows = positions[:, None] // width % height
    columns = positions[:, None] % width + (0, 1)
    return values[rows, np.minimum(columns, width - 1)]
