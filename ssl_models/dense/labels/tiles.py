"""The tiles of labels, which hold the same numbers as those parts of the whole labels."""

import os

import numpy as np

from ssl_models.data.formats.rasters import as_npy
from ssl_models.data.images import Images
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.stores import Rows
from ssl_models.dense.labels.files import is_shown_inverted, read_label


class LabelTiles(TileStore):
    """A `Store` of the tiles of label files.

    An image's tile shows what a viewer would. A label's is inverted back where that is not what the file stores.
    """

    def __init__(self, scenes: Images, size: int, shapes: Rows) -> None:
        super().__init__(scenes, size, shapes)
        self._is_inverted_by_scene: dict[int, bool] = {}

    def read(self, row: int) -> bytes:
        tile = super().read(row)
        scene = int(self.scenes_of(np.array(row)))
        if not self._is_inverted(scene):
            return tile
        shown = read_label(tile, self.name(row)).values[..., 0]
        return as_npy(np.invert(shown))

    def _is_inverted(self, scene: int) -> bool:
        if scene not in self._is_inverted_by_scene:
            path = self.scenes.name(scene)
            # Given a path, only the header of a large scene is read.
            file = path if os.path.isfile(path) else self.scenes.read(scene)
            self._is_inverted_by_scene[scene] = is_shown_inverted(file)
        return self._is_inverted_by_scene[scene]
