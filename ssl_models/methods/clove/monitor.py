"""CLoVE's monitor, which matches cells between views, and draws the views and the attention."""

import torch
from torch import Tensor
from torchvision.utils import make_grid

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.loader import Loading
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.views.random_views import RandomViews, multi_crop
from ssl_models.evaluation.passes import evaluating
from ssl_models.evaluation.pictures import tiles
from ssl_models.methods.clove.build import view_pair
from ssl_models.methods.clove.config import CloveConfig
from ssl_models.methods.clove.model import Clove
from ssl_models.pretraining.monitor import FeatureMonitor


class CloveMonitor(FeatureMonitor):
    def __init__(
        self, model: Clove, data: TrainingData, config: CloveConfig, preprocessing: Preprocessing, loading: Loading
    ) -> None:
        super().__init__(
            model.backbone, data, config.monitor, preprocessing, loading, view_pair(config.views, preprocessing)
        )
        self._model, self._views = model, multi_crop(config.views, preprocessing).to(loading.device)

    def pictures(self) -> dict[str, Tensor]:
        return draw_pictures(self._model, self._views, self.examples(8))


def draw_pictures(model: Clove, views: RandomViews, batch: ImageBatch | None) -> dict[str, Tensor]:
    """(3, H, W) pictures in 0..1, each with one column for each image of `batch`.

    "views" has a row for each view. "attention/global" and "attention/local" show a view, below it the same view
    lit where its middle cell attends, and below that the whole matrix, in which row i is the attention of cell i.
    """
    if batch is None:
        return {}
    groups = views(batch).views
    shown = [tiles(views.standardize.undo(group)) for group in groups]
    pictures = {"views": make_grid(torch.cat(shown), nrow=len(batch), pad_value=1)}
    for name, group, views_shown in zip(("global", "local"), groups, shown, strict=False):
        with evaluating(model):
            attention = model.attention(group[: len(batch)]).float()
        side = round(attention.shape[1] ** 0.5)
        middle = attention[:, side // 2 * (side + 1)].unflatten(1, (side, side))
        first = views_shown[: len(batch)]
        rows = [first, first * _heat(middle), _heat(attention)]
        pictures[f"attention/{name}"] = make_grid(torch.cat(rows).nan_to_num(), nrow=len(batch), pad_value=1)
    return pictures


def _heat(values: Tensor) -> Tensor:
    """(B, H, W) -> grey tiles in which each image's largest value is white."""
    return tiles((values / values.amax((1, 2), keepdim=True))[:, None].expand(-1, 3, -1, -1))
