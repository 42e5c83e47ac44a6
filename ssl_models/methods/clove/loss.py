"""CLoVE's ranking loss, with all pairs of views in one batched computation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_models.nn.cells import Cells, locate_cells, same_place

NEGATIVES = 9


def clove_loss(
    students: Sequence[Tensor],
    teacher: Tensor,
    boxes: Tensor,
    positive_ratio: float = 0.7,
    positive_weight: float = 2.0,
    margin: float = 100.0,
) -> dict[str, Tensor]:
    """Pull each student cell to the teacher cells at its place, and push it from the most similar others.

    A term pairs one student view with a teacher view other than itself. For one image it is
    max(0, positive_weight * P - N + margin), where distances are -2 * cosine.

    Args:
        students: One (views * B, D, H, W) map for each crop size, view-major, of unit length over D.
            The first holds the views that the teacher saw.
        teacher: (views * B, D, H, W), likewise.
        boxes: (V, B, 4) for all V student views in order; see `locate_cells`.
        positive_ratio: Cells match when their centres are closer than this many cell diagonals.
        positive_weight: Weight of P.
        margin: Offset inside the hinge.

    Returns:
        Scalar means over terms and images, in at least float32: "loss", P as "positive_distance",
        N as "negative_distance", and the share of cell pairs that match as "positive_share".
    """
    images = boxes.shape[1]
    dtype = torch.promote_types(teacher.dtype, torch.float32)
    view_counts = [len(maps) // images for maps in students]
    with torch.autocast(teacher.device.type, enabled=False):
        boxes_by_group = boxes.to(dtype).split(view_counts)
        groups = [_flatten(maps.to(dtype), box) for maps, box in zip(students, boxes_by_group, strict=True)]
        student = _join(groups)
        target = _flatten(teacher.to(dtype), boxes_by_group[0])

        # Both are (B, student cells, teacher views, teacher cells).
        by_teacher_view = (len(teacher) // images, -1)
        distance = (-2 * student.embeddings @ target.embeddings.mT).unflatten(2, by_teacher_view)
        is_positive = same_place(student.places, target.places, positive_ratio).unflatten(2, by_teacher_view)
        negative, has_negatives = _hard_negatives(distance, is_positive)

        # Five figures for each student cell are stacked, so that few kernels reduce them all.
        by_cell = torch.stack(
            [
                (distance * is_positive).sum(3),
                is_positive.sum(3),
                is_positive.to(dtype).mean(3),
                negative,
                has_negatives,
            ]
        )
        by_group = by_cell.split([group.embeddings.shape[1] for group in groups], dim=2)
        by_view = [part.unflatten(2, (views, -1)) for part, views in zip(by_group, view_counts, strict=True)]

        # Each of these is (B, student views, teacher views).
        sums = torch.cat([part.sum(3) for part in by_view], dim=2)
        positive_sum, positive_pairs, _, negative_sum, cells_with_negatives = sums
        positive_share = torch.cat([part[2].mean(2) for part in by_view], dim=1)
        positive_distance = positive_sum / (positive_pairs + 1e-6)
        negative_distance = negative_sum / cells_with_negatives.clamp(min=1)

        terms = {
            "loss": (positive_weight * positive_distance - negative_distance + margin).clamp(min=0),
            "positive_distance": positive_distance.detach(),
            "negative_distance": negative_distance.detach(),
            "positive_share": positive_share.detach(),
        }
        term_weights = 1 - torch.eye(*positive_share.shape[1:], dtype=dtype, device=teacher.device)
        return {name: (values.mean(0) * term_weights).sum() / term_weights.sum() for name, values in terms.items()}


class _EmbeddedCells(NamedTuple):
    """The cells of some views of each image."""

    embeddings: Tensor
    """(B, N, D)."""

    places: Cells
    """Where each lies in its image."""


def _flatten(maps: Tensor, boxes: Tensor) -> _EmbeddedCells:
    """Return the views * H * W cells of each image, from (views * B, D, H, W) maps and their (views, B, 4) boxes."""
    embeddings = maps.unflatten(0, boxes.shape[:2]).permute(1, 0, 3, 4, 2).flatten(1, 3)
    places = locate_cells(boxes.transpose(0, 1), *maps.shape[2:])
    return _EmbeddedCells(embeddings, Cells(*(values.flatten(1) for values in places)))


def _join(groups: Sequence[_EmbeddedCells]) -> _EmbeddedCells:
    embeddings = torch.cat([group.embeddings for group in groups], dim=1)
    fields_of_places = zip(*(group.places for group in groups), strict=True)
    return _EmbeddedCells(embeddings, Cells(*(torch.cat(parts, dim=1) for parts in fields_of_places)))


def _hard_negatives(distance: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return each student cell's mean distance to its 2nd to 10th nearest non-matching cells, and whether it has any.

    The nearest is skipped as a likely false negative. A small map averages those that exist.
    """
    candidates = distance.masked_fill(positive, torch.inf)
    nearest = candidates.topk(min(NEGATIVES + 1, distance.shape[-1]), largest=False).values[..., 1:]
    exists = nearest != torch.inf
    count = exists.sum(-1)
    return nearest.where(exists, 0).sum(-1) / count.clamp(min=1), count > 0
