"""The defaults that protect trained weights, and which parts of a backbone learn."""

import logging
from dataclasses import replace
from typing import Literal, TypeVar

from torch import nn

from ssl_models.backbones.adapters import adapt
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled, flag
from ssl_models.core.settings.optimizer import PretrainingOptimizerConfig
from ssl_models.core.settings.pretraining import PretrainingConfig
from ssl_models.nn.frozen import freeze, freeze_before, freeze_statistics, has_batch_norm

log = logging.getLogger(__name__)

P = TypeVar("P", bound=PretrainingConfig)


def refuse_unasked_lars(optimizer: PretrainingOptimizerConfig) -> None:
    """Refuse a setting that suits only LARS, unless LARS is named. It can ruin trained weights."""
    names = optimizer.settings_for_lars()
    if names and optimizer.optimizer is None and not optimizer.freezes_backbone:
        raise UserError(
            f"{flag(names[0])} {getattr(optimizer, names[0])} is a setting for LARS, which would train --weights as "
            "if they were random, and can ruin them. Leave it out for AdamW and gentle defaults, or add "
            "--optimizer lars if you do want that."
        )


def with_defaults_for_trained_weights(config: P, backbone: nn.Module) -> P:
    """Fill in AdamW, gentle learning rates, frozen statistics, and training of only the last third of the blocks.

    Whoever names Muon gets the others, and whoever names LARS or SGD gets none.
    """
    if not config.optimizer.adapts_gently:
        log.info(f"With --optimizer {config.optimizer.resolved().optimizer}, --weights learn as random ones would.")
        return config

    config = replace(config, optimizer=config.optimizer.for_trained_weights(config.run.batch_size))
    block_count = len(adapt(backbone).blocks)
    if not config.optimizer.freezes_backbone:
        trained_blocks = last_third_of_blocks(backbone)
        settings = filled(config.backbone, freeze_batch_norm=has_batch_norm(backbone), trained_blocks=trained_blocks)
        config = replace(config, backbone=settings)
    log.info(f"To adapt trained weights: {_as_flags(config, block_count)}.")
    return config


def last_third_of_blocks(backbone: nn.Module) -> int | Literal["all"]:
    """Return the --trained-blocks that suits trained weights."""
    block_count = len(adapt(backbone).blocks)
    return max(block_count // 3, 1) if block_count else "all"


def freeze_as_asked(
    backbone: nn.Module, trained_blocks: int | Literal["all"] | None, freezes_batch_norm: bool | None, freezes_all: bool
) -> None:
    """Freeze BatchNorm's statistics, the first blocks or the whole backbone, as the settings say."""
    view = adapt(backbone)
    if freezes_batch_norm:
        if not has_batch_norm(backbone):
            raise UserError(f"--freeze-batch-norm has no effect on {view.name}, which has no BatchNorm. Leave it out.")
        freeze_statistics(backbone)

    if isinstance(trained_blocks, int):
        blocks = view.blocks
        if trained_blocks > len(blocks):
            raise UserError(
                f"--trained-blocks is {trained_blocks}, and {view.name} has {len(blocks)}. Give fewer, or all."
            )
        freeze_before(backbone, blocks[-trained_blocks])

    if freezes_all:
        freeze(backbone)


def _as_flags(config: PretrainingConfig, block_count: int) -> str:
    """Return the settings that decide how trained weights are adapted, as a user would type them."""
    flags = []
    for name in ("optimizer", "base_learning_rate", "backbone_learning_rate", "heads_first"):
        value = getattr(config.optimizer, name)
        if value is not None:
            flags.append(f"{flag(name)} {value}")
    if config.backbone.freeze_batch_norm:
        flags.append("--freeze-batch-norm")
    if config.backbone.trained_blocks:
        flags.append(f"--trained-blocks {config.backbone.trained_blocks} (of {block_count})")
    return " ".join(flags)
