"""Which images a run was trained on. It keeps their checksums, so that no copy of them is ever scored."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.progress import with_progress
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.sources.tiles import TileStore
from ssl_models.data.splits.fingerprints import checksums
from ssl_models.training.run import Run
from ssl_models.training.saving.best_weights import BEST_FOLDER
from ssl_models.weights.delivery import BACKBONE_FOLDER
from ssl_models.weights.folders import find_weights

FORMAT_VERSION = 1
RECORD_FILE = "training_images.json"


def record_training_images(run: Run, data: TrainingData, starting_weights: str | None) -> None:
    """Write the checksums of the training images into the run's folder, so that evaluation can leave them out.

    All processes call it, before the first step. A run that is continued keeps the record that it has.

    Args:
        run: The open run.
        data: What it trains on.
        starting_weights: Its --weights. If those are another run's, the images that they learned from count too.
    """
    file = run.folder / RECORD_FILE
    images = (data.division or data).train

    def write() -> None:
        has_steps_left = run.step < run.plan.total_steps
        if run.step == 0 or (has_steps_left and not file.exists()):
            seen = set(file_checksums(images)) | _checksums_seen_by(starting_weights)
            record = {"format_version": FORMAT_VERSION, "checksums": sorted(seen - {""})}
            write_atomically(file, json.dumps(record).encode())

    on_main(write)


def folder_of_run(weights: Path) -> Path:
    """Return the run's folder for a file in it, or in its backbone/, best/, checkpoints/ or checkpoints/step-N/."""
    folder = weights.resolve().parent
    if folder.parent.name == "checkpoints":
        return folder.parent.parent
    if folder.name in (BEST_FOLDER, BACKBONE_FOLDER, "checkpoints"):
        return folder.parent
    return folder


def recorded_checksums(folder: Path) -> set[str] | None:
    """Return the checksums that the run in `folder` has recorded, or None if it has no record."""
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
    """Return each image's checksum, or "" if it cannot be read. A tile has its scene's, unless that is too large."""
    if isinstance(images.store, TileStore):
        scenes, scene_of_tile = np.unique(images.store.scenes_of(images.rows), return_inverse=True)
        scene_checksums = file_checksums(images.store.scenes.take(scenes))
        return [scene_checksums[scene] or images.checksum(tile) for tile, scene in enumerate(scene_of_tile.tolist())]
    return list(with_progress(checksums(images, np.arange(len(images))), len(images), "Images noted"))


def indices_with_checksums(images: Images, wanted: Collection[str]) -> list[int]:
    """Return the indices of the images that have one of the `wanted` checksums. All processes call it."""
    if not wanted:
        return []

    def search() -> list[int]:
        return [index for index, checksum in enumerate(file_checksums(images)) if checksum and checksum in wanted]

    return on_main(search)


def _checksums_seen_by(weights: str | None) -> set[str]:
    if weights is None or not Path(weights).expanduser().exists():
        return set()
    return recorded_checksums(folder_of_run(find_weights(weights))) or set()
