"""LARS, with multi-tensor updates that never read a value back to the host."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

_SMALLEST_LEARNING_RATE = 1e-30
"""Stands for a learning rate of zero, by which clipping cannot divide."""


class Lars(torch.optim.Optimizer):
    """SGD with momentum and layer-wise learning rates (You, Gitman and Ginsburg 2017).

    With g = gradient + weight_decay * w, each tensor's g is scaled by trust * |w| / (|g| + eps) where
    both norms are positive. A group whose `trust` is None is plain SGD. With `clip`, that factor is divided by the
    learning rate and kept at or below 1.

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
        clip: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "trust": trust,
            "eps": eps,
            "clip": clip,
        }
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            self._update(group)
        return loss

    @torch.no_grad()
    def _update(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if not weights:
            return
        gradients = [weight.grad for weight in weights]
        directions = list(torch._foreach_add(gradients, weights, alpha=group["weight_decay"]))
        if group["trust"] is not None:
            limit = max(group["lr"], _SMALLEST_LEARNING_RATE) if group.get("clip") else None
            _scale_to_trust(directions, weights, group["trust"], group["eps"], limit)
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


def _scale_to_trust(
    directions: list[Tensor], weights: list[Tensor], trust: float, eps: float, limit: float | None
) -> None:
    """Multiply each direction in place by its trust ratio, or with a `limit` by min(ratio / limit, 1)."""
    weight_norms = torch.stack(torch._foreach_norm(weights))
    direction_norms = torch.stack(torch._foreach_norm(directions))
    ratios = trust * weight_norms / (direction_norms + eps)
    if limit is not None:
        ratios = ratios.clamp(max=limit) / limit
    ratios = torch.where((weight_norms > 0) & (direction_norms > 0), ratios, 1)
    torch._foreach_mul_(directions, list(ratios.unbind()))
