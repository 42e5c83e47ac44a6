"""The images behind the names in a folder of embeddings, as they are now: files, members of archives, rows, tiles."""

import json
import os
import re
from collections import defaultdict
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
from ssl_models.evaluation.embedding.folder import INDEX_FILE

_TILE = re.compile(r"(?P<scene>.*), tile (?P<top>\d+)_(?P<left>\d+)", re.DOTALL)
_ROW = re.compile(r"( \([^()]*\))?, row \d+$")


class EmbeddedImages:
    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._index = json.loads((folder / INDEX_FILE).read_bytes())
        self._names = names
        self._scene = lru_cache(2)(self._open_scene)

    def read(self, name: str) -> bytes:
        """Raises `BrokenImage`."""
        if os.path.isfile(name):
            return read_file(name)
        tile = _TILE.fullmatch(name)
        if tile is None:
            images, index = self._find(name)
            return images.read(index)
        scene = self._scene(tile["scene"])
        # The last tile along each side ends where the scene does.
        size = int(np.subtract(scene.shape, self._last_tiles[tile["scene"]]).max())
        if size < 1:
            raise BrokenImage("it has changed")
        return scene.window(int(tile["top"]), int(tile["left"]), size)

    def _open_scene(self, name: str) -> Scene:
        if os.path.isfile(name):
            return Scene(plain_images(FileStore(Path(), [name]), np.arange(1)), 0)
        return Scene(*self._find(name))

    @cached_property
    def _last_tiles(self) -> dict[str, tuple[int, int]]:
        """The top and left of each scene's last tile."""
        last: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
        for tile in filter(None, map(_TILE.fullmatch, self._names)):
            last[tile["scene"]] = max(last[tile["scene"]], (int(tile["top"]), int(tile["left"])))
        return last

    def _find(self, name: str) -> tuple[Images, int]:
        images, places = self._source
        if images is None or _key(name) not in places:
            raise BrokenImage("it is no longer there")
        return images, places[_key(name)]

    @cached_property
    def _source(self) -> tuple[Images | None, dict[str, int]]:
        """The embedded data, opened again, and the place of each name in it."""
        location = self._index["data"]
        config = DataConfig(
            data=location,
            image_column=self._index.get("image_column"),
            name_pattern=self._index.get("name_pattern"),
            exclude=tuple(self._index.get("exclude", ())),
        )
        try:
            with quietly():
                images = every_image(open_source(location, config))
        except UserError:
            return None, {}
        return images, {_key(images.name(index)): index for index in range(len(images))}


def _key(name: str) -> str:
    """A row's name begins with its table as the user wrote it, so only its split and number are compared."""
    row = _ROW.search(name)
    return name if row is None else row[0]
