"""The heads that map features to an embedding."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from torch import Tensor, nn


def create_projector(widths: Sequence[int]) -> nn.Sequential:
    """From `widths[0]` to `widths[-1]`: linear layers without biases, with BatchNorm and ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-2])


def small_linear(inputs: int, outputs: int) -> nn.Linear:
    """With the first weights of a ViT's layers."""
    layer = nn.Linear(inputs, outputs)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    nn.init.zeros_(layer.bias)
    return layer


def projector_widths(tensors: Mapping[str, Tensor]) -> list[int]:
    """The `widths` of the projector that these tensors are from; empty if they are from none."""
    matrices = [tensors.get(f"{layer}.weight") for layer in range(0, len(tensors), 3)]
    shapes = [matrix.shape for matrix in matrices if matrix is not None and matrix.ndim == 2]
    return [shapes[0][1], *(shape[0] for shape in shapes)] if shapes else []
