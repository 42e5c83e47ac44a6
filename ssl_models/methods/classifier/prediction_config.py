"""The settings of predict_classes.py."""

from dataclasses import dataclass

from ssl_models.evaluation.embedding.config import EveryImageConfig


@dataclass(frozen=True, kw_only=True)
class PredictionConfig(EveryImageConfig):
    """The classifier, the images, and where the predictions go."""

    weights: str
    """The folder of a run of train_classifier.py, or of a student that distill.py has taught by one."""

    output_dir: str | None = None
    """Where predictions.csv is written; the same command again resumes there. Unset: runs/classes-DATA."""

    probabilities: bool = False
    """Add a column for each class, with its probability."""

    tile_size: int | None = None
    """Cut each image into square tiles of this side, and classify each of those. Unset: as in training."""
