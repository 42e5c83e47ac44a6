"""Measures of a backbone's features that need no labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.evaluation.knn import knn_predict
from ssl_models.nn.cells import locate_cells, same_place

_SAME_PLACE_DIAGONALS = 0.7


def effective_rank(features: Tensor) -> float:
    """Return exp(entropy) of the singular values of (N, D) features, scaled to unit length (Roy and Vetterli 2007).

    It is 1 when all images have the same feature, and at most min(N, D).
    """
    singular_values = torch.linalg.svdvals(F.normalize(features.double()))
    if not singular_values.sum() > 0:
        return 1.0
    entropy = torch.special.entr(singular_values / singular_values.sum()).sum()
    return float(entropy.exp())


def view_matches(features: Tensor) -> Tensor:
    """Return, for (N, 2, D) features of two views, whether each first view's nearest second view is its image's."""
    image_numbers = torch.arange(len(features))
    return knn_predict(features[:, 0], features[:, 1], image_numbers, k=1) == image_numbers


def dense_matches(first: Tensor, second: Tensor, boxes: Tensor) -> Tensor:
    """Return, for each image, how often a cell's most similar cell in another view lies at the same place.

    Args:
        first: (B, C, H, W) feature maps of one view.
        second: (B, C, H, W) of the other.
        boxes: (2, B, 4) the places of the views in their images.

    Returns:
        (B,) shares of those cells of `first` whose place the other view shows; NaN where there is none.
    """
    first_cells, second_cells = (locate_cells(box, *first.shape[2:]) for box in boxes)
    is_same_place = same_place(first_cells, second_cells, _SAME_PLACE_DIAGONALS)  # (B, N, N)
    similarity = F.normalize(first.flatten(2).to(boxes.dtype)).mT @ F.normalize(second.flatten(2).to(boxes.dtype))
    hits = is_same_place.gather(2, similarity.argmax(2, keepdim=True))
    return hits.sum((1, 2)) / is_same_place.any(2).sum(1)
