"""The tiles of labels, which hold the same numbers as those parts of the whole labels."""

import os

import numpy as np

from ssl_models.data.formats.rasters import as_npy
from ssl_models.data.images import Images, Rows
from ssl_models.data.sources.tiles import TileStore
from ssl_models.dense.labels.files import is_shown_inverted, read_label


class LabelTiles(TileStore):
    """An image's tile shows what a viewer would. A label's is inverted back where that is not what the file stores."""

    def __init__(self, scenes: Images, size: int, shapes: Rows) -> None:
        super().__init__(scenes, size, shapes)
        self._inverted: dict[int, bool] = {}

    def read(self, row: int) -> bytes:
        tile = super().read(row)
        if not self._is_inverted(int(self.scenes_of(np.array(row)))):
            return tile
        return as_npy(np.invert(read_label(tile, self.name(row)).values[..., 0]))

    def _is_inverted(self, scene: int) -> bool:
        if scene not in self._inverted:
            path = self.scenes.name(scene)
            self._inverted[scene] = is_shown_inverted(path if os.path.isfile(path) else self.scenes.read(scene))
        return self._inverted[scene]
