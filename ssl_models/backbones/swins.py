"""The Swin transformers (Liu et al. 2021) that multi-task networks build with a block of their own."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SwinForm:
    width: int
    depths: tuple[int, ...]
    heads: tuple[int, ...]


_WHOLE_TABLE = 13
"""The side of the table for a window of 7."""
SHORT_NAMES = {f"swin_{size[0]}": f"swin_{size}_patch4_window7_224" for size in ("tiny", "small", "base", "large")}
NARROW = {
    "swin_narrow": SwinForm(32, (2, 2, 2, 2), (1, 2, 4, 8)),
    "swin_micro": SwinForm(8, (2, 1, 1, 1), (1, 2, 2, 4)),
}
"""Forms that timm has no name for: one for CPUs, and one for tests."""
SWINS = {
    SHORT_NAMES["swin_t"]: SwinForm(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    SHORT_NAMES["swin_s"]: SwinForm(96, (2, 2, 18, 2), (3, 6, 12, 24)),
    SHORT_NAMES["swin_b"]: SwinForm(128, (2, 2, 18, 2), (4, 8, 16, 32)),
    SHORT_NAMES["swin_l"]: SwinForm(192, (2, 2, 18, 2), (6, 12, 24, 48)),
    **NARROW,
}


def merged_at_start(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With timm's numbers. Microsoft's files count a patch merging to the stage before it, and timm to the next."""
    if not any(name.endswith("layers.0.downsample.reduction.weight") for name in tensors):
        return dict(tensors)
    return {
        re.sub(r"layers\.(\d)\.downsample", lambda found: f"layers.{int(found[1]) + 1}.downsample", name): tensor
        for name, tensor in tensors.items()
    }


def with_fitted_windows(tensors: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """timm shrinks a window to a small map, and its table of position biases to the middle of the whole one."""
    fitted = dict(tensors)
    for name in (name for name in tensors.keys() & own.keys() if name.endswith("relative_position_bias_table")):
        side, wanted = (math.isqrt(len(x[name])) for x in (tensors, own))
        if side != wanted and max(side, wanted) <= _WHOLE_TABLE and side % 2 and side**2 == len(tensors[name]):
            table = tensors[name].T.unflatten(1, (side, side))
            margin = abs(wanted - side) // 2
            table = F.pad(table, [margin] * 4, "replicate") if wanted > side else F.pad(table, [-margin] * 4)
            fitted[name] = table.flatten(1).T
    return fitted


def fresh_last_norm(name: str) -> dict[str, Tensor]:
    """The norm that ends timm's Swin, and that an encoder does not have."""
    width = 8 * SWINS[name].width
    return {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
