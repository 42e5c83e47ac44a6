"""Large images, called scenes, as sets of tiles at full resolution."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.sources.scenes import Scene
from ssl_models.data.stores import Rows

log = logging.getLogger(__name__)

MAX_TILES = 100_000_000
_MAX_TILES_DECODED_WHOLE = 16
"""A scene with the area of more tiles gets a warning if each tile needs all of it decoded."""


def tiled(scenes: Images, size: int) -> Images:
    """Return the tiles of `size` pixels that cover the scenes. All processes must call it.

    A tile has its scene's label. The groups stay with the scenes, which the `TileStore` keeps.
    """
    store = TileStore(scenes, size, scene_shapes(scenes, size))
    log.info(f"{len(scenes):,} scene(s) make {store.counts.sum():,} tiles of {size} pixels.")
    labels = scenes.labels.repeat(store.counts)
    return replace(scenes, store=store, rows=np.arange(len(labels)), labels=labels, groups=None)


def tile_starts(length: int, size: int, stride: int | None = None) -> Rows:
    """Return the starts of the fewest tiles that cover a length at that stride or less, spread evenly."""
    last_start = max(length - size, 0)
    steps = math.ceil(last_start / (stride or size))
    return np.arange(steps + 1) * last_start // max(steps, 1)


def scene_shapes(scenes: Images, size: int) -> Rows:
    """Return the (N, 2) heights and widths of the scenes, with zeros for an unreadable one. All processes must call it.

    It warns of large scenes that are slow to cut into tiles of `size` pixels.
    """

    def measure() -> list[tuple[int, int]]:
        shapes = [(0, 0)] * len(scenes)
        slow_scenes = []
        for index in with_progress(range(len(scenes)), len(scenes), "Scenes measured"):
            with suppress(BrokenImage):
                scene = Scene(scenes, index)
                shapes[index] = scene.shape
                if not scene.is_windowed and math.prod(scene.shape) > _MAX_TILES_DECODED_WHOLE * size**2:
                    slow_scenes.append(index)
        if slow_scenes:
            log.warning(
                f"{len(slow_scenes):,} scene(s), such as {scenes.name(slow_scenes[0])}, must be decoded whole for a "
                "tile, which is slow. Save them in a folder, as tiled TIFFs or as .npy files."
            )
        return shapes

    return np.array(on_main(measure), np.int64).reshape(-1, 2)


class TileStore:
    """A store whose files are tiles: each scene's from its top left, line by line, and one scene after another.

    An unreadable scene has one tile, which says why when it is read.

    Attributes:
        scenes: The whole images.
        size: The side of a tile, in pixels.
        shapes: (N, 2) heights and widths of the scenes.
        counts: (N,) numbers of tiles in the scenes.
    """

    def __init__(self, scenes: Images, size: int, shapes: Rows) -> None:
        self.scenes = scenes
        self.size = size
        self.shapes = shapes
        self._grids = np.maximum((shapes + size - 1) // size, 1)  # (N, 2) tiles down and across.
        if self._grids.prod(axis=1, dtype=float).sum() > MAX_TILES:  # As floats, which cannot overflow.
            raise UserError(f"--tile-size {size} makes more than {MAX_TILES:,} tiles. Give a larger one.")
        self.counts = self._grids.prod(axis=1)
        self._first_rows = self.counts.cumsum() - self.counts
        self._last_opened: tuple[int, Scene] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the scene that was read last, which may be decoded whole, when a spawned worker gets the store."""
        return {**vars(self), "_last_opened": None}

    def scenes_of(self, rows: Rows) -> Rows:
        """Return the index of each tile's scene."""
        return self._first_rows.searchsorted(rows, side="right") - 1

    def read(self, row: int) -> bytes:
        """Return a tile as the bytes of an image file, or raise `BrokenImage`."""
        scene, top, left = self._position(row)
        return self._open_scene(scene).window(top, left, self.size)

    def name(self, row: int) -> str:
        """Return the name of a tile's scene, followed by the tile's top and left in pixels."""
        scene, top, left = self._position(row)
        return f"{self.scenes.name(scene)}, tile {top}_{left}"

    def byte_sizes(self, rows: Rows) -> Rows:
        """Return each tile's share of the size of its scene's file."""
        bytes_per_tile = self.scenes.store.byte_sizes(self.scenes.rows) // self.counts
        return bytes_per_tile[self.scenes_of(rows)]

    def _position(self, row: int) -> tuple[int, int, int]:
        """Return the index of a tile's scene, and the tile's top and left in pixels."""
        scene = int(self.scenes_of(np.array(row)))
        height, width = self.shapes[scene]
        grid_row, grid_column = divmod(row - self._first_rows[scene], self._grids[scene, 1])
        top = int(tile_starts(height, self.size)[grid_row])
        left = int(tile_starts(width, self.size)[grid_column])
        return scene, top, left

    def _open_scene(self, index: int) -> Scene:
        """Return a scene. The last one is kept, since the tiles that are read in order share it."""
        opened = self._last_opened  # Read once, since another thread may replace it.
        if opened is None or opened[0] != index:
            opened = (index, Scene(self.scenes, index))
            self._last_opened = opened
        return opened[1]
