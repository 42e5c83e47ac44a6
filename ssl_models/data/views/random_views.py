"""Random views of a batch of images, made on the device that holds it.

`specs.py` says what may happen to a view, `draws.py` decides what does, and `rendering.py` does it to the pixels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.pretraining import MultiCropConfig
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.views import geometry
from ssl_models.data.views.draws import Draws, SpecTensors, draw_views
from ssl_models.data.views.rendering import render_views
from ssl_models.data.views.specs import ViewSpec, two_views
from ssl_models.data.views.standardize import Standardize

_LEFT_TURN_PROBABILITY = 0.5


class ViewBatch(NamedTuple):
    """The random views of B images."""

    views: list[Tensor]
    """For each group of V views, (V * B, C, S, S): standardised, channels-last, and view-major.

    View-major means that the first view of all B images comes first, so `.chunk(V)` gives one tensor for each view.
    """
    boxes: Tensor
    """(all views, B, 4) x0, y0, x1, y1 in 0..1: where each view's first and last column and row lie in its image.

    A mirrored view has x0 > x1. Where views may be turned, a fifth value is 1 for a view that is transposed.
    """

    def map(self, augment: Callable[[Tensor], Tensor]) -> "ViewBatch":
        """Return the batch with `augment` applied to the (V * B, C, S, S) tensor of each group.

        The boxes stay as they are, so for a method that uses them `augment` must not move the pixels.
        """
        return self._replace(views=[augment(group) for group in self.views])


class RandomViews(nn.Module):
    """Makes several random views of each image of a batch, on the batch's device.

    An image's views follow from its key in the batch alone. They do not depend on the other images, on the number of
    workers or processes, or on torch's generator.

        large = ViewSpec(size=224, area=(0.3, 1.0), blur=0.5)
        small = ViewSpec(size=96, area=(0.05, 0.3))
        views = RandomViews([[large] * 2, [small] * 6], preprocessing).to(device)
        large_views, small_views = views(batch).views  # (2 * B, C, 224, 224) and (6 * B, C, 96, 96)

    An augmentation of your own is a function from a tensor of views to a tensor of views. Its input is standardised,
    so it has a mean of about 0 and a standard deviation of about 1:

        def add_noise(images: Tensor) -> Tensor:
            return images + 0.1 * torch.randn_like(images)

        large_views, small_views = views(batch).map(add_noise).views

    A run seeds torch's generator at each step, so a resumed run repeats such draws. Unlike the views themselves, they
    change with the number of processes.

    Args:
        groups: For each tensor to return, the specs of its views. The views of a group must share one size.
        preprocessing: Gives the mean and standard deviation, the interpolation, and whether the images are in colour.
    """

    area: Tensor
    chances: Tensor
    turning_chances: Tensor
    jitter_strength: Tensor
    blur_sigma: Tensor

    def __init__(self, groups: Sequence[Sequence[ViewSpec]], preprocessing: Preprocessing) -> None:
        super().__init__()
        if any(len({spec.size for spec in group}) != 1 for group in groups):
            raise ValueError("the views of a group must share one size")
        self.groups = [tuple(group) for group in groups]
        self.preprocessing = preprocessing
        self.standardize = Standardize(preprocessing)
        self.prepared_render = self.render

        specs = [spec for group in groups for spec in group]
        self._may_turn = any(spec.vertical_flip or spec.turn for spec in specs)
        chances = [(spec.flip, spec.jitter, spec.greyscale, spec.blur, spec.solarize) for spec in specs]
        turning_chances = [(spec.vertical_flip, spec.turn, _LEFT_TURN_PROBABILITY) for spec in specs]
        self.register_buffer("area", _per_view([spec.area for spec in specs]))
        self.register_buffer("chances", _per_view(chances))
        self.register_buffer("turning_chances", _per_view(turning_chances), persistent=False)
        self.register_buffer("jitter_strength", _per_view([spec.jitter_strength for spec in specs]))
        self.register_buffer("blur_sigma", _per_view([spec.blur_sigma for spec in specs]))

    @torch.no_grad()
    def forward(self, batch: ImageBatch) -> ViewBatch:
        """Return the views of a batch, which a run or `pack_images` gives, and where each lies in its image."""
        draws = self.draw(batch.keys, batch.sizes)
        views = self.prepared_render(batch.canvas(), draws)
        boxes = geometry.crop_boxes(draws.crops, draws.flipped, batch.sizes, draws.orientation)
        return ViewBatch(views, boxes)

    def draw(self, keys: Tensor, sizes: Tensor) -> Draws:
        """Decide the views of images with these (B,) keys and (B, 2) heights and widths."""
        specs = SpecTensors(
            area=self.area,
            chances=self.chances,
            turning_chances=self.turning_chances if self._may_turn else None,
            jitter_strength=self.jitter_strength,
            blur_sigma=self.blur_sigma,
        )
        return draw_views(specs, keys, sizes, self.preprocessing)

    def render(self, canvas: Tensor, draws: Draws) -> list[Tensor]:
        """Apply `draws` to a batch's canvas, and return the views of each group."""
        return render_views(canvas, self.groups, draws, self.preprocessing, self.standardize, self.area.dtype)

    def compile_rendering(self, **options: Any) -> None:
        """Make `forward` use a compiled `render`. The `options` go to `torch.compile`.

        Drawing is a few small operations and stays eager, so that compilation cannot round a crop differently.
        """
        self.prepared_render = torch.compile(self.render, **options)


def multi_crop(config: MultiCropConfig, preprocessing: Preprocessing) -> RandomViews:
    """Return the `RandomViews` of multi-crop training: two large, global views and some small, local ones.

    The global views are those of `two_views`. A local view is like the first of them, with its own size, crop area and
    probability of a blur.

        views = multi_crop(config.views, preprocessing).to(device)
        global_views, local_views = views(batch).views  # (2 * B, C, S, S) and (local_crops * B, C, s, s)

    With `local_crops` of 0 there is no second group, so the list holds only the global views.

    Args:
        config: The sizes, crop areas and probabilities, as the flags give them.
        preprocessing: Gives the mean and standard deviation, the interpolation, and whether the images are in colour.
    """
    global_specs = two_views(config, config.image_size, config.global_crop_area)
    local_spec = replace(
        global_specs[0], size=config.local_size, area=config.local_crop_area, blur=config.blur_probabilities[2]
    )
    groups = [global_specs]
    if config.local_crops > 0:
        groups.append([local_spec] * config.local_crops)
    return RandomViews(groups, preprocessing)


def _per_view(rows: Sequence[Sequence[float]]) -> Tensor:
    """Return a row of numbers for each view as (V, 1, numbers), which broadcasts over a batch."""
    return torch.tensor(rows, dtype=torch.get_default_dtype())[:, None]
