"""The images whose labels a run has learned. It keeps their checksums, so that no copy of them is ever scored."""

from collections.abc import Sequence
from pathlib import Path

from ssl_models.core.seen_records import read_record, write_record
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.splits.copies import file_checksums
from ssl_models.training.saving.best_weights import BEST_FOLDER
from ssl_models.weights.delivery import BACKBONE_FOLDER
from ssl_models.weights.folders import find_weights

RECORD_FILE = "training_images.json"


def record_training_images(folder: Path, data: TrainingData, trained_sources: Sequence[str], is_new: bool) -> None:
    """Write the checksums of the images whose labels a run learns, or its starting weights have learned, if any.

    Args:
        folder: The run's folder.
        data: What it trains on.
        trained_sources: Its --weights and --teacher.
        is_new: Whether it has taken no step yet. A run that is continued keeps the record that it has.
    """
    file = folder / RECORD_FILE
    if file.exists() and not is_new:
        return
    learned = checksums_learned_by(*trained_sources)
    if data.learns_labels:
        learned |= set(file_checksums((data.division or data).train)) - {""}
    if learned or file.exists():
        write_record(file, "checksums", learned)


def checksums_learned_by(*weights: str | None) -> set[str]:
    """Return the checksums in the records of those of the `weights` that lie in a run's folder."""
    learned: set[str] = set()
    for folder in run_folders(*weights):
        learned |= recorded_checksums(folder) or set()
    return learned


def run_folders(*weights: str | None) -> list[Path]:
    """Return for each of the `weights` that are on disk the folder in which its run would be."""
    on_disk = [location for location in weights if location is not None and Path(location).expanduser().exists()]
    return [folder_of_run(find_weights(location)) for location in on_disk]


def folder_of_run(weights: Path) -> Path:
    """Return the run's folder for weights at any depth in it, as in best/backbone/ or checkpoints/step-N/."""
    folder = weights.resolve().parent
    while _is_named_like_a_part_of_a_run(folder) and not (folder / "config.yaml").is_file():
        folder = folder.parent
    return folder


def _is_named_like_a_part_of_a_run(folder: Path) -> bool:
    return folder.name in (BEST_FOLDER, BACKBONE_FOLDER, "checkpoints") or folder.parent.name == "checkpoints"


def recorded_checksums(folder: Path) -> set[str] | None:
    """Return the checksums that the run in `folder` has recorded, or None if it has no record."""
    file = folder / RECORD_FILE
    return read_record(file, "checksums") if file.exists() else None
