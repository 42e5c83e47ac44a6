"""The lines that a run ends with."""

import logging
from pathlib import Path

from ssl_models.config.fields import flatten
from ssl_models.config.shared import DEMO_DATA, TrainingConfig
from ssl_models.evaluation.verdict import Scores, judge, show_scores
from ssl_models.training.best import BEST_FOLDER, read_best
from ssl_models.weights.card import loading_snippet
from ssl_models.weights.export import BACKBONE_FOLDER
from ssl_models.weights.files import FILE_NAME, Description

log = logging.getLogger(__name__)


def tell_outcome(folder: Path, config: TrainingConfig, description: Description, first: Scores, last: Scores) -> None:
    verdict, backbone = judge(first, last), folder / BACKBONE_FOLDER
    start = "Untrained" if flatten(config).get("weights") is None else "Starting weights"
    log.info(f"\n{start}: {show_scores(first)}.\nTrained: {show_scores(last)}.")
    log.log(logging.WARNING if verdict.word == "collapsed" else logging.INFO, verdict.sentence)
    log.info(f"The backbone is in {backbone}, and the whole network in {folder / FILE_NAME}. To load it:")
    log.info(f"\n{loading_snippet(backbone, description)}\n")
    if best := read_best(folder):
        log.info(
            f"The lowest validation loss, {best.val_loss:.4f} at step {best.step:,}, is kept in {folder / BEST_FOLDER}."
        )
    if config.data.data == DEMO_DATA:
        log.info("That was the built-in demo. To train on your own images, add --data FOLDER.")
