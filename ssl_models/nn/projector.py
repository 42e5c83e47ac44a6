"""The heads that map features to an embedding."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from torch import Tensor, nn

_MODULES_PER_LAYER = 3
"""A linear layer, its BatchNorm and its ReLU."""


def create_projector(widths: Sequence[int]) -> nn.Sequential:
    """Return an MLP from `widths[0]` to `widths[-1]`: linear layers without biases, and BatchNorm and ReLU between."""
    modules: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        modules += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*modules[:-2])  # The last linear layer has no norm and no ReLU.


def small_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer that is initialised as a ViT's are, with small weights and no offset."""
    layer = nn.Linear(inputs, outputs)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def projector_widths(tensors: Mapping[str, Tensor]) -> list[int]:
    """Return the `widths` of the projector that these tensors are from, or an empty list if they are from none."""
    weights = [tensors.get(f"{index}.weight") for index in range(0, len(tensors), _MODULES_PER_LAYER)]
    matrices = [weight for weight in weights if weight is not None and weight.ndim == 2]
    if not matrices:
        return []
    return [matrices[0].shape[1], *(matrix.shape[0] for matrix in matrices)]
