"""The benchmarks' labels that are computed from their MATLAB files, once, and kept as PNG files in the user's cache."""

import hashlib
import io
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress
from ssl_models.core.storage import cache_folder, write_atomically, writing_to
from ssl_models.data.workers import in_parallel, usable_cores

log = logging.getLogger(__name__)

_PERSON_CLASS = 15
_SINGLE_PARTS = {"hair": 1, "head": 1, "mouth": 1, "nose": 1, "neck": 2, "torso": 2}
_PAIRED_PARTS = {"ear": 1, "ebrow": 1, "eye": 1, "uarm": 3, "larm": 4, "hand": 4, "uleg": 5, "lleg": 6, "foot": 6}
_CLASS_OF_PART = _SINGLE_PARTS | {side + name: label for name, label in _PAIRED_PARTS.items() for side in "lr"}
_ON = np.uint8(255)
_CACHE_VERSION = 1
"""Raise it when a derivation changes."""
_LABELS_PER_WORKER = 16


@dataclass(frozen=True)
class Derivation:
    """How a kind of label is computed from a benchmark's files."""

    make: Callable[..., np.ndarray | None]
    """Returns the label, or None for an image without one, which is cached as an empty file. Its name is that of the
    cache's folder."""
    inputs: tuple[str, ...]
    """The files that `make` takes, with {} for the image's id."""


def cached_label_files(derivation: Derivation, inputs: Sequence[Sequence[Path]]) -> list[str]:
    """Return the label file for each image's input files, and first compute those that the cache lacks.

    A file's name depends on its inputs' sizes and dates, so the label of a changed input is made anew.
    """
    folder = cache_folder() / f"labels-{_CACHE_VERSION}" / derivation.make.__name__
    targets = [folder / f"{files[0].stem}-{_stamp(files)}.png" for files in inputs]
    if not all(target.exists() for target in targets):
        _fill_cache(derivation, folder, dict(zip(targets, inputs, strict=True)))
    return list(map(str, targets))


def laplacian_edges(regions: np.ndarray) -> np.ndarray:
    """Return the thinned edges of an (H, W) map of regions, which are where its Laplacian is not 0, as 0 or 255."""
    from scipy.ndimage import laplace

    return _thinned(laplace(regions.astype(np.int64), mode="mirror") != 0)


def pascal_edges(label_map: Path) -> np.ndarray:
    """Return the edges of PASCAL-Context that a network is trained on."""
    return laplacian_edges(_read_variable(label_map, "LabelMap"))


def pascal_boundaries(label_map: Path) -> np.ndarray:
    """Return the edges of PASCAL-Context that odsF is scored on."""
    return _boundaries(_read_variable(label_map, "LabelMap"))


def nyud_boundaries(file: Path) -> np.ndarray:
    """Return the edges of NYUD-v2 that odsF is scored on."""
    ground_truth = _read_variable(file, "groundTruth").flat[0]
    return _boundaries(ground_truth["Boundaries"].flat[0])


def pascal_normals(normals: Path, label_map: Path, context_classes: Path, nyu_classes: Path) -> np.ndarray:
    """Return the normals of PASCAL-Context as RGBA, transparent outside the classes that NYUD has too.

    The normals were distilled from a network that was trained on NYUD.
    """
    context_numbers = json.loads(context_classes.read_bytes())
    nyu_numbers = json.loads(nyu_classes.read_bytes())
    shared_names = (set(context_numbers) & set(nyu_numbers)) - {"unknown"}
    shared_names.add("tvmonitor")  # NYUD calls it television.
    is_shared = np.isin(_read_variable(label_map, "LabelMap"), [context_numbers[name] for name in shared_names])
    with Image.open(normals, formats=["PNG"]) as image:
        return np.dstack([np.asarray(image.convert("RGB")), np.where(is_shared, _ON, np.uint8(0))])


def pascal_parts(file: Path) -> np.ndarray | None:
    """Return the six classes of human parts in PASCAL-Context, or None for an image without a person."""
    # The fields of MATLAB's structs, by their positions.
    objects_field = 1
    class_field, mask_field, parts_field = range(1, 4)
    part_name_field, part_mask_field = range(2)

    objects = _read_variable(file, "anno").flat[0][objects_field].flat
    people = [annotation for annotation in objects if annotation[class_field].item() == _PERSON_CLASS]
    if not any(person[mask_field].any() for person in people):
        return None
    label = np.zeros(people[0][mask_field].shape, np.uint8)
    for person in people:
        for part in person[parts_field].flat:
            label[part[part_mask_field] > 0] = _CLASS_OF_PART[part[part_name_field].item()]
    return label


def _read_variable(file: Path, name: str) -> Any:
    from scipy.io import loadmat

    return loadmat(file, variable_names=[name])[name]


def _thinned(is_edge: np.ndarray) -> np.ndarray:
    from skimage.morphology import thin

    return thin(is_edge) * _ON


def _boundaries(regions: np.ndarray) -> np.ndarray:
    """Return the thinned pixels that differ from their neighbour to the right, below, or diagonally between those."""
    padded = np.pad(regions, (0, 1), "edge")
    return _thinned((regions != padded[:-1, 1:]) | (regions != padded[1:, :-1]) | (regions != padded[1:, 1:]))


def _stamp(files: Sequence[Path]) -> str:
    """Return a short digest of the files' paths, sizes and dates."""
    facts = []
    for file in files:
        status = file.stat()
        facts.append((os.path.realpath(file), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def _fill_cache(derivation: Derivation, folder: Path, inputs_by_target: Mapping[Path, Sequence[Path]]) -> None:
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # One process works, on all cores, and the others find it done.
        jobs = [(target, inputs) for target, inputs in inputs_by_target.items() if not target.exists()]
        if not jobs:
            return
        log.info(f"Preparing {len(jobs):,} label(s) once, into {folder}. XDG_CACHE_HOME chooses another place.")
        workers = min(usable_cores(), len(jobs) // _LABELS_PER_WORKER)
        done = in_parallel(partial(_write_label, derivation), jobs, workers)
        for _ in with_progress(done, len(jobs), "Labels prepared"):
            pass


def _write_label(derivation: Derivation, job: tuple[Path, Sequence[Path]]) -> None:
    target, inputs = job
    try:
        label = derivation.make(*inputs)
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
