"""Settings with which no method would learn what its user expects. A run checks them once, when it begins."""

from collections.abc import Mapping
from typing import Any

from ssl_models.core.errors import UserError


def refuse_frozen_random_weights(settings: Mapping[str, Any]) -> None:
    """Refuse a run that has no --weights and would keep part of its backbone as it was drawn."""
    if settings.get("weights") is not None:
        return
    backbone_rate = settings.get("backbone_learning_rate")
    freezing = {
        "--backbone-learning-rate 0": backbone_rate == 0,
        "--base-learning-rate 0": backbone_rate is None and settings.get("base_learning_rate") == 0,
        "--freeze-batch-norm": bool(settings.get("freeze_batch_norm")),
        f"--trained-blocks {settings.get('trained_blocks')}": isinstance(settings.get("trained_blocks"), int),
    }
    for setting, is_given in freezing.items():
        if is_given:
            raise UserError(
                f"{setting} keeps the backbone, or a part of it, as it starts, and without --weights it starts "
                "untrained. Give --weights, or leave that setting out."
            )
