"""The settings that a run of format 1 may lack, with the values that describe what that run did."""

from typing import Any

import yaml

from ssl_models.core.migrations import dense_settings

_MULTITASK_METHODS = ("Multi-decoder", "PGT", "TIT")
_LINEAR_PROBE = "a linear probe"
_PROBE_METHODS = (_LINEAR_PROBE, "fine-tuning")

_IMPLIED_FOR_IMAGES: dict[str, Any] = {
    "tile_size": None,
    "bands": [],
    "value_range": [],
    "mean": [],
    "std": [],
    "nodata": None,
    "colour": None,
    "true_colour": [],
    "scales_by_modality": False,
    "max_gradient_norm": None,
    "vertical_flip_probability": 0.0,
    "turn_probability": 0.0,
}
_IMPLIED_FOR_PRETRAINING = {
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
_IMPLIED_FOR_PROBES: dict[str, Any] = {
    "class_table": None,
    "optimizer": "sgd",
    "freeze_batch_norm": None,
    "crop": "centre",
}


def upgrade(method: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings of a run of this method, with the missing ones added."""
    if method in _PROBE_METHODS:
        retired = _retired_from_probes(is_linear=method == _LINEAR_PROBE)
        return _IMPLIED_FOR_IMAGES | _IMPLIED_FOR_PROBES | settings | dict.fromkeys(retired)

    # These two methods let a warm-up fill a short run.
    kept_long_warmup = method in ("Barlow Twins", "TCA") and bool(settings.get("warmup_epochs"))
    settings = {"cuts_long_warmup": not kept_long_warmup, **settings}
    if method == "TCA":
        return {"hold_out_eval": False} | settings
    if method in _MULTITASK_METHODS:
        return dense_settings.upgrade(method, _IMPLIED_FOR_IMAGES | settings)
    upgraded = _IMPLIED_FOR_IMAGES | _IMPLIED_FOR_PRETRAINING | settings
    upgraded["freeze_batch_norm"] = bool(upgraded["freeze_batch_norm"])  # None meant False then.
    return upgraded


def upgrade_evaluation_file(entries: dict[str, yaml.Node], version: int) -> dict[str, yaml.Node]:
    """Return the nodes of the `config.yaml` of a linear probe or of fine-tuning in today's form.

    In format 1 both always used SGD and the centre crop.
    """
    protocol = entries.get("protocol")
    if version > 1 or protocol is None or protocol.value not in ("linear", "finetune"):
        return entries
    implied: dict[str, yaml.Node] = {
        name: yaml.ScalarNode("", _IMPLIED_FOR_PROBES[name], protocol.start_mark, protocol.end_mark)
        for name in ("optimizer", "crop")
    }
    retired = _retired_from_probes(is_linear=protocol.value == "linear")
    return implied | {name: node for name, node in entries.items() if name not in retired}


def _retired_from_probes(is_linear: bool) -> list[str]:
    """Return the names of the settings that format 1 stored for a probe, although they had no effect."""
    retired = ["compare_with", "ignore_value"]
    if is_linear:
        retired.append("backbone_learning_rate")
    return retired
