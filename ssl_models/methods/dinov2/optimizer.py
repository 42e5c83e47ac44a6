"""DINOv2's optimizer, and the values that change during its run."""

import torch

from ssl_models.backbones.adapters import adapt
from ssl_models.methods.dinov2.config import Dinov2Config
from ssl_models.methods.dinov2.model import Dinov2
from ssl_models.training.optimization.optimizers import build_optimizer, set_apart
from ssl_models.training.optimization.schedules import Cosine, Schedule, warmup_cosine
from ssl_models.training.plan import Plan

_PATCH_EMBEDDING_RATE_SHARE = 0.2
_SHARE_OF_RUN_WITH_FROZEN_PROTOTYPES = 0.01
_SHARE_OF_RUN_WITH_RISING_TEMPERATURE = 0.3
_PUBLISHED_MOMENTUM = 0.994


def dinov2_optimizer(model: Dinov2, config: Dinov2Config) -> torch.optim.Optimizer:
    """Return the optimizer. The patch embedding learns more slowly, and the prototypes have a rate of their own."""
    optimizer = build_optimizer(model, config.optimizer)
    set_apart(optimizer, adapt(model.backbone).patch_embedding, share=_PATCH_EMBEDDING_RATE_SHARE)
    set_apart(optimizer, model.head.prototypes, learning_rate="prototype_learning_rate")
    return optimizer


def dinov2_schedule(config: Dinov2Config, plan: Plan) -> Schedule:
    """Return a schedule of the learning rates, "weight_decay", "teacher_temperature" and "teacher_momentum"."""
    steps = plan.total_steps
    learning_rates = warmup_cosine(config.optimizer, plan)
    weight_decay = Cosine(peak=config.optimizer.decay, end=config.optimizer.final_weight_decay or 0, total_steps=steps)
    momentum = Cosine(peak=_first_momentum(config, steps), end=1, total_steps=steps)
    first_temperature, last_temperature = config.model.teacher_temperature

    def scheduled(step: int) -> dict[str, float]:
        rates = learning_rates(step)
        prototypes_learn = step >= _SHARE_OF_RUN_WITH_FROZEN_PROTOTYPES * steps
        warmth = min(step / (_SHARE_OF_RUN_WITH_RISING_TEMPERATURE * steps), 1)
        return rates | {
            "prototype_learning_rate": rates["learning_rate"] if prototypes_learn else 0.0,
            "weight_decay": weight_decay(step),
            "teacher_temperature": first_temperature + (last_temperature - first_temperature) * warmth,
            "teacher_momentum": momentum(step),
        }

    return scheduled


def _first_momentum(config: Dinov2Config, total_steps: int) -> float:
    """Return the given momentum. Unset, it is the published one, or in a short run one that lags by a twentieth."""
    if config.model.teacher_momentum is not None:
        return config.model.teacher_momentum
    return min(max(1 - 20 / total_steps, 0), _PUBLISHED_MOMENTUM)
