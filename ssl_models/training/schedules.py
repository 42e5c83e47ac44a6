"""Schedules are functions of the step, counted from 0, so they have no state to save."""

import logging
import math
from dataclasses import dataclass

from ssl_models.config.pretraining import OptimizerConfig
from ssl_models.training.optimizers import resolve_optimizer
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Cosine:
    """From `peak` towards `end` along half a cosine, after a linear warm-up from `end` to `peak` inclusive."""

    peak: float
    end: float
    total_steps: int
    warmup_steps: int = 0

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.end + (self.peak - self.end) * step / max(self.warmup_steps - 1, 1)
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.end + (self.peak - self.end) * (1 + math.cos(math.pi * progress)) / 2


def learning_rate_schedule(config: OptimizerConfig, plan: Plan) -> Cosine:
    peak = (resolve_optimizer(config).base_learning_rate or 0.0) * plan.batch_size / 256
    warmup_steps = round(config.warmup_epochs * plan.steps_per_epoch)
    if warmup_steps >= plan.total_steps:
        warmup_steps = plan.total_steps // 10
        log.info(
            f"--warmup-epochs {config.warmup_epochs:g} would fill this run, so it warms up for {warmup_steps} step(s)."
        )
    return Cosine(
        peak=peak, end=peak / config.warmup_multiplier, total_steps=plan.total_steps, warmup_steps=warmup_steps
    )
