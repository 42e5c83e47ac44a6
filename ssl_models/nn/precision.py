"""Steps for which half precision has too few digits, or too little range."""

import torch
import torch.nn.functional as F
from torch import Tensor


def at_least_float32(values: Tensor) -> Tensor:
    """Return the values in float32, or in float64 if they already are."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def unit_length(vectors: Tensor) -> Tensor:
    """Return (..., D) vectors scaled to length 1, in at least float32.

    The guard against a zero vector underflows in float16.
    """
    return F.normalize(at_least_float32(vectors), dim=-1)
