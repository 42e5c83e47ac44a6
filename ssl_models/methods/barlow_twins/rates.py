"""The optimizer of Barlow Twins, and its three learning rates."""

import logging
from collections import defaultdict
from collections.abc import Callable

from torch import nn

from ssl_models.methods.barlow_twins.config import RatesConfig
from ssl_models.training.optimizers import Lars
from ssl_models.training.plan import Plan
from ssl_models.training.schedules import Cosine

log = logging.getLogger(__name__)

_WEIGHTS, _BIASES, _BACKBONE = "learning_rate", "bias_learning_rate", "backbone_learning_rate"
_LAST_SHARE = 0.001


def build_optimizer(model: nn.Module, config: RatesConfig) -> Lars:
    """Each group's "rate" names the value of `rate_schedule` that it takes."""
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            apart = name.startswith("backbone.") and config.backbone_learning_rate is not None
            members[_BIASES if parameter.ndim <= 1 else _BACKBONE if apart else _WEIGHTS].append(parameter)
    plain = {"weight_decay": 0.0, "trust": None}
    groups = [{"params": found, "rate": rate, **(plain if rate == _BIASES else {})} for rate, found in members.items()]
    return Lars(groups, lr=0.0, momentum=config.momentum, weight_decay=config.weight_decay, trust=config.trust, eps=0)


def rate_schedule(config: RatesConfig, plan: Plan) -> Callable[[int], dict[str, float]]:
    """From a step to its rates by name: a line from zero, then half a cosine down to a thousandth."""
    if config.warmup_epochs is None:
        warmup_steps = min(10 * plan.steps_per_epoch, plan.total_steps // 10)
    else:
        warmup_steps = round(config.warmup_epochs * plan.steps_per_epoch)
    if warmup_steps >= plan.total_steps:
        log.warning(f"--warmup-epochs {config.warmup_epochs:g} fills this run, so the rates never reach their peak.")
    cosine = Cosine(peak=1, end=_LAST_SHARE, total_steps=plan.total_steps, warmup_steps=warmup_steps)
    peaks = {_WEIGHTS: config.weight_rate, _BIASES: config.bias_learning_rate, _BACKBONE: config.backbone_learning_rate}

    def rates(step: int) -> dict[str, float]:
        share = step / warmup_steps if step < warmup_steps else cosine(step)
        return {name: peak * plan.batch_size / 256 * share for name, peak in peaks.items() if peak is not None}

    return rates
