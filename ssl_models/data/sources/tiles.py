"""Large images as sets of tiles at full resolution."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images, Rows
from ssl_models.data.sources.scenes import Scene

log = logging.getLogger(__name__)

MAX_TILES = 100_000_000
_FEW_TILES = 16


def tile_starts(length: int, size: int, stride: int | None = None) -> Rows:
    """The fewest tiles that cover the length at that stride or less, spread evenly."""
    count = 1 + max(-(-(length - size) // (stride or size)), 0)
    return np.arange(count) * max(length - size, 0) // max(count - 1, 1)


def scene_shapes(scenes: Images, size: int) -> Rows:
    """(N, 2) heights and widths. An unreadable scene has zeros. All processes call it."""

    def measure() -> list[tuple[int, int]]:
        shapes, slow = [(0, 0)] * len(scenes), []
        for index in with_progress(range(len(scenes)), len(scenes), "Scenes measured"):
            with suppress(BrokenImage):
                shapes[index] = (scene := Scene(scenes, index)).shape
                slow += [index] * (not scene.is_windowed and math.prod(scene.shape) > _FEW_TILES * size**2)
        if slow:
            log.warning(
                f"{len(slow):,} scene(s), such as {scenes.name(slow[0])}, must be decoded whole for a tile, which is "
                "slow. Save them in a folder, as tiled TIFFs or as .npy files."
            )
        return shapes

    return np.array(on_main(measure), np.int64).reshape(-1, 2)


class TileStore:
    """Each scene's tiles in rows, one scene after another. An unreadable scene has one, which says why."""

    def __init__(self, scenes: Images, size: int, shapes: Rows) -> None:
        self.scenes, self.size, self.shapes = scenes, size, shapes
        self._grids = np.maximum(-(-shapes // size), 1)
        if self._grids.prod(1, dtype=float).sum() > MAX_TILES:
            raise UserError(f"--tile-size {size} makes more than {MAX_TILES:,} tiles. Give a larger one.")
        self.counts = self._grids.prod(1)
        self._firsts = self.counts.cumsum() - self.counts
        self._last: tuple[int, Scene] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is not sent the scene that was read last, which may be decoded whole."""
        return {**vars(self), "_last": None}

    def scenes_of(self, rows: Rows) -> Rows:
        return self._firsts.searchsorted(rows, side="right") - 1

    def _place(self, row: int) -> tuple[int, int, int]:
        scene = int(self.scenes_of(np.array(row)))
        cell = divmod(row - self._firsts[scene], self._grids[scene, 1])
        top, left = (int(tile_starts(side, self.size)[at]) for side, at in zip(self.shapes[scene], cell, strict=True))
        return scene, top, left

    def read(self, row: int) -> bytes:
        index, top, left = self._place(row)
        if (last := self._last) is None or last[0] != index:
            last = self._last = index, Scene(self.scenes, index)
        return last[1].window(top, left, self.size)

    def name(self, row: int) -> str:
        scene, top, left = self._place(row)
        return f"{self.scenes.name(scene)}, tile {top}_{left}"

    def byte_sizes(self, rows: Rows) -> Rows:
        """Each tile's share of its file."""
        return (self.scenes.store.byte_sizes(self.scenes.rows) // self.counts)[self.scenes_of(rows)]


def tiled(scenes: Images, size: int) -> Images:
    """A tile has its scene's label. The scenes in the store keep the groups."""
    store = TileStore(scenes, size, scene_shapes(scenes, size))
    log.info(f"{len(scenes):,} scene(s) make {store.counts.sum():,} tiles of {size} pixels.")
    labels = scenes.labels.repeat(store.counts)
    return replace(scenes, store=store, rows=np.arange(len(labels)), labels=labels, groups=None)
