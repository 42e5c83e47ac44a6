"""Where half precision has too few digits, or too little range. float64 stays as it is."""

import torch
import torch.nn.functional as F
from torch import Tensor


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def unit_length(x: Tensor) -> Tensor:
    """Over the last dimension, in at least float32: the guard against a zero vector underflows in float16."""
    return F.normalize(at_least_float32(x), dim=-1)
