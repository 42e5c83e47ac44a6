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
    for location in weights:
        if location is not None and Path(location).expanduser().exists():
            learned |= recorded_checksums(folder_of_run(find_weights(location))) or set()
    return learned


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
    return read_record(file, "checksums") if file.exists() else None
