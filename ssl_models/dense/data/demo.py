"""The built-in demo: balls, boxes and cones before a wall and a floor, drawn with exact labels."""

import io
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from PIL import Image

from ssl_models.core.errors import UserError
from ssl_models.data.images import MemoryStore, plain_images
from ssl_models.dense.data.dense_images import DenseImages, LabelFiles
from ssl_models.dense.tasks import Task

_SIDE = 64
_SCENES = {"train": range(512), "test": range(512, 576)}
_WALL, _FLOOR, _BALL, _BOX, _CONE = range(5)
_LIGHT = np.array([0.0, 0.6, 0.8])


class DemoShapes:
    sources = ("segmentation", "depth", "normals", "edges", "saliency")

    def splits(self, tasks: Sequence[Task]) -> dict[str, partial[DenseImages]]:
        if unknown := [task.source for task in tasks if task.source not in self.sources]:
            raise UserError(f"The demo has no {unknown[0]}, only {', '.join(self.sources)}. Add --data FOLDER.")
        return {split: partial(_select, split, tasks) for split in _SCENES}


def _select(split: str, tasks: Sequence[Task]) -> DenseImages:
    scenes, draw = _SCENES[split], cache(_scene)
    rows = np.arange(len(scenes))

    def store(name: str) -> MemoryStore:
        return MemoryStore((f"scene {seed}" for seed in scenes), lambda row: _file(name, draw(scenes[row])[name]))

    maps = {task: LabelFiles.at(store(task.source), rows) for task in tasks}
    return DenseImages.of(plain_images(store("image"), rows), maps, "the demo")


def _file(name: str, values: np.ndarray) -> bytes:
    file = io.BytesIO()
    if name == "image":
        Image.fromarray(values).save(file, "BMP")
    else:
        np.save(file, values)
    return file.getvalue()


def _scene(seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    y, x = (np.mgrid[:_SIDE, :_SIDE] + 0.5) / _SIDE
    horizon = random.uniform(0.3, 0.5)

    def distance(row: np.ndarray | float) -> np.ndarray:
        return 1.2 / (0.3 + np.maximum(np.subtract(row, horizon), 0))

    classes = np.where(y > horizon, _FLOOR, _WALL).astype(np.uint8)
    things, depth = classes.copy(), distance(y)
    normals, colours = np.array([[0.0, 0, 1], [0, 1, 0]])[classes], random.uniform(0.25, 0.5, (2, 3))[classes]
    for number, foot in enumerate(np.sort(random.uniform(horizon + 0.15, 1, 3)), 2):
        kind, radius = int(random.integers(_BALL, _CONE + 1)), random.uniform(0.3, 0.4) / distance(foot)
        across, up = (x - random.uniform(0.1, 0.9)) / radius, (foot - y) / radius - 1
        inside, facing = _shape(kind, across, up)
        colour = np.roll([1, 0.5, 0.5], kind) + random.uniform(-0.2, 0.2, 3)
        classes[inside], things[inside], colours[inside] = kind, number, colour
        normals[inside], depth[inside] = facing[inside], (distance(foot) - radius * facing[..., 2])[inside]
    lit = colours * (0.3 + 0.7 * (normals @ _LIGHT).clip(0))[..., None] + random.normal(0, 0.02, colours.shape)
    padded = np.pad(things, (0, 1), "edge")
    return {
        "image": (255 * lit.clip(0, 1)).astype(np.uint8),
        "segmentation": classes,
        "depth": depth.astype(np.float16),
        "normals": normals.astype(np.float16),
        "edges": (things != padded[:-1, 1:]) | (things != padded[1:, :-1]),
        "saliency": classes >= _BALL,
    }


def _shape(kind: int, across: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where it lies within -1..1, and its unit normals."""
    if kind == _BALL:
        inside, facing = across**2 + up**2 < 1, (across, up, np.sqrt((1 - across**2 - up**2).clip(0.01)))
    elif kind == _BOX:
        inside, facing = np.maximum(abs(across), abs(up)) < 0.9, (np.sign(across), 0 * up, 1 + 0 * up)
    else:
        side = across / np.maximum((1 - up) / 2, 1e-6)
        inside, facing = (abs(side) < 1) & (abs(up) < 1), (side, 0.5 + 0 * up, np.sqrt((1 - side**2).clip(0.01)))
    vectors = np.dstack(facing)
    return inside, vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
