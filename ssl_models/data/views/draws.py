"""Draws: what chance decides for each view of each image. They follow from the image's key alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import FIRST_METHOD_DRAW, uniform
from ssl_models.data.views import geometry

_DRAWS_OF_A_VIEW = {"crop": geometry.CROP_DRAWS, "chances": 5, "jitter amounts": 4, "jitter order": 4, "blur sigma": 1}
"""How many of a key's random numbers each view takes, and for what, in their order."""
_FIRST_EXTRA_DRAW = FIRST_METHOD_DRAW // 2
"""Turns and the changes of single channels take their numbers from here on, so that no other view depends on them."""
_TURNING_DRAWS = 3
_SINGLE_CHANNEL_STRENGTH = 0.5
"""How large a single channel's change of gain and offset is, against the one that all channels share."""


class SpecTensors(NamedTuple):
    """The numbers of V `ViewSpec`s on the device. Each tensor is (V, 1, values), and so broadcasts over a batch."""

    area: Tensor
    chances: Tensor
    """The probabilities of a flip, jitter, greyscale, blur and solarization."""
    turning_chances: Tensor | None
    """Those of a vertical flip, of a turn, and that a turn is to the left. None where no view has any."""
    jitter_strength: Tensor
    blur_sigma: Tensor


class Draws(NamedTuple):
    """What chance decided for V views of B images."""

    crops: Tensor
    """(V, B, 4) left, top, width and height, in pixels."""
    flipped: Tensor
    """(V, B) whether the columns are reversed."""
    jitter_amounts: Tensor
    """(V, B, 4) as `colour.jitter` takes them. They are 0 for a view without jitter."""
    jitter_order: Tensor
    """(V, B, 4) the order of the four changes of colour."""
    greyed: Tensor
    """(V, B) whether the view loses its colour."""
    sigma: Tensor
    """(V, B) the blur's standard deviation. It is 0 for a view without blur."""
    solarized: Tensor
    """(V, B) whether the bright values are inverted."""
    orientation: Tensor
    """(V, B, 2) whether the rows are reversed, and whether the view is then transposed. (V, B, 0) if none can be."""
    channel_amounts: Tensor
    """(V, B, 2 * C) each channel's offset, and then each one's gain less 1. (V, B, 0) for data in colour."""


def draw_views(specs: SpecTensors, keys: Tensor, sizes: Tensor, preprocessing: Preprocessing) -> Draws:
    """Decide every view of every image.

    Args:
        specs: What may happen to each of V views.
        keys: (B,) the source of each image's random numbers.
        sizes: (B, 2) each image's height and width.
        preprocessing: Says whether the images are in colour, and how many channels they have.
    """
    counts = list(_DRAWS_OF_A_VIEW.values())
    numbers = _random_numbers(specs, keys, first=0, per_view=sum(counts))
    crop_numbers, chance_numbers, amount_numbers, order_numbers, sigma_numbers = numbers.split(counts, dim=2)

    flipped, jittered, greyed, blurred, solarized = (chance_numbers < specs.chances).unbind(2)
    jitter_amounts = (2 * amount_numbers - 1) * specs.jitter_strength * jittered[..., None]

    if specs.turning_chances is None:
        orientation = chance_numbers[..., :0]
    else:
        turning_numbers = _random_numbers(specs, keys, first=_FIRST_EXTRA_DRAW, per_view=_TURNING_DRAWS)
        upended, turned, is_left = (turning_numbers < specs.turning_chances).unbind(2)
        # A quarter turn is a transposition after a flip: of the columns for a left turn, of the rows for a right one.
        flipped = flipped ^ (turned & is_left)
        upended = upended ^ (turned & ~is_left)
        orientation = torch.stack([upended, turned], dim=2)

    if preprocessing.is_colour:
        channel_amounts = jitter_amounts[..., :0]
    else:
        channel_amounts = _draw_channel_amounts(specs, keys, jitter_amounts, jittered, preprocessing.channels)

    return Draws(
        crops=geometry.random_crops(sizes, specs.area, crop_numbers),
        flipped=flipped,
        jitter_amounts=jitter_amounts,
        jitter_order=order_numbers.argsort(dim=2, stable=True),
        greyed=greyed,
        sigma=torch.lerp(specs.blur_sigma[..., 0], specs.blur_sigma[..., 1], sigma_numbers[..., 0]) * blurred,
        solarized=solarized,
        orientation=orientation,
        channel_amounts=channel_amounts,
    )


def _draw_channel_amounts(
    specs: SpecTensors, keys: Tensor, jitter_amounts: Tensor, jittered: Tensor, channels: int
) -> Tensor:
    """Return (V, B, 2 * C) offsets and gains: the view's brightness and contrast, and a little for each channel."""
    first = _FIRST_EXTRA_DRAW + _TURNING_DRAWS * len(specs.area)
    numbers = _random_numbers(specs, keys, first, per_view=2 * channels)
    deviations = 2 * numbers.unflatten(2, (2, -1)) - 1  # (V, B, 2, C) in -1..1
    strength = _SINGLE_CHANNEL_STRENGTH * specs.jitter_strength[..., :2] * jittered[..., None]
    shared_amounts = jitter_amounts[..., :2, None]
    return (shared_amounts + deviations * strength[..., None]).flatten(2)


def _random_numbers(specs: SpecTensors, keys: Tensor, first: int, per_view: int) -> Tensor:
    """Return (V, B, per_view) uniform numbers, which are each key's draws from number `first` on."""
    views = len(specs.area)
    numbers = uniform(keys, first, views * per_view)
    return numbers.unflatten(1, (views, -1)).transpose(0, 1).to(specs.area.dtype)
