"""The settings that a run of format 1 may lack, with the values that describe what that run did."""

from typing import Any

import yaml

from ssl_models.core.migrations import dense_settings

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
    "crop": "centre",
}
_OF_PROBES: dict[str, Any] = {"class_table": None, "optimizer": "sgd", "freeze_batch_norm": None, "crop": "centre"}


def upgrade(method: str, settings: dict[str, Any]) -> dict[str, Any]:
    if method not in ("a linear probe", "fine-tuning"):
        kept_long_warmup = method in ("Barlow Twins", "TCA") and bool(settings.get("warmup_epochs"))
        settings = {"cuts_long_warmup": not kept_long_warmup, **settings}
    if method == "TCA":
        return {"hold_out_eval": False} | settings
    if method in ("Multi-decoder", "PGT", "TIT"):
        return dense_settings.upgrade(method, _OF_IMAGES | settings)
    if method in ("a linear probe", "fine-tuning"):
        retired = _retired_from_probes(is_linear=method == "a linear probe")
        return _OF_IMAGES | _OF_PROBES | settings | dict.fromkeys(retired)
    upgraded = _OF_IMAGES | _OF_PRETRAINING | settings
    return upgraded | {"freeze_batch_norm": bool(upgraded["freeze_batch_norm"])}


def upgrade_evaluation_file(entries: dict[str, yaml.Node], version: int) -> dict[str, yaml.Node]:
    """The `config.yaml` of a linear probe or of fine-tuning. In format 1 both always used SGD and the centre crop."""
    protocol = entries.get("protocol")
    if version > 1 or protocol is None or protocol.value not in ("linear", "finetune"):
        return entries
    retired = _retired_from_probes(is_linear=protocol.value == "linear")
    implied = {
        name: yaml.ScalarNode("", _OF_PROBES[name], protocol.start_mark, protocol.end_mark)
        for name in ("optimizer", "crop")
    }
    return implied | {name: node for name, node in entries.items() if name not in retired}


def _retired_from_probes(is_linear: bool) -> list[str]:
    """Format 1 stored these, although they had no effect."""
    of_both = ["compare_with", "ignore_value"]
    return [*of_both, "backbone_learning_rate"] if is_linear else of_both
