"""The images behind the names in a folder of embeddings, as they are now: files, members of archives, rows, tiles."""

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from ssl_models.core.console import quietly
from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images, plain_images
from ssl_models.data.sources.folders import FileStore, read_file
from ssl_models.data.sources.opening import every_image, open_source
from ssl_models.data.sources.scenes import Scene
from ssl_models.evaluation.embedding.shards import INDEX_FILE

_TILE_NAME = re.compile(r"(?P<scene>.*), tile (?P<top>\d+)_(?P<left>\d+)", re.DOTALL)
_SPLIT_AND_ROW = re.compile(r"( \([^()]*\))?, row \d+$")
_SCENES_KEPT_OPEN = 2


class EmbeddedImages:
    """Reads the images of a `folder` of embeddings again, by their `names`."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder_index = json.loads((folder / INDEX_FILE).read_bytes())
        self._names = names
        self._scene = lru_cache(_SCENES_KEPT_OPEN)(self._open_scene)

    def read(self, name: str) -> bytes:
        """Return the encoded bytes of an image. Raise `BrokenImage` if it is gone or cannot be read."""
        if os.path.isfile(name):
            return read_file(name)
        tile = _TILE_NAME.fullmatch(name)
        if tile is not None:
            return self._read_tile(tile["scene"], int(tile["top"]), int(tile["left"]))
        images, index = self._find_in_source(name)
        return images.read(index)

    def _read_tile(self, scene_name: str, top: int, left: int) -> bytes:
        scene = self._scene(scene_name)
        # The last tile along each side ends where the scene does, which gives the size of the tiles.
        tile_size = int(np.subtract(scene.shape, self._last_tile_corners[scene_name]).max())
        if tile_size < 1:
            raise BrokenImage("it has changed")
        return scene.window(top, left, tile_size)

    def _open_scene(self, name: str) -> Scene:
        if os.path.isfile(name):
            single_file = plain_images(FileStore(Path(), [name]), np.arange(1))
            return Scene(single_file, 0)
        images, index = self._find_in_source(name)
        return Scene(images, index)

    @cached_property
    def _last_tile_corners(self) -> dict[str, tuple[int, int]]:
        """The top and left of the last tile, by the name of its scene."""
        corners: dict[str, tuple[int, int]] = {}
        for name in self._names:
            tile = _TILE_NAME.fullmatch(name)
            if tile is not None:
                corner = (int(tile["top"]), int(tile["left"]))
                corners[tile["scene"]] = max(corner, corners.get(tile["scene"], corner))
        return corners

    def _find_in_source(self, name: str) -> tuple[Images, int]:
        """Return the embedded data, and the index in it of an image that is no file of its own."""
        images, index_by_key = self._source
        key = _lookup_key(name)
        if images is None or key not in index_by_key:
            raise BrokenImage("it is no longer there")
        return images, index_by_key[key]

    @cached_property
    def _source(self) -> tuple[Images | None, dict[str, int]]:
        """The embedded data, opened again, and each image's index by its `_lookup_key`. None if it cannot be opened."""
        location = self._folder_index["data"]
        config = DataConfig(
            data=location,
            image_column=self._folder_index.get("image_column"),
            name_pattern=self._folder_index.get("name_pattern"),
            exclude=tuple(self._folder_index.get("exclude", ())),
        )
        try:
            with quietly():
                images = every_image(open_source(location, config))
        except UserError:
            return None, {}
        return images, {_lookup_key(images.name(index)): index for index in range(len(images))}


def _lookup_key(name: str) -> str:
    """Return the part of a name that stays the same when the data is opened again.

    A row's name begins with its table as the user wrote it, so only its split and number are compared.
    """
    row = _SPLIT_AND_ROW.search(name)
    return name if row is None else row[0]
