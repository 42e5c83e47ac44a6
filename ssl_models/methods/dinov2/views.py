"""DINOv2's views: several crops of each image, and the patches that the student does not see."""

from typing import Any

from accelerate import Accelerator

from ssl_models.backbones.adapters import adapt
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.views.random_views import multi_crop
from ssl_models.methods.dinov2.masks import draw_masks
from ssl_models.methods.dinov2.model import Views
from ssl_models.pretraining.setting_up import Setup
from ssl_models.training.machine.compiling import prepare_views


class MaskedViews:
    """Makes the input of `Dinov2` from a batch, on the device."""

    def __init__(self, setup: Setup[Any], accelerator: Accelerator) -> None:
        config = setup.config.views
        self._crops = prepare_views(multi_crop(config, setup.preprocessing), accelerator)
        self._patches_across = config.image_size // adapt(setup.backbone).size_multiple
        self._mask_share = config.mask_share

    def __call__(self, batch: ImageBatch) -> Views:
        return Views(self._crops(batch).views, draw_masks(batch.keys, self._patches_across, self._mask_share))
