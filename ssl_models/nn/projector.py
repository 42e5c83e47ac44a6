"""The head that maps pooled features to an embedding."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def create_projector(widths: Sequence[int]) -> nn.Sequential:
    """From `widths[0]` to `widths[-1]`: linear layers without biases, with BatchNorm and ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-2])
