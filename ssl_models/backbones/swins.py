"""The sizes of the Swin transformers (Liu et al. 2021), and how their stored tensors differ between programs.

Multi-task networks build these sizes with a block of their own, and everything else with timm's.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SwinForm:
    """The size of a Swin."""

    width: int
    """The number of features in the first stage. Each later stage doubles it."""
    depths: tuple[int, ...]
    """The number of blocks in each stage."""
    heads: tuple[int, ...]
    """The number of attention heads in each stage."""

    def timm_arguments(self) -> dict[str, Any]:
        """Return the arguments that give timm's Swin this size."""
        return {"embed_dim": self.width, "depths": list(self.depths), "num_heads": list(self.heads)}


SHORT_NAMES = {f"swin_{size[0]}": f"swin_{size}_patch4_window7_224" for size in ("tiny", "small", "base", "large")}
"""timm's names for swin_t, swin_s, swin_b and swin_l."""
NARROW = {
    "swin_narrow": SwinForm(32, (2, 2, 2, 2), (1, 2, 4, 8)),
    "swin_micro": SwinForm(8, (2, 1, 1, 1), (1, 2, 2, 4)),
}
"""The forms that timm has no name for: one for CPUs, and one for tests."""
SWINS = {
    SHORT_NAMES["swin_t"]: SwinForm(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    SHORT_NAMES["swin_s"]: SwinForm(96, (2, 2, 18, 2), (3, 6, 12, 24)),
    SHORT_NAMES["swin_b"]: SwinForm(128, (2, 2, 18, 2), (4, 8, 16, 32)),
    SHORT_NAMES["swin_l"]: SwinForm(192, (2, 2, 18, 2), (6, 12, 24, 48)),
    **NARROW,
}

_WHOLE_TABLE_SIDE = 13
"""The side of the table of position biases for a window of 7."""
_PATCH_MERGING = re.compile(r"layers\.(\d)\.downsample")


def with_timm_patch_merging(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each patch merging numbered as timm does.

    Microsoft's files count a patch merging to the stage before it, and timm to the stage after it.
    """
    if not any(name.endswith("layers.0.downsample.reduction.weight") for name in tensors):
        return dict(tensors)

    def in_next_stage(match: re.Match[str]) -> str:
        return f"layers.{int(match[1]) + 1}.downsample"

    return {_PATCH_MERGING.sub(in_next_stage, name): tensor for name, tensor in tensors.items()}


def with_fitted_windows(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each table of position biases cut or extended to the size that it has in `wanted`.

    timm shrinks a window to fit a small map, and the table of such a window is the middle of the whole one.
    """
    fitted = dict(tensors)
    for name in tensors.keys() & wanted.keys():
        if name.endswith("relative_position_bias_table"):
            fitted[name] = _fit_table(tensors[name], math.isqrt(len(wanted[name])))
    return fitted


def _fit_table(table: Tensor, wanted_side: int) -> Tensor:
    """Return (side * side, heads) as (wanted_side * wanted_side, heads). Any other kind of table stays as it is."""
    side = math.isqrt(len(table))
    is_odd_square = side % 2 == 1 and side**2 == len(table)
    if side == wanted_side or max(side, wanted_side) > _WHOLE_TABLE_SIDE or not is_odd_square:
        return table
    squares = table.T.unflatten(1, (side, side))
    margin = abs(wanted_side - side) // 2
    if wanted_side > side:
        return F.pad(squares, [margin] * 4, "replicate").flatten(1).T
    return F.pad(squares, [-margin] * 4).flatten(1).T


def fresh_last_norm(name: str) -> dict[str, Tensor]:
    """Return first values for the norm that ends timm's Swin, which a multi-task encoder does not have."""
    last_width = 8 * SWINS[name].width
    return {"norm.weight": torch.ones(last_width), "norm.bias": torch.zeros(last_width)}
