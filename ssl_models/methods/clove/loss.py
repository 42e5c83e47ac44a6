"""CLoVE's ranking loss, with all pairs of views in one batched computation."""

from collections.abc import Sequence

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
        group_boxes = boxes.to(dtype).split(view_counts)
        groups = [_flatten(maps.to(dtype), box) for maps, box in zip(students, group_boxes, strict=True)]
        student = torch.cat([embeddings for embeddings, _ in groups], dim=1)  # (B, N, D): the cells of all views
        student_cells = Cells(*(torch.cat(parts, dim=1) for parts in zip(*(cells for _, cells in groups), strict=True)))
        target, target_cells = _flatten(teacher.to(dtype), group_boxes[0])

        by_view = (len(teacher) // images, -1)
        distance = (-2 * student @ target.mT).unflatten(2, by_view)  # (B, N, teacher views, teacher cells)
        positive = same_place(student_cells, target_cells, positive_ratio).unflatten(2, by_view)
        negative, has_negatives = _hard_negatives(distance, positive)
        per_cell = torch.stack(
            [(distance * positive).sum(3), positive.sum(3), positive.to(dtype).mean(3), negative, has_negatives]
        )

        parts = per_cell.split([embeddings.shape[1] for embeddings, _ in groups], dim=2)
        by_term = [part.unflatten(2, (views, -1)) for part, views in zip(parts, view_counts, strict=True)]
        positive_sum, pairs, _, negative_sum, cells = torch.cat([part.sum(3) for part in by_term], dim=2)
        share = torch.cat([part[2].mean(2) for part in by_term], dim=1)  # like the sums, (B, V, teacher views)
        positive_distance = positive_sum / (pairs + 1e-6)
        negative_distance = negative_sum / cells.clamp(min=1)

        is_term = 1 - torch.eye(*share.shape[1:], dtype=dtype, device=share.device)
        values = {
            "loss": (positive_weight * positive_distance - negative_distance + margin).clamp(min=0),
            "positive_distance": positive_distance.detach(),
            "negative_distance": negative_distance.detach(),
            "positive_share": share.detach(),
        }
        return {name: (value.mean(0) * is_term).sum() / is_term.sum() for name, value in values.items()}


def _flatten(maps: Tensor, boxes: Tensor) -> tuple[Tensor, Cells]:
    """(views * B, D, H, W) -> (B, views * H * W, D), with the cells' places in the same order."""
    embeddings = maps.unflatten(0, boxes.shape[:2]).permute(1, 0, 3, 4, 2).flatten(1, 3)
    cells = locate_cells(boxes.transpose(0, 1), *maps.shape[2:])
    return embeddings, Cells(*(values.flatten(1) for values in cells))


def _hard_negatives(distance: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """For each student cell, the mean distance of its 2nd to 10th nearest non-matching cells, and if it has any.

    The nearest is skipped as a likely false negative. A small map averages those that exist.
    """
    candidates = distance.masked_fill(positive, torch.inf)
    nearest = candidates.topk(min(NEGATIVES + 1, distance.shape[-1]), largest=False).values[..., 1:]
    exists = nearest != torch.inf
    count = exists.sum(-1)
    return nearest.where(exists, 0).sum(-1) / count.clamp(min=1), count > 0
