"""The built-in demo: balls, boxes and cones before a wall and a floor, drawn with exact labels."""

import io
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from PIL import Image

from ssl_models.core.errors import UserError
from ssl_models.data.images import plain_images
from ssl_models.data.stores import MemoryStore
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.tasks import Task

_SIDE = 64
_SEEDS = {"train": range(512), "test": range(512, 576)}
_WALL, _FLOOR, _BALL, _BOX, _CONE = range(5)
_OBJECTS_PER_SCENE = 3
_WALL_AND_FLOOR_NORMALS = np.array([[0.0, 0, 1], [0, 1, 0]])
_TOWARDS_THE_LIGHT = np.array([0.0, 0.6, 0.8])
_AMBIENT_LIGHT = 0.3
_DIRECT_LIGHT = 0.7
_NOISE = 0.02


class DemoShapes:
    """A `DenseSource` of drawn scenes, which are the same in every run."""

    sources = ("segmentation", "depth", "normals", "edges", "saliency")

    def splits(self, tasks: Sequence[Task]) -> dict[str, partial[DenseImages]]:
        """Return a function for each split that draws its images with the labels of these tasks."""
        for task in tasks:
            if task.source not in self.sources:
                raise UserError(f"The demo has no {task.source}, only {', '.join(self.sources)}. Add --data FOLDER.")
        return {split: partial(_open_split, split, tasks) for split in _SEEDS}


def _open_split(split: str, tasks: Sequence[Task]) -> DenseImages:
    seeds = _SEEDS[split]
    scene = cache(_draw_scene)
    rows = np.arange(len(seeds))

    def store_of(name: str) -> MemoryStore:
        return MemoryStore((f"scene {seed}" for seed in seeds), lambda row: _as_file(name, scene(seeds[row])[name]))

    maps = {task: LabelFiles.at(store_of(task.source), rows) for task in tasks}
    return DenseImages.of(plain_images(store_of("image"), rows), maps, "the demo")


def _as_file(name: str, values: np.ndarray) -> bytes:
    file = io.BytesIO()
    if name == "image":
        Image.fromarray(values).save(file, "BMP")
    else:
        np.save(file, values)
    return file.getvalue()


def _draw_scene(seed: int) -> dict[str, np.ndarray]:
    """Return a scene's "image", and its label for each of the demo's sources."""
    random = np.random.default_rng(seed)
    y, x = (np.mgrid[:_SIDE, :_SIDE] + 0.5) / _SIDE
    horizon = random.uniform(0.3, 0.5)

    def distance_at(row: np.ndarray | float) -> np.ndarray:
        """Return how far away the floor is at that height in the image, or above the horizon, the wall."""
        return 1.2 / (0.3 + np.maximum(np.subtract(row, horizon), 0))

    classes = np.where(y > horizon, _FLOOR, _WALL).astype(np.uint8)
    instances = classes.copy()
    depth = distance_at(y)
    normals = _WALL_AND_FLOOR_NORMALS[classes]
    colours = random.uniform(0.25, 0.5, (2, 3))[classes]

    # An object stands on the floor at its foot. The farthest is drawn first, so that nearer ones cover it.
    feet = np.sort(random.uniform(horizon + 0.15, 1, _OBJECTS_PER_SCENE))
    for instance, foot in enumerate(feet, _FLOOR + 1):
        shape = int(random.integers(_BALL, _CONE + 1))
        radius = random.uniform(0.3, 0.4) / distance_at(foot)
        across = (x - random.uniform(0.1, 0.9)) / radius
        up = (foot - y) / radius - 1
        inside, shape_normals = _draw_shape(shape, across, up)
        classes[inside] = shape
        instances[inside] = instance
        colours[inside] = np.roll([1, 0.5, 0.5], shape) + random.uniform(-0.2, 0.2, 3)
        normals[inside] = shape_normals[inside]
        depth[inside] = (distance_at(foot) - radius * shape_normals[..., 2])[inside]

    brightness = _AMBIENT_LIGHT + _DIRECT_LIGHT * (normals @ _TOWARDS_THE_LIGHT).clip(0)
    image = colours * brightness[..., None] + random.normal(0, _NOISE, colours.shape)
    padded = np.pad(instances, (0, 1), "edge")
    return {
        "image": (255 * image.clip(0, 1)).astype(np.uint8),
        "segmentation": classes,
        "depth": depth.astype(np.float16),
        "normals": normals.astype(np.float16),
        "edges": (instances != padded[:-1, 1:]) | (instances != padded[1:, :-1]),
        "saliency": classes >= _BALL,
    }


def _draw_shape(shape: int, across: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W) pixels that a shape covers, and its (H, W, 3) unit normals.

    `across` and `up` are each pixel's coordinates, in which the shape spans -1 to 1.
    """
    if shape == _BALL:
        inside = across**2 + up**2 < 1
        directions = (across, up, np.sqrt((1 - across**2 - up**2).clip(0.01)))
    elif shape == _BOX:
        inside = np.maximum(abs(across), abs(up)) < 0.9
        directions = (np.sign(across), 0 * up, np.ones_like(up))
    else:
        half_width = np.maximum((1 - up) / 2, 1e-6)
        sideways = across / half_width
        inside = (abs(sideways) < 1) & (abs(up) < 1)
        directions = (sideways, np.full_like(up, 0.5), np.sqrt((1 - sideways**2).clip(0.01)))
    vectors = np.dstack(directions)
    return inside, vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
