"""Pictures of what a backbone has learned, for a run's report."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.evaluation.pictures import as_grid, feature_colours, tiles
from ssl_models.training.scoring.exhibits import Comparison

IMAGES_SHOWN = 6
_NEIGHBOURS_SHOWN = 5


def nearest_neighbours(pooled: Tensor) -> Tensor:
    """From (N, D) features, return a row for each of the first few: its own index, and then its neighbours'."""
    unit = F.normalize(pooled.float())
    cosines = unit[:IMAGES_SHOWN] @ unit.T
    cosines.fill_diagonal_(torch.inf)
    return cosines.topk(min(1 + _NEIGHBOURS_SHOWN, len(unit))).indices.cpu()


def neighbour_comparison(images: Tensor, columns: int) -> Comparison:
    """Return the picture of (rows * columns, 3, H, W) images in the order that `nearest_neighbours` gives."""
    explanation = (
        "Each row begins with an evaluation image, and goes on with those whose features are most like its own. "
        "Good features find the same kind of thing, and not only the same colours."
    )
    return Comparison("Nearest neighbours", explanation, as_grid(tiles(images), columns))


def feature_map_comparison(images: Tensor, maps: Tensor) -> Comparison:
    """Return the picture of (B, 3, H, W) images above their (B, h, w, D) feature maps."""
    explanation = (
        "Below each image is its feature map, coloured by the first three principal components. Places with similar "
        "features have similar colours, across images too. The colours before and after do not correspond."
    )
    grid = as_grid(torch.cat([tiles(images), tiles(feature_colours(maps))]), len(images))
    return Comparison("The feature map", explanation, grid)
