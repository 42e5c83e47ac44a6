"""The cases in which a run of any method stops, since it would not learn what its user expects."""

from collections.abc import Mapping
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import flatten
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.training.updates.running_means import Streaks


def refuse_frozen_random_weights(settings: Mapping[str, Any]) -> None:
    """Refuse a run that has no --weights and would keep part of its backbone as it was drawn."""
    if settings.get("weights") is not None:
        return
    backbone_rate = settings.get("backbone_learning_rate")
    freezing = {
        "--backbone-learning-rate 0": backbone_rate == 0,
        "--base-learning-rate 0": backbone_rate is None and settings.get("base_learning_rate") == 0,
        "--freeze-batch-norm": bool(settings.get("freeze_batch_norm")),
        f"--trained-blocks {settings.get('trained_blocks')}": isinstance(settings.get("trained_blocks"), int),
    }
    for setting, is_given in freezing.items():
        if is_given:
            raise UserError(
                f"{setting} keeps the backbone, or a part of it, as it starts, and without --weights it starts "
                "untrained. Give --weights, or leave that setting out."
            )


def refuse_divergence(streaks: Streaks, step: int, total_steps: int, config: TrainingConfig) -> None:
    """Stop a run in which too many steps in a row were not finite."""
    # A run shorter than the limit must not pass for a success either.
    ends_failing = step == total_steps and streaks.current >= min(2, step)
    if streaks.longest < config.run.max_nonfinite_steps and not ends_failing:
        return
    is_still_failing = streaks.current == streaks.longest
    when = f"since step {step - streaks.current + 1}" if is_still_failing else f"before step {step}"
    raise UserError(
        f"Stopped at step {step}: the loss or its gradient was not finite for {streaks.longest} step(s) in a row, "
        f"{when}. Those steps changed no weights. {remedy_for_divergence(flatten(config))}"
    )


def remedy_for_divergence(settings: Mapping[str, Any]) -> str:
    """Return the advice for a run whose numbers are no longer finite, with the flag that its script has."""
    rate_flag = "--learning-rate" if "learning_rate" in settings else "--base-learning-rate"
    return f"Lower {rate_flag}, and start again in another --output-dir."
