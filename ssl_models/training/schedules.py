"""Learning-rate schedules, each with the formula of its paper's program. They are functions of the step, from 0."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from ssl_models.core.errors import UserError
from ssl_models.core.settings.optimizer import CosineOptimizerConfig, OptimizerConfig
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)

Schedule = Callable[[int], dict[str, float]]
"""From a step to its learning rates by name, as `Run.optimizer_step` takes them."""


@dataclass(frozen=True, kw_only=True)
class Cosine:
    """From `peak` towards `end` along half a cosine, after a linear warm-up from `end` to `peak` inclusive."""

    peak: float
    end: float
    total_steps: int
    warmup_steps: float = 0

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.end + (self.peak - self.end) * step / max(self.warmup_steps - 1, 1)
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.end + (self.peak - self.end) * (1 + math.cos(math.pi * progress)) / 2


def _schedule(config: OptimizerConfig, plan: Plan, formula: Callable[[int, float], float]) -> Schedule:
    """`formula` takes the step and a peak."""
    grouping = config.grouping()
    scale = plan.batch_size / 256 if grouping.scales_with_batch else 1
    waiting = grouping.heads_first * plan.total_steps

    def learning_rates(step: int) -> dict[str, float]:
        released = min(max((step + 1) / waiting - 1, 0), 1) if waiting else 1
        return {
            name: formula(step, peak * scale) * (released if name.startswith("backbone_") else 1)
            for name, peak in grouping.learning_rates.items()
        }

    return learning_rates


def _clamp_warmup(config: OptimizerConfig, warmup: float, length: float, in_whole_units: bool) -> float:
    """Return `warmup`, or a tenth of the run's `length` if it would fill the run. Both are steps, or both epochs."""
    if warmup < length or not config.cuts_long_warmup:
        return warmup
    log.info(f"--warmup-epochs {config.warmup_epochs:g} would fill this run, so at most a tenth of it warms up.")
    return length // 10 if in_whole_units else length / 10


def _linear_warmup_steps(config: OptimizerConfig, plan: Plan) -> float:
    epochs = _clamp_warmup(config, config.warmup_epochs or 0, plan.epochs, in_whole_units=False)
    return max(epochs * plan.steps_per_epoch, 1)


def warmup_cosine(config: CosineOptimizerConfig, plan: Plan) -> Schedule:
    """CLoVE's: a line from a floor, then half a cosine back to it."""
    steps = plan.total_steps
    warmup = _clamp_warmup(config, round(config.warmup_epochs * plan.steps_per_epoch), steps, in_whole_units=True)

    def formula(step: int, peak: float) -> float:
        return Cosine(peak=peak, end=peak / config.warmup_multiplier, total_steps=steps, warmup_steps=warmup)(step)

    return _schedule(config, plan, formula)


def cosine_from_zero(config: OptimizerConfig, plan: Plan) -> Schedule:
    """Barlow Twins': a line from zero, then half a cosine down to a thousandth."""
    warmup: float = min(10 * plan.steps_per_epoch, plan.total_steps // 10)
    if config.warmup_epochs is not None:
        asked = round(config.warmup_epochs * plan.steps_per_epoch)
        warmup = _clamp_warmup(config, asked, plan.total_steps, in_whole_units=True)
    cosine = Cosine(peak=1, end=0.001, total_steps=plan.total_steps, warmup_steps=warmup)
    return _schedule(config, plan, lambda step, peak: peak * (step / warmup if step < warmup else cosine(step)))


def epoch_cosine(config: OptimizerConfig, plan: Plan) -> Schedule:
    """TCA's and the probes': half a cosine down to zero, constant within an epoch, times a linear warm-up."""
    warmup = _linear_warmup_steps(config, plan)
    cosine = Cosine(peak=1, end=0, total_steps=math.ceil(plan.epochs))
    return _schedule(
        config, plan, lambda step, peak: peak * cosine(step // plan.steps_per_epoch) * min((step + 1) / warmup, 1)
    )


def late_cosine(config: OptimizerConfig, plan: Plan) -> Schedule:
    """PGT's and TIT's: constant within an epoch, and one epoch late, as in the published runs."""
    warmup = _clamp_warmup(config, config.warmup_epochs or 0, plan.epochs, in_whole_units=True)
    first = 1.25e-7
    last = 1.25e-6

    def formula(step: int, peak: float) -> float:
        epoch = max(step // plan.steps_per_epoch - 1, 0)
        if epoch < warmup:
            return first + epoch * (peak - first) / warmup
        return Cosine(peak=peak, end=last, total_steps=math.ceil(plan.epochs), warmup_steps=warmup)(epoch)

    return _schedule(config, plan, formula)


def polynomial(config: OptimizerConfig, plan: Plan, decay_steps: int | None) -> Schedule:
    """Down to zero at `decay_steps`, by default the run's end, with a power of 0.9; times a linear warm-up."""
    warmup = _linear_warmup_steps(config, plan)
    if (length := decay_steps or plan.total_steps) < plan.total_steps:
        raise UserError(
            f"--decay-steps is {length:,}, so the learning rate would be 0 before step {plan.total_steps:,}. Raise it."
        )
    return _schedule(config, plan, lambda step, peak: peak * (1 - step / length) ** 0.9 * min((step + 1) / warmup, 1))
