"""From a batch of images, or of identity pairs, to the twins."""

import torch
from torch import Tensor

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.views.geometry import centre_crops
from ssl_models.data.views.random_views import Draws, RandomViews, ViewSpec, two_views
from ssl_models.methods.barlow_twins.config import TwinsConfig


class TwinViews(RandomViews):
    """Two views of each image or, where a batch holds pairs side by side, one of each image of a pair."""

    def __init__(self, config: TwinsConfig, preprocessing: Preprocessing) -> None:
        super().__init__([_specs(config)], preprocessing)
        self._of_pairs, self._augment = config.pairs != "views", config.augment

    def twins(self, batch: ImageBatch) -> Tensor:
        """(2 * B, 3, S, S): the first twins, then the second."""
        return self(batch).views[0]

    def draw(self, keys: Tensor, sizes: Tensor) -> Draws:
        draws = super().draw(keys, sizes)
        if not self._of_pairs:
            return draws
        draws = Draws(*(torch.stack([x[0, 0::2], x[1, 1::2]], dim=1).flatten(0, 1)[None] for x in draws))
        return (
            draws
            if self._augment
            else draws._replace(crops=centre_crops(sizes, self.preprocessing)[None].to(self.area))
        )

    def render(self, canvas: Tensor, draws: Draws) -> list[Tensor]:
        (views,) = super().render(canvas, draws)
        return [torch.cat([views[0::2], views[1::2]]) if self._of_pairs else views]


def _specs(config: TwinsConfig) -> list[ViewSpec]:
    if not config.augment:
        return [ViewSpec(size=config.image_size, area=(1, 1), flip=0, jitter=0, greyscale=0)] * 2
    return two_views(config.augmentation, config.image_size, config.augmentation.crop_area)
