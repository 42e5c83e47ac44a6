"""The settings that a run of format 1 may lack, with the values that describe what that run did."""

from typing import Any

from ssl_models.migrations import dense_settings

_OF_IMAGES: dict[str, Any] = {
    "tile_size": None,
    "bands": [],
    "value_range": [],
    "mean": [],
    "std": [],
    "nodata": None,
    "colour": None,
    "max_gradient_norm": None,
    "vertical_flip_probability": 0.0,
    "turn_probability": 0.0,
}
_OF_PRETRAINING = {
    "decode_on_device": False,
    "drop_path": 0.0,
    "freeze_batch_norm": False,
    "trained_blocks": None,
    "backbone_learning_rate": None,
    "layer_decay": 1.0,
    "heads_first": None,
    "lars_clip": False,
}
_OF_PROBES: dict[str, Any] = {"compare_with": [], "class_table": None}


def upgrade(method: str, settings: dict[str, Any]) -> dict[str, Any]:
    if method == "TCA":
        return settings
    if method in ("Multi-decoder", "PGT", "TIT"):
        return dense_settings.upgrade(method, _OF_IMAGES | settings)
    if method in ("a linear probe", "fine-tuning"):
        return _OF_IMAGES | _OF_PROBES | settings
    upgraded = _OF_IMAGES | _OF_PRETRAINING | settings
    return upgraded | {"freeze_batch_norm": bool(upgraded["freeze_batch_norm"])}
