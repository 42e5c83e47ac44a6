"""Which images a run was trained on. It keeps their checksums, so that no copy of them is ever scored."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.splits.fingerprints import checksums
from ssl_models.training.best_weights import BEST_FOLDER
from ssl_models.training.run import Run
from ssl_models.weights.delivery import BACKBONE_FOLDER
from ssl_models.weights.folders import find_weights

FORMAT_VERSION = 1
RECORD_FILE = "training_images.json"


def record_training_images(run: Run, data: TrainingData, start: str | None) -> None:
    """Write the run's record, unless it is continued and has one. All processes call it.

    `start` is its --weights. If those are another run's, the images that they have learned from count too.
    """
    file = run.folder / RECORD_FILE
    images = (data.division or data).train

    def write() -> None:
        if run.step == 0 or (run.step < run.plan.total_steps and not file.exists()):
            seen = set(file_checksums(images)) | _seen_by(start)
            record = {"format_version": FORMAT_VERSION, "checksums": sorted(seen - {""})}
            write_atomically(file, json.dumps(record).encode())

    on_main(write)


def _seen_by(start: str | None) -> set[str]:
    if start is None or not Path(start).expanduser().exists():
        return set()
    return recorded_checksums(folder_of_run(find_weights(start))) or set()


def folder_of_run(weights: Path) -> Path:
    """A file of weights lies in a run's folder, or in its backbone/, best/, checkpoints/ or checkpoints/step-N/."""
    folder = weights.resolve().parent
    if folder.parent.name == "checkpoints":
        return folder.parent.parent
    return folder.parent if folder.name in (BEST_FOLDER, BACKBONE_FOLDER, "checkpoints") else folder


def recorded_checksums(folder: Path) -> set[str] | None:
    """Return None for a run's folder without a record."""
    file = folder / RECORD_FILE
    if not file.exists():
        return None
    try:
        record = json.loads(file.read_bytes())
        check_format_version(record["format_version"], FORMAT_VERSION, file)
        return set(record["checksums"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Copy it again, or remove it.") from None


def file_checksums(images: Images) -> list[str]:
    """Return one for each image, or "" if it cannot be read. A tile has its scene's, unless that is too large."""
    if isinstance(images.store, TileStore):
        scenes, places = np.unique(images.store.scenes_of(images.rows), return_inverse=True)
        of_scenes = file_checksums(images.store.scenes.take(scenes))
        return [of_scenes[place] or images.checksum(index) for index, place in enumerate(places.tolist())]
    return list(with_progress(checksums(images, np.arange(len(images))), len(images), "Images noted"))


def places_among(images: Images, known: Collection[str]) -> list[int]:
    """Return the indices of the images that have one of the `known` checksums. All processes call it."""
    if not known:
        return []
    return on_main(lambda: [index for index, found in enumerate(file_checksums(images)) if found and found in known])
