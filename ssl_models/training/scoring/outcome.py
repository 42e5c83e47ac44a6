"""The last lines of a run: its scores before and after, its verdict, and where its weights are."""

import logging
from pathlib import Path

from ssl_models.core.settings.data import is_demo
from ssl_models.core.settings.fields import flatten
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.training.command.running import TrainingResult
from ssl_models.training.saving.best_weights import BEST_FOLDER, read_best
from ssl_models.training.saving.checkpoints import Checkpoints
from ssl_models.training.scoring.monitor import Best
from ssl_models.training.scoring.scoreboard import Scoreboard
from ssl_models.weights.delivery import loading_instructions
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)


def starts_trained(config: TrainingConfig) -> bool:
    """Return whether the run starts from --weights."""
    return flatten(config).get("weights") is not None


def tell_outcome(
    result: TrainingResult,
    scoreboard: Scoreboard,
    config: TrainingConfig,
    metadata: ModelMetadata,
    last_step: int,
    total_steps: int,
) -> None:
    """Say how a finished run went, if it has scores."""
    verdict = scoreboard.verdict()
    if verdict is None:
        return
    monitor = scoreboard.monitor
    start_title = "Starting weights" if starts_trained(config) else "Untrained"
    first = scoreboard.scores["first"]
    before = f"\n{start_title}: {monitor.show(first)}." if first else ""
    log.info(f"{before}\nTrained: {monitor.show(scoreboard.scores['last'])}.")

    if verdict.is_failure:
        log.warning(f"{verdict.sentence}\n{_describe_delivered_weights(result, last_step, total_steps)}")
    else:
        log.info(verdict.sentence)
    log.info(loading_instructions(result.output_dir, metadata))
    if monitor.best is not None:
        _tell_best(result.output_dir, monitor.best)
    if is_demo(config.data.data):
        log.info("That was the built-in demo. To train on your own data, add --data FOLDER.")


def _describe_delivered_weights(result: TrainingResult, last_step: int, total_steps: int) -> str:
    """Return which weights the folder of a worse or collapsed run holds."""
    folder = result.output_dir
    if result.weights_step == last_step:
        return f"{folder} holds those last weights, since the run has kept no better ones."
    which = f"those of step {result.weights_step:,}" if result.weights_step else "those that it began with"
    sentences = [
        f"So {folder} holds the best weights that the run scored, {which}.",
        f"The last ones are in {Checkpoints(folder).path_of(last_step)}.",
    ]
    if last_step < total_steps:
        sentences.append("The run ended early. To train on in spite of the collapse, add --eval-every-steps 0.")
    return " ".join(sentences)


def _tell_best(folder: Path, criterion: Best) -> None:
    best = read_best(folder)
    if best is None:
        return
    score = getattr(best, criterion.name)
    text = f"The {criterion.title}, {score:.4g} at step {best.step:,}, is kept in {folder / BEST_FOLDER}."
    if best.step == 0:
        text += " Those are the weights that the run began with."
    log.info(text)
