"""What changes in the course of a multi-task run: the learning rates, and the order of the tasks."""

import torch
from torch import Tensor

from ssl_models.core.randomness import Purpose, permutation
from ssl_models.methods.multitask.config import DenseOptimizerConfig
from ssl_models.training.optimization.schedules import Schedule, late_cosine, polynomial
from ssl_models.training.plan import Plan


def learning_rates(config: DenseOptimizerConfig, plan: Plan) -> Schedule:
    """Return the function from a step's index to its learning rates, as --schedule says. `plan` is `run.plan`."""
    if config.schedule == "cosine":
        return late_cosine(config, plan)
    return polynomial(config, plan, config.decay_steps)


def task_turns(task_count: int, seed: int, epoch: int, device: torch.device) -> Tensor:
    """Return each task's position in an epoch's random order, as (T,). It is the same on all processes.

    The order matters only where the tasks share one BatchNorm's running statistics, which they update in turn.
    """
    turns = permutation(task_count, Purpose.TASKS, seed, epoch)
    return torch.from_numpy(turns).to(device, non_blocking=True)
