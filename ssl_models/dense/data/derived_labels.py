"""The benchmarks' labels that are computed from their MATLAB files, once, and kept as PNG files in the user's cache."""

import hashlib
import io
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from ssl_models.core.console import with_progress
from ssl_models.core.errors import UserError
from ssl_models.core.storage import cache_folder, write_atomically, writing_to
from ssl_models.data.workers import in_parallel, usable_cores

log = logging.getLogger(__name__)

_PERSON = 15
_SINGLE_PARTS = {"hair": 1, "head": 1, "mouth": 1, "nose": 1, "neck": 2, "torso": 2}
_PAIRED_PARTS = {"ear": 1, "ebrow": 1, "eye": 1, "uarm": 3, "larm": 4, "hand": 4, "uleg": 5, "lleg": 6, "foot": 6}
_PARTS = _SINGLE_PARTS | {side + name: label for name, label in _PAIRED_PARTS.items() for side in "lr"}
_VERSION = 1
"""Raise it when a derivation changes."""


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


@dataclass(frozen=True)
class Derived:
    make: Callable[..., np.ndarray | None]
    """None, for an image without that label, is kept as an empty file."""
    inputs: tuple[str, ...]
    """The files that it takes, with {} for the image's id."""


def prepared(how: Derived, inputs: Sequence[Sequence[Path]]) -> list[str]:
    """The label's file for each image. Its name holds its inputs' sizes and dates, so a changed one is made anew."""
    folder = cache_folder() / f"labels-{_VERSION}" / how.make.__name__
    targets = [folder / f"{files[0].stem}-{_stamp(files)}.png" for files in inputs]
    if not all(target.exists() for target in targets):
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # One process works, on all cores, and the others find it done.
            if jobs := [job for job in dict(zip(targets, inputs, strict=True)).items() if not job[0].exists()]:
                log.info(f"Preparing {len(jobs):,} label(s) once, into {folder}. XDG_CACHE_HOME chooses another place.")
                done = in_parallel(partial(_make, how), jobs, min(usable_cores(), len(jobs) // 16))
                for _ in with_progress(done, len(jobs), "Labels prepared"):
                    pass
    return list(map(str, targets))


def _stamp(files: Sequence[Path]) -> str:
    facts = [(os.path.realpath(file), status.st_size, status.st_mtime_ns) for file in files for status in [file.stat()]]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def _make(how: Derived, job: tuple[Path, Sequence[Path]]) -> None:
    target, inputs = job
    try:
        label = how.make(*inputs)
    except MemoryError:
        raise
    except Exception as error:  # SciPy's reader raises many types on damaged input.
        raise UserError(
            f"No label can be made from {' and '.join(map(str, inputs))} ({error!r}). Unpack the archive again."
        ) from None
    content = io.BytesIO()
    if label is not None:
        Image.fromarray(label).save(content, "PNG", compress_level=1)
    write_atomically(target, content.getvalue())
