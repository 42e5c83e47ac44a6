"""Distillation's losses. Each is 0 when the student gives the teacher's features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.nn.precision import unit_length

TEMPERATURE = 0.07

_NO_SIMILARITY = -100
"""Stands for the similarity to an unfilled row. It gets no probability."""


def global_features_loss(student: Tensor, teacher: Tensor, others: Tensor) -> Tensor:
    """Return the mean of 1 - cosine. The teacher's centre says nothing about an image, and is removed first.

    Args:
        student: (B, D).
        teacher: (B, D).
        others: (N, D) features of the teacher, these among them. Its rows of zeros do not count.
    """
    centre = others.sum(0) / others.any(1).sum().clamp(min=1)
    cosines = (unit_length(student) * unit_length(teacher - centre)).sum(1)
    return (1 - cosines).mean()


def global_relations_loss(student: Tensor, teacher: Tensor, others: Tensor) -> Tensor:
    """Compare their similarities to `others`, as CompRess does (Abbasi Koohpayegani, Tejankar and Pirsiavash 2020).

    The arguments are those of `global_features_loss`.
    """
    keys = unit_length(others).T
    is_filled = others.any(1)

    def similarities(features: Tensor) -> Tensor:
        return torch.where(is_filled, unit_length(features) @ keys, _NO_SIMILARITY)

    return _divergence(similarities(student), similarities(teacher))


def dense_features_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean squared error between (B, M, D) cells."""
    return F.mse_loss(student, teacher)


def dense_relations_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Compare the similarities between each image's (B, M, D) cells, so a rotation of the features costs nothing."""

    def similarities(cells: Tensor) -> Tensor:
        directions = unit_length(cells)
        return directions @ directions.mT

    return _divergence(similarities(student), similarities(teacher))


def _divergence(student_similarities: Tensor, teacher_similarities: Tensor) -> Tensor:
    """Return the mean over rows of KL(teacher || student), between the softmaxes of their similarities."""
    log_student = F.log_softmax(student_similarities / TEMPERATURE, dim=-1)
    log_teacher = F.log_softmax(teacher_similarities / TEMPERATURE, dim=-1)
    return (log_teacher.exp() * (log_teacher - log_student)).sum(-1).mean()


def class_loss(student: Tensor, teacher: Tensor, is_multi_label: bool) -> Tensor:
    """Return the mean KL(teacher || student) between the probabilities of (B, K) logits (Hinton et al. 2015)."""
    if is_multi_label:  # Each class is then a choice of its own, between present and absent.
        student, teacher = (torch.stack([logits, torch.zeros_like(logits)], 2) for logits in (student, teacher))
    log_teacher = teacher.log_softmax(-1)
    return (log_teacher.exp() * (log_teacher - student.log_softmax(-1))).sum() / len(student)
