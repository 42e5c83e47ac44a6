"""Views that start small and grow during a run, which spends less work on the early steps (Bordes et al. 2023)."""

import logging

import torch

from ssl_models.config.pretraining import GrowthConfig
from ssl_models.data.views import RandomViews
from ssl_models.errors import UserError
from ssl_models.nn.backbones import BackboneSpec

log = logging.getLogger(__name__)


class Growth:
    """Sets the side of the first group of `views`. It depends on the step alone, so a run resumes exactly."""

    def __init__(self, config: GrowthConfig, views: RandomViews, backbone: BackboneSpec) -> None:
        self._views, full = views, views.groups[0][0].size
        self._sides = [full]
        if config.grow_from is None:
            return
        if backbone.image_size is not None:
            raise UserError(f"--grow-from needs a backbone that takes any size, and {backbone.name} is built for one.")
        if config.grow_from >= full:
            raise UserError(f"--grow-from is {config.grow_from}; it must be below --image-size, {full}.")
        unit = 32 if min(config.grow_from, full - config.grow_from) >= 64 else 4 if full >= 16 else 1
        middle = round((config.grow_from + full) / 2 / unit) * unit
        self._sides = [config.grow_from, min(max(middle, config.grow_from), full), full]
        # One graph for each size is faster than one for any size, and only that can be a CUDA graph.
        torch._dynamo.config.automatic_dynamic_shapes = False
        log.info(f"The views have {', '.join(map(str, self._sides))} pixels, each for a third of the run.")

    def begin_step(self, step: int, total_steps: int) -> None:
        """The very first step has the full size, so a batch that does not fit shows at once."""
        self._views.resize(self._sides[step * len(self._sides) // total_steps if step else -1])
