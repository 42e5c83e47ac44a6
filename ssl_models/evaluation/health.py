"""Measures of a representation that need no labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.evaluation.knn import knn_predict
from ssl_models.nn.cells import locate_cells, same_place

_MATCH_RATIO = 0.7


def effective_rank(features: Tensor) -> float:
    """exp(entropy) of the singular values of (N, D) unit-length features (Roy and Vetterli 2007).

    It is 1 when all images have the same feature, and at most min(N, D).
    """
    values = torch.linalg.svdvals(F.normalize(features.double()))
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.sum() > 0 else 1.0


def view_matches(features: Tensor) -> Tensor:
    """From (N, 2, D) features of two views, whether each first view's most similar second view is its own image's."""
    own = torch.arange(len(features))
    return knn_predict(features[:, 0], features[:, 1], own, k=1) == own


def dense_matches(first: Tensor, second: Tensor, boxes: Tensor) -> Tensor:
    """For each image, how often a cell's most similar cell in another view lies at the same place.

    Args:
        first: (B, C, H, W) feature maps of one view.
        second: (B, C, H, W) of the other.
        boxes: (2, B, 4).

    Returns:
        (B,) shares of those cells of `first` whose place the other view shows; NaN where there is none.
    """
    first_cells, second_cells = (locate_cells(box, *first.shape[2:]) for box in boxes)
    right = same_place(first_cells, second_cells, _MATCH_RATIO)  # (B, N, N)
    similarity = F.normalize(first.flatten(2).to(boxes.dtype)).mT @ F.normalize(second.flatten(2).to(boxes.dtype))
    hits = right.gather(2, similarity.argmax(2, keepdim=True))
    return hits.sum((1, 2)) / right.any(2).sum(1)
