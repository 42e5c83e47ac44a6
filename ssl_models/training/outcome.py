"""The lines that a run ends with."""

import logging
from pathlib import Path

from ssl_models.config.fields import flatten
from ssl_models.config.shared import TrainingConfig, is_demo
from ssl_models.evaluation.verdict import Reading, Scores
from ssl_models.training.best import BEST_FOLDER, read_best
from ssl_models.weights.export import where_and_how
from ssl_models.weights.files import Description

log = logging.getLogger(__name__)


def tell_outcome(
    folder: Path, config: TrainingConfig, description: Description, reading: Reading, first: Scores, last: Scores
) -> None:
    verdict = reading.judge(first, last)
    start = "Untrained" if flatten(config).get("weights") is None else "Starting weights"
    log.info(f"\n{start}: {reading.show(first)}.\nTrained: {reading.show(last)}.")
    log.log(logging.WARNING if verdict.word == "collapsed" else logging.INFO, verdict.sentence)
    log.info(where_and_how(folder, description))
    if best := read_best(folder):
        kept = (
            f"lowest validation loss, {best.val_loss:.4f}"
            if best.overall is None
            else f"highest overall score, {best.overall:.4g}"
        )
        log.info(f"The {kept} at step {best.step:,}, is kept in {folder / BEST_FOLDER}.")
    if is_demo(config.data.data):
        log.info("That was the built-in demo. To train on your own data, add --data FOLDER.")
