"""CLoVE's monitor, which matches cells between views, and draws the views and the attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.utils import make_grid

from ssl_models.data.loading.loader import Loading
from ssl_models.data.views.random_views import RandomViews, multi_crop
from ssl_models.data.views.specs import two_views
from ssl_models.evaluation.passes import evaluating
from ssl_models.evaluation.pictures import tiles
from ssl_models.methods.clove.model import Clove
from ssl_models.pretraining.monitor import FeatureMonitor
from ssl_models.pretraining.setting_up import Setup

_IMAGES_SHOWN = 8


class CloveMonitor(FeatureMonitor):
    """Scores the student's backbone. It matches cells between two global views without blur or solarization."""

    def __init__(self, model: Clove, setup: Setup[Any], loading: Loading) -> None:
        config = setup.config.views
        global_view, _ = two_views(config, config.image_size, config.global_crop_area)
        sharp_view = replace(global_view, blur=0.0)
        view_pair = RandomViews([[sharp_view, sharp_view]], setup.preprocessing)
        super().__init__(model.backbone, setup, loading, dense_views=view_pair)
        self._model = model
        self._training_views = multi_crop(config, setup.preprocessing).to(loading.device)

    def pictures(self) -> dict[str, Tensor]:
        """Return (3, H, W) pictures in 0..1, each with one column for each of a few images.

        "views" has a row for each view. "attention/global" and "attention/local" show a view, below it the same view
        lit where its middle cell attends, and below that the whole matrix, in which row i is the attention of cell i.
        """
        batch = self.examples(_IMAGES_SHOWN)
        if batch is None:
            return {}
        columns = len(batch)
        groups = self._training_views(batch).views
        tiles_by_group = [tiles(self._training_views.standardize.undo(group)) for group in groups]
        pictures = {"views": make_grid(torch.cat(tiles_by_group), nrow=columns, pad_value=1)}
        for name, group, view_tiles in zip(("global", "local"), groups, tiles_by_group, strict=False):
            pictures[f"attention/{name}"] = self._draw_attention(group[:columns], view_tiles[:columns])
        return pictures

    def _draw_attention(self, views: Tensor, view_tiles: Tensor) -> Tensor:
        with evaluating(self._model):
            attention = self._model.attention(views).float()
        side = round(attention.shape[1] ** 0.5)
        middle_cell = side // 2 * side + side // 2
        of_middle_cell = attention[:, middle_cell].unflatten(1, (side, side))
        rows = [view_tiles, view_tiles * _heat_tiles(of_middle_cell), _heat_tiles(attention)]
        return make_grid(torch.cat(rows).nan_to_num(), nrow=len(views), pad_value=1)


def _heat_tiles(values: Tensor) -> Tensor:
    """Return (B, H, W) values as grey tiles, in which each image's largest value is white."""
    brightness = values / values.amax((1, 2), keepdim=True)
    return tiles(brightness[:, None].expand(-1, 3, -1, -1))
