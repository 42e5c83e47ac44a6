"""Views of a batch of images, made on the device that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import FIRST_OWN_DRAW, uniform
from ssl_models.core.settings.pretraining import MultiCropConfig, ViewChangesConfig
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.pixels.levels import in_0_to_255
from ssl_models.data.views import colour, geometry

_DRAWS = (geometry.CROP_DRAWS, 5, 4, 4, 1)  # crop, five chances, jitter amounts, jitter order, blur sigma
_FIRST_LATER_DRAW = FIRST_OWN_DRAW // 2
_CHANNELS_OWN_CHANGE = 0.5
"""A channel's own change of gain and offset, against the one that all channels share."""


@dataclass(frozen=True, kw_only=True)
class ViewSpec:
    """One random view: a resized crop, then each change with its probability, in this order."""

    size: int
    area: tuple[float, float]
    flip: float = 0.5
    jitter: float = 0.8
    greyscale: float = 0.2
    blur: float = 0.0
    solarize: float = 0.0
    jitter_strength: tuple[float, float, float, float] = (0.4, 0.4, 0.2, 0.1)
    """The largest change of brightness, contrast, saturation and hue. Data without colour gets an offset of up to the
    first, in standard deviations, and a gain of up to the second, and neither grey nor solarization."""
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    vertical_flip: float = 0.0
    turn: float = 0.0
    """A quarter turn to either side. This and the vertical flip follow the crop."""


def two_views(changes: ViewChangesConfig, size: int, area: tuple[float, float]) -> list[ViewSpec]:
    """BYOL's pair (Grill et al. 2020), which differ in their blur and solarization."""
    first = ViewSpec(
        size=size,
        area=area,
        flip=changes.flip_probability,
        vertical_flip=changes.vertical_flip_probability,
        turn=changes.turn_probability,
        jitter=changes.jitter_probability,
        greyscale=changes.greyscale_probability,
        blur=changes.blur_probabilities[0],
    )
    return [first, replace(first, blur=changes.blur_probabilities[1], solarize=changes.solarize_probability)]


class Draws(NamedTuple):
    """What chance decided for V views of B images. Each tensor starts with (V, B)."""

    crops: Tensor
    flipped: Tensor
    jitter_amounts: Tensor
    jitter_order: Tensor
    greyed: Tensor
    sigma: Tensor
    solarized: Tensor
    orientation: Tensor
    """Whether the rows are reversed, and whether the view is then transposed. Empty where no view can be either."""
    channel_amounts: Tensor
    """Each channel's offset, and then each one's gain less 1. Empty for colour."""


class ViewBatch(NamedTuple):
    views: list[Tensor]
    """For each group of V views, (V * B, channels, S, S): view-major, standardised, channels-last."""
    boxes: Tensor
    """(all views, B, 4), or 5 where views may be turned; see `crop_boxes`."""


