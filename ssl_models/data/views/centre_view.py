"""The one view without chance, which scoring and embedding use."""

import torch
from torch import Tensor, nn

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.pixels.levels import in_0_to_255
from ssl_models.data.views import geometry
from ssl_models.data.views.standardize import Standardize


class CentreView(nn.Module):
    """Turns a batch into (B, C, S, S) standardised views: each whole image or its centre, as `preprocessing` says."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.standardize = Standardize(preprocessing)

    def forward(self, batch: ImageBatch) -> Tensor:
        crops = geometry.centre_crops(batch.sizes, self.preprocessing)[:, None].to(self.standardize.mean)  # (B, 1, 4)
        flipped = torch.zeros_like(crops[..., 0], dtype=torch.bool)
        canvas = in_0_to_255(batch.canvas(), self.standardize.mean.dtype)
        size = self.preprocessing.image_size
        images = geometry.resized_crops(canvas, crops, flipped, size, self.preprocessing.interpolation)
        return self.standardize(images)
