"""The benchmarks' labels that are computed from their MATLAB files. Each function gives one image's, as uint8."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_PERSON = 15
_SINGLE_PARTS = {"hair": 1, "head": 1, "mouth": 1, "nose": 1, "neck": 2, "torso": 2}
_PAIRED_PARTS = {"ear": 1, "ebrow": 1, "eye": 1, "uarm": 3, "larm": 4, "hand": 4, "uleg": 5, "lleg": 6, "foot": 6}
_PARTS = _SINGLE_PARTS | {side + name: label for name, label in _PAIRED_PARTS.items() for side in "lr"}


def _variable(file: Path, name: str) -> Any:
    from scipy.io import loadmat

    return loadmat(file, variable_names=[name])[name]


def _thinned(marked: np.ndarray) -> np.ndarray:
    from skimage.morphology import thin

    return thin(marked) * np.uint8(255)


def laplacian_edges(regions: np.ndarray) -> np.ndarray:
    from scipy.ndimage import laplace

    return _thinned(laplace(regions.astype(np.int64), mode="mirror") != 0)


def _boundaries(regions: np.ndarray) -> np.ndarray:
    padded = np.pad(regions, (0, 1), "edge")
    return _thinned((regions != padded[:-1, 1:]) | (regions != padded[1:, :-1]) | (regions != padded[1:, 1:]))


def pascal_edges(label_map: Path) -> np.ndarray:
    return laplacian_edges(_variable(label_map, "LabelMap"))


def pascal_boundaries(label_map: Path) -> np.ndarray:
    return _boundaries(_variable(label_map, "LabelMap"))


def nyud_boundaries(file: Path) -> np.ndarray:
    return _boundaries(_variable(file, "groundTruth").flat[0]["Boundaries"].flat[0])


def pascal_normals(normals: Path, label_map: Path, context_classes: Path, nyu_classes: Path) -> np.ndarray:
    """Transparent outside the classes that NYUD has too, as the normals were distilled from a network trained there."""
    context, nyu = (json.loads(file.read_bytes()) for file in (context_classes, nyu_classes))
    allowed = [context[name] for name in {*context} & {*nyu} - {"unknown"} | {"tvmonitor"}]
    opaque = np.isin(_variable(label_map, "LabelMap"), allowed) * np.uint8(255)
    with Image.open(normals, formats=["PNG"]) as image:
        return np.dstack([np.asarray(image.convert("RGB")), opaque])


def pascal_parts(file: Path) -> np.ndarray | None:
    """None for an image without a person."""
    people = [found for found in _variable(file, "anno").flat[0][1].flat if found[1].item() == _PERSON]
    if not any(person[2].any() for person in people):
        return None
    label = np.zeros(people[0][2].shape, np.uint8)
    for person in people:
        for part in person[3].flat:
            label[part[1] > 0] = _PARTS[part[0].item()]
    return label
