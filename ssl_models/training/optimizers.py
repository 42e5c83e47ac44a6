"""Optimizers whose multi-tensor updates never read a value back to the host."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from timm.models import group_parameters
from torch import Tensor, nn
from torch.optim.sgd import sgd

from ssl_models.core.errors import UserError
from ssl_models.core.settings.optimizer import ADAPTIVE, USUAL_MOMENTUM, OptimizerConfig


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
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust, "eps": eps}
        super().__init__(params, defaults | {"clip": clip})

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
                limit = max(group["lr"], 1e-30) if group.get("clip") else None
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
    weight_norm, direction_norm = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, directions))
    scale = trust * weight_norm / (direction_norm + eps)
    scale = scale if limit is None else scale.clamp(max=limit) / limit
    scale = torch.where((weight_norm > 0) & (direction_norm > 0), scale, 1)
    torch._foreach_mul_(directions, list(scale.unbind()))


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, in_backbone: Callable[[str], bool] = lambda name: True
) -> torch.optim.Optimizer:
    """Each group's "rate" names the value of a `Schedule` that it takes, and "rate_share" its share of that.

    The backbone is `model.backbone`, less the parameters whose names `in_backbone` refuses, such as new adapters.
    """
    grouping, backbone = config.grouping(), getattr(model, "backbone", nn.Identity())
    shares = _layer_shares(backbone, grouping.layer_decay)
    # timm lists the tokens and position embeddings that it would not decay. The published LARS recipes do.
    tokens: Collection[str] = getattr(backbone, "no_weight_decay", set)() if config.optimizer in ADAPTIVE else ()
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own = name.removeprefix("backbone.") if name.startswith("backbone.") and in_backbone(name) else ""
            is_spared = grouping.no_decay_on_biases and (parameter.ndim <= 1 or own in tokens)
            wanted = ["backbone_bias_learning_rate"] * bool(own and is_spared) + ["bias_learning_rate"] * is_spared
            wanted += ["backbone_learning_rate"] * bool(own)
            learning_rate = next((x for x in wanted if x in grouping.learning_rates), "learning_rate")
            members[learning_rate, shares.get(own, 1.0), is_spared].append(parameter)
    groups = [
        {"params": found, "rate": learning_rate, "rate_share": share, "is_spared": spared}
        | ({"weight_decay": 0.0, "trust": None} if spared else {})
        for (learning_rate, share, spared), found in members.items()
    ]
    momentum, decay = USUAL_MOMENTUM if config.momentum is None else config.momentum, grouping.weight_decay
    if config.optimizer in ADAPTIVE:  # Only torch's fused forms skip a step with no read from the device.
        kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
        return kind(groups, lr=0.0, betas=(float(momentum), 0.999), weight_decay=decay, fused=True)
    return Lars(groups, 0.0, momentum, decay, grouping.lars_trust, grouping.lars_eps, grouping.lars_clip)


def set_apart(
    optimizer: torch.optim.Optimizer, part: nn.Module, learning_rate: str | None = None, share: float = 1
) -> None:
    """The parameters of `part` take another of a `Schedule`'s learning rates, or a share of their own."""
    chosen, groups = set(part.parameters()), []
    for group in optimizer.param_groups:
        apart = {**group, "rate": learning_rate or group["rate"], "rate_share": group["rate_share"] * share}
        for own, is_chosen in ((group, False), (apart, True)):
            if members := [x for x in group["params"] if (x in chosen) == is_chosen]:
                groups.append({**own, "params": members})
    optimizer.param_groups = groups


def _layer_shares(backbone: Any, decay: float) -> dict[str, float]:
    """By parameter: 1 for the last of timm's layers, and `decay` times less for each one before (Clark et al. 2020)."""
    if decay == 1:
        return {}
    matcher = backbone.group_matcher(coarse=False) if hasattr(backbone, "group_matcher") else {}
    layers = group_parameters(backbone, matcher, reverse=True)
    if not (last := max(layers.values())):
        raise UserError("--layer-decay needs a backbone whose layers timm can tell apart. Leave it out.")
    return {name: decay ** (last - layer) for name, layer in layers.items()}
