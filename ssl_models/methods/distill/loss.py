"""Distillation's losses. Each is 0 when the student gives the teacher's features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.nn.precision import unit_length

TEMPERATURE = 0.07


def _divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean over rows of KL(teacher || student), from similarities."""
    found, wanted = (F.log_softmax(x / TEMPERATURE, dim=-1) for x in (student, teacher))
    return (wanted.exp() * (wanted - found)).sum(-1).mean()


def global_features_loss(student: Tensor, teacher: Tensor, others: Tensor) -> Tensor:
    """1 - cosine between (B, D) and the teacher's (B, D) less their centre, which says nothing about an image.

    `others` are (N, D) features of the teacher, these among them. Its rows of zeros do not count.
    """
    centre = others.sum(0) / others.any(1).sum().clamp(min=1)
    return (1 - (unit_length(student) * unit_length(teacher - centre)).sum(1)).mean()


def global_relations_loss(student: Tensor, teacher: Tensor, others: Tensor) -> Tensor:
    """Compares their similarities to `others`, as CompRess does (Abbasi Koohpayegani, Tejankar and Pirsiavash 2020)."""
    keys, is_filled = unit_length(others).T, others.any(1)
    return _divergence(*(torch.where(is_filled, unit_length(x) @ keys, -100) for x in (student, teacher)))


def dense_features_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean squared error between (B, M, D) cells."""
    return F.mse_loss(student, teacher)


def dense_relations_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Compares the similarities between each image's (B, M, D) cells, so a rotation of the features costs nothing."""
    return _divergence(*(cells @ cells.mT for cells in map(unit_length, (student, teacher))))
