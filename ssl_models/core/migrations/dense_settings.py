"""The settings that a multi-task run of format 1 may lack, with the values that describe what that run did."""

from typing import Any

_IMPLIED_VALUES = {
    "normals_y": None,
    "momentum": None,
    "backbone_learning_rate": None,
    "layer_decay": 1.0,
    "task_weighting": "fixed",
    "task_statistics": None,
    "swap_sides": False,
    "whole_patches": False,
    "paper_scores": True,
}


def upgrade(method: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a multi-task run's settings with the missing ones added. `method` is "Multi-decoder", "PGT" or "TIT"."""
    upgraded = _IMPLIED_VALUES | settings
    if method != "Multi-decoder" and upgraded["task_statistics"] is None:
        upgraded["task_statistics"] = False  # Its tasks shared the decoder's BatchNorm statistics.
    return upgraded
