"""Building an optimizer from its settings, with a group for each way in which parameters are treated.

Beside torch's own keys, each group has "rate", the name of the `Schedule`'s learning rate that it takes; "rate_share",
its share of that; and "no_decay".
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.interface import Backbone
from ssl_models.core.errors import UserError
from ssl_models.core.settings.optimizer import (
    ADAM_BETA2,
    ADAPTIVE,
    DEFAULT_MOMENTUM,
    MUON_OVER_ADAM,
    Grouping,
    OptimizerConfig,
)
from ssl_models.training.optimization.lars import Lars
from ssl_models.training.optimization.muon import Muon


class _Treatment(NamedTuple):
    """What the parameters of one group have in common."""

    rate: str
    rate_share: float
    no_decay: bool


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, in_backbone: Callable[[str], bool] = lambda name: True
) -> torch.optim.Optimizer:
    """Return the optimizer that the settings ask for, over the model's trainable parameters.

    Args:
        model: Its attribute `backbone`, if it has one, gets the backbone's learning rate and layer-wise decay.
        config: The optimizer's settings.
        in_backbone: Says of a parameter's name, as in "backbone.conv1.weight", whether it counts as the backbone's.
            New adapters inside a trained backbone do not.
    """
    config = config.resolved()
    grouping = config.grouping()
    groups = _parameter_groups(model, config, in_backbone)
    momentum = DEFAULT_MOMENTUM if config.momentum is None else config.momentum
    if config.optimizer in ADAPTIVE:
        adam = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
        # Only torch's fused forms skip a step with no read from the device.
        return adam(groups, lr=0.0, betas=(float(momentum), ADAM_BETA2), weight_decay=grouping.weight_decay, fused=True)
    if config.optimizer == "muon":
        return Muon(groups, 0.0, 1 / MUON_OVER_ADAM, momentum, grouping.weight_decay)
    return Lars(
        groups,
        lr=0.0,
        momentum=momentum,
        weight_decay=grouping.weight_decay,
        trust=grouping.lars_trust,
        eps=grouping.lars_eps,
        clip=grouping.lars_clip,
    )


def apply_schedule(optimizer: torch.optim.Optimizer, scheduled: Mapping[str, float]) -> None:
    """Give each group its learning rate for this step, and any scheduled "weight_decay"."""
    for group in optimizer.param_groups:
        group["lr"] = scheduled[group["rate"]] * group["rate_share"]
        if "weight_decay" in scheduled and not group["no_decay"]:
            group["weight_decay"] = scheduled["weight_decay"]


def set_apart(
    optimizer: torch.optim.Optimizer, part: nn.Module, learning_rate: str | None = None, share: float = 1
) -> None:
    """Give the parameters of `part` another of a `Schedule`'s learning rates, or a `share` of the one they have."""
    chosen = set(part.parameters())
    groups = []
    for group in optimizer.param_groups:
        staying = [weight for weight in group["params"] if weight not in chosen]
        leaving = [weight for weight in group["params"] if weight in chosen]
        if staying:
            groups.append({**group, "params": staying})
        if leaving:
            rate = learning_rate or group["rate"]
            groups.append({**group, "params": leaving, "rate": rate, "rate_share": group["rate_share"] * share})
    optimizer.param_groups = groups


def _parameter_groups(
    model: nn.Module, config: OptimizerConfig, in_backbone: Callable[[str], bool]
) -> list[dict[str, Any]]:
    grouping = config.grouping()
    backbone = adapt(getattr(model, "backbone", nn.Identity()))
    layer_shares = _layer_shares(backbone, grouping.layer_decay)
    # timm would not decay tokens and position embeddings. The published LARS recipes do.
    no_decay_names: Collection[str] = backbone.no_decay_names if config.optimizer in (*ADAPTIVE, "muon") else ()
    # Muon leaves what has no decay to AdamW. Tokens and position embeddings are no linear maps, so it must.
    spares_biases = grouping.no_decay_on_biases or config.optimizer == "muon"

    members: dict[_Treatment, list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_in_backbone = name.startswith("backbone.") and in_backbone(name)
        name_in_backbone = name.removeprefix("backbone.") if is_in_backbone else ""
        no_decay = spares_biases and (parameter.ndim <= 1 or name_in_backbone in no_decay_names)
        rate = _rate_name(grouping, is_in_backbone, no_decay)
        members[_Treatment(rate, layer_shares.get(name_in_backbone, 1.0), no_decay)].append(parameter)

    groups = []
    for treatment, parameters in members.items():
        group = {"params": parameters, **treatment._asdict()}
        if treatment.no_decay:
            group |= {"weight_decay": 0.0, "trust": None}
        groups.append(group)
    return groups


def _rate_name(grouping: Grouping, is_in_backbone: bool, no_decay: bool) -> str:
    """Return the most specific of the method's learning rates that applies to a parameter."""
    candidates = []
    if is_in_backbone and no_decay:
        candidates.append("backbone_bias_learning_rate")
    if no_decay:
        candidates.append("bias_learning_rate")
    if is_in_backbone:
        candidates.append("backbone_learning_rate")
    return next((name for name in candidates if name in grouping.learning_rates), "learning_rate")


def _layer_shares(backbone: Backbone, decay: float) -> dict[str, float]:
    """Return each parameter's share of the learning rate: 1 in the last layer, and `decay` times less in each before.

    That is the layer-wise decay of Clark et al. 2020.
    """
    if decay == 1:
        return {}
    layer_ids = backbone.layer_ids
    last_layer = max(layer_ids.values())
    if last_layer == 0:
        raise UserError("--layer-decay needs a backbone whose layers timm can tell apart. Leave it out.")
    return {name: decay ** (last_layer - layer) for name, layer in layer_ids.items()}
