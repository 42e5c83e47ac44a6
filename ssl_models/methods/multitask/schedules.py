"""The rate at each step, and the tasks' order."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ssl_models.data.randomness import Purpose, permutation
from ssl_models.errors import UserError
from ssl_models.methods.multitask.config import DenseOptimizerConfig
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)

_FIRST_RATE, _LAST_RATE, _POWER = 1.25e-7, 1.25e-6, 0.9


def rate_schedule(config: DenseOptimizerConfig, plan: Plan) -> Callable[[int], float]:
    peak, warmup = config.learning_rate or 0.0, config.warmup_epochs
    if warmup >= plan.epochs:
        warmup = plan.epochs / 10 if config.schedule == "poly" else plan.epochs // 10
        log.info(f"--warmup-epochs {config.warmup_epochs:g} would fill this run, so it warms up for {warmup:.2g}.")
    if config.schedule == "cosine":
        return lambda step: cosine(step // plan.steps_per_epoch, peak, math.ceil(plan.epochs), warmup)
    length, warmup_steps = config.decay_steps or plan.total_steps, max(warmup * plan.steps_per_epoch, 1)
    if length < plan.total_steps:
        raise UserError(
            f"--decay-steps is {length:,}, so the rate would be 0 before step {plan.total_steps:,}. Raise it."
        )
    return lambda step: peak * (1 - step / length) ** _POWER * min((step + 1) / warmup_steps, 1)


def cosine(epoch: int, peak: float, epochs: int, warmup: float) -> float:
    """Constant within an epoch, and one epoch late, as in the published runs."""
    late = max(epoch - 1, 0)
    if late < warmup:
        return _FIRST_RATE + late * (peak - _FIRST_RATE) / warmup
    return _LAST_RATE + (peak - _LAST_RATE) * (1 + math.cos(math.pi * (late - warmup) / (epochs - warmup))) / 2


def task_turns(tasks: int, seed: int, epoch: int, device: torch.device) -> Tensor:
    """Each task's place in an epoch's order, the same on all processes."""
    return torch.from_numpy(permutation(tasks, Purpose.TASKS, seed, epoch)).to(device, non_blocking=True)