class Standardize(nn.Module):
    """From values in 0..255 to a network's channels-last input."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self._is_colour = preprocessing.is_colour
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def undo(self, images: Tensor) -> Tensor:
        """RGB in 0..1, for display. Without colour, each of the three is the mean of a third of the channels."""
        if self._is_colour:
            return ((images * self.std + self.mean) / 255).clamp(0, 1)
        pixels = images.movedim(-3, -1).flatten(0, -2).cpu()  # Apple's GPU pools only sizes that divide.
        thirds = nn.functional.adaptive_avg_pool1d(pixels, 3).to(images.device)
        return (0.5 + thirds.view(*images.shape[:-3], *images.shape[-2:], 3).movedim(-1, -3) / 5).clamp(0, 1)


class RandomViews(nn.Module):
    """Several random views of each image, decided by the image's key alone.

    Drawing is a few small operations and stays eager, so compilation cannot round a crop differently.
    `render` does the work on pixels, and is the part to compile.

    Args:
        groups: Views that share a size and are returned as one tensor.
        preprocessing: Gives the mean and standard deviation.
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
        self.groups, self.preprocessing = [tuple(group) for group in groups], preprocessing
        self.standardize = Standardize(preprocessing)
        self.prepared_render = self.render
        specs = [spec for group in groups for spec in group]
        self._turns = any(spec.vertical_flip or spec.turn for spec in specs)
        for name, rows in {
            "area": [spec.area for spec in specs],
            "chances": [(spec.flip, spec.jitter, spec.greyscale, spec.blur, spec.solarize) for spec in specs],
            "turning_chances": [(spec.vertical_flip, spec.turn, 0.5) for spec in specs],
            "jitter_strength": [spec.jitter_strength for spec in specs],
            "blur_sigma": [spec.blur_sigma for spec in specs],
        }.items():
            self.register_buffer(
                name, torch.tensor(rows, dtype=torch.get_default_dtype())[:, None], name != "turning_chances"
            )

    def compile_rendering(self, **options: Any) -> None:
        """Compiles `prepared_render`, which is otherwise `render`. `options` go to `torch.compile`."""
        self.prepared_render = torch.compile(self.render, **options)

    @torch.no_grad()
    def forward(self, batch: ImageBatch) -> ViewBatch:
        draws = self.draw(batch.keys, batch.sizes)
        views = self.prepared_render(batch.canvas(), draws)
        return ViewBatch(views, geometry.crop_boxes(draws.crops, draws.flipped, batch.sizes, draws.orientation))

    def draw(self, keys: Tensor, sizes: Tensor) -> Draws:
        """From (B,) keys and (B, 2) heights and widths."""
        numbers = uniform(keys, 0, len(self.area) * sum(_DRAWS)).unflatten(1, (len(self.area), -1)).transpose(0, 1)
        crop, chance, amount, order, sigma = numbers.to(self.area.dtype).split(list(_DRAWS), dim=2)
        flipped, jittered, greyed, blurred, solarized = (chance < self.chances).unbind(2)
        amounts = (2 * amount - 1) * self.jitter_strength * jittered[..., None]
        orientation, channel_amounts = chance[..., :0], amounts[..., :0]
        if self._turns:
            upended, turned, is_left = (self._later_draws(keys, 0, 3) < self.turning_chances).unbind(2)
            # A quarter turn is a flip and a transposition.
            flipped, orientation = flipped ^ (turned & is_left), torch.stack([upended ^ (turned & ~is_left), turned], 2)
        if not self.preprocessing.is_colour:
            own = 2 * self._later_draws(keys, 3, 2 * self.preprocessing.channels).unflatten(2, (2, -1)) - 1
            strength = _CHANNELS_OWN_CHANGE * self.jitter_strength[..., :2] * jittered[..., None]
            channel_amounts = (amounts[..., :2, None] + own * strength[..., None]).flatten(2)
        return Draws(
            crops=geometry.random_crops(sizes, self.area, crop),
            flipped=flipped,
            jitter_amounts=amounts,
            jitter_order=order.argsort(dim=2, stable=True),
            greyed=greyed,
            sigma=torch.lerp(self.blur_sigma[..., 0], self.blur_sigma[..., 1], sigma[..., 0]) * blurred,
            solarized=solarized,
            orientation=orientation,
            channel_amounts=channel_amounts,
        )

    def _later_draws(self, keys: Tensor, skipped: int, count: int) -> Tensor:
        """(V, B, count). They lie apart, so that the views of photos do not depend on them."""
        numbers = uniform(keys, _FIRST_LATER_DRAW + skipped * len(self.area), count * len(self.area))
        return numbers.unflatten(1, (len(self.area), -1)).transpose(0, 1).to(self.area.dtype)

    def render(self, canvas: Tensor, draws: Draws) -> list[Tensor]:
        """Apply `draws` to a batch's canvas."""
        canvas = in_0_to_255(canvas, _product_dtype(canvas, self.area.dtype))
        views, first = [], 0
        for group in self.groups:
            views.append(self._render_group(canvas, group, Draws(*(d[first : first + len(group)] for d in draws))))
            first += len(group)
        return views

    def _render_group(self, canvas: Tensor, group: Sequence[ViewSpec], draws: Draws) -> Tensor:
        crops, kernel = draws.crops.transpose(0, 1), self.preprocessing.interpolation
        images = geometry.resized_crops(canvas, crops, draws.flipped.T, group[0].size, kernel)
        images = images.to(self.area.dtype, memory_format=torch.contiguous_format)
        if self._turns:
            images = geometry.reoriented(images, draws.orientation.flatten(0, 1))
        is_colour, is_jittered = self.preprocessing.is_colour, any(spec.jitter for spec in group)
        if is_colour and is_jittered:
            images = colour.jitter(images, draws.jitter_amounts.flatten(0, 1), draws.jitter_order.flatten(0, 1))
        if is_colour and any(spec.greyscale for spec in group):
            images = colour.greyscale(images, draws.greyed.flatten())
        if any(spec.blur for spec in group):
            images = geometry.blur(images.to(canvas.dtype), draws.sigma.flatten()).to(images.dtype)
        if is_colour and any(spec.solarize for spec in group):
            images = colour.solarize(images, draws.solarized.flatten())
        images = self.standardize(images)
        if is_jittered and not is_colour:
            images = colour.gain_and_offset(images, draws.channel_amounts.flatten(0, 1))
        return images


def multi_crop(config: MultiCropConfig, preprocessing: Preprocessing) -> RandomViews:
    """Two global views as one group and, if there are any, the local views as a second."""
    large = two_views(config, config.image_size, config.global_crop_area)
    local = replace(large[0], size=config.local_size, area=config.local_crop_area, blur=config.blur_probabilities[2])
    groups = [large, [local] * config.local_crops]
    return RandomViews([group for group in groups if group], preprocessing)


class CentreView(nn.Module):
    """The one view that evaluation uses: (B, channels, S, S)."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.standardize = Standardize(preprocessing)

    def forward(self, batch: ImageBatch) -> Tensor:
        crops = geometry.centre_crops(batch.sizes, self.preprocessing)[:, None].to(self.standardize.mean)
        unflipped = torch.zeros_like(crops[..., 0], dtype=torch.bool)
        canvas = in_0_to_255(batch.canvas(), self.standardize.mean.dtype)
        size, kernel = self.preprocessing.image_size, self.preprocessing.interpolation
        return self.standardize(geometry.resized_crops(canvas, crops, unflipped, size, kernel))


def _product_dtype(canvas: Tensor, dtype: torch.dtype) -> torch.dtype:
    # float16 resolves an eighth of a grey level and uses the tensor cores; bfloat16 resolves only whole levels.
    return torch.float16 if canvas.is_cuda and (canvas.dtype, dtype) == (torch.uint8, torch.float32) else dtype
