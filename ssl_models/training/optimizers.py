"""Optimizers whose multi-tensor updates never read a value back to the host."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from ssl_models.config.pretraining import OptimizerConfig

C = TypeVar("C", bound=OptimizerConfig)


class Lars(torch.optim.Optimizer):
    """SGD with momentum and layer-wise rates (You, Gitman and Ginsburg 2017).

    With g = gradient + weight_decay * w, each tensor's g is scaled by trust * |w| / (|g| + eps) where
    both norms are positive. A group whose `trust` is None is plain SGD.

    As with torch's fused optimizers, a step changes nothing while the attribute `found_inf` holds 1.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust: float | None = 0.001,
        eps: float = 1e-8,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust, "eps": eps}
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            directions = list(torch._foreach_add([w.grad for w in weights], weights, alpha=group["weight_decay"]))
            if group["trust"] is not None:
                _scale_to_trust(directions, weights, group["trust"], group["eps"])
            sgd(
                weights,
                directions,
                [self._velocity(weight) if group["momentum"] else None for weight in weights],
                fused=True,
                found_inf=getattr(self, "found_inf", None),
                weight_decay=0.0,
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )

    def _velocity(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if "velocity" not in state:
            state["velocity"] = torch.zeros_like(weight)
        elif state["velocity"].stride() != weight.stride():
            # The fused kernel walks raw memory, and a loaded state is not channels-last.
            state["velocity"] = torch.empty_like(weight).copy_(state["velocity"])
        return state["velocity"]


def _scale_to_trust(directions: list[Tensor], weights: list[Tensor], trust: float, eps: float) -> None:
    weight_norm, direction_norm = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, directions))
    scale = torch.where((weight_norm > 0) & (direction_norm > 0), trust * weight_norm / (direction_norm + eps), 1)
    torch._foreach_mul_(directions, list(scale.unbind()))


def plain_optimizer(model: nn.Module, name: str, weight_decay: float, momentum: float = 0.9) -> torch.optim.Optimizer:
    """SGD, Adam or AdamW with one group. Only torch's fused forms skip a step with no read from the device."""
    trained = [x for x in model.parameters() if x.requires_grad]
    if name == "sgd":
        return Lars(trained, lr=0.0, momentum=momentum, weight_decay=weight_decay, trust=None)
    kind = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return kind(trained, lr=0.0, weight_decay=weight_decay, fused=True)


def resolve_optimizer(config: C) -> C:
    """Fill in the defaults that depend on the choice of optimizer."""
    lars = config.optimizer == "lars"
    rate = (4.0 if lars else 0.03) if config.base_learning_rate is None else config.base_learning_rate
    return replace(config, base_learning_rate=rate, lars_trust=(config.lars_trust or 0.001) if lars else None)


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> Lars:
    """The rate starts at zero; the run sets it before each step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [{"params": trained}]
    if config.optimizer == "lars":
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1]},
            {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0, "trust": None},
        ]
    trust = resolve_optimizer(config).lars_trust
    return Lars(groups, lr=0.0, momentum=config.momentum, weight_decay=config.weight_decay, trust=trust)
