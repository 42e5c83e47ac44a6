"""Specs: what may happen to each random view of an image, and how likely it is."""

from dataclasses import dataclass, replace

from ssl_models.core.settings.pretraining import ViewChangesConfig


@dataclass(frozen=True, kw_only=True)
class ViewSpec:
    """The recipe for one random view of an image. `RandomViews` carries it out.

    A view is a resized crop, which is then flipped or turned, colour-jittered, made grey, blurred and solarized, in
    that order. Each of those changes has its own probability, and 0 switches it off. For example, a crop that is only
    ever mirrored:

        ViewSpec(size=224, area=(0.2, 1.0), jitter=0, greyscale=0)

    `dataclasses.replace(spec, blur=0.5)` gives a changed copy.
    """

    size: int
    """The side of the square view, in pixels."""
    area: tuple[float, float]
    """The smallest and largest share of the image's area in the crop. Its aspect lies between 3:4 and 4:3."""
    flip: float = 0.5
    """The probability that the view is mirrored left to right."""
    jitter: float = 0.8
    """The probability that its colours change, by up to `jitter_strength`."""
    greyscale: float = 0.2
    """The probability that it loses its colour. It has no effect on data without colour."""
    blur: float = 0.0
    """The probability of a Gaussian blur."""
    solarize: float = 0.0
    """The probability that its bright values are inverted. It has no effect on data without colour."""
    jitter_strength: tuple[float, float, float, float] = (0.4, 0.4, 0.2, 0.1)
    """The largest change of brightness, contrast, saturation and hue, as torchvision's `ColorJitter` takes them.

    Data without colour get an offset of up to the first, in standard deviations, and a gain of up to the second.
    """
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    """The smallest and largest standard deviation of the blur, in pixels of the view."""
    vertical_flip: float = 0.0
    """The probability that the view is mirrored top to bottom."""
    turn: float = 0.0
    """The probability of a quarter turn, to either side."""


def two_views(changes: ViewChangesConfig, size: int, area: tuple[float, float]) -> list[ViewSpec]:
    """Return the specs of BYOL's two views (Grill et al. 2020), which differ only in their blur and solarization.

    They make one group for `RandomViews`:

        pair = two_views(config.views, size=224, area=(0.08, 1.0))
        views = RandomViews([pair], preprocessing)
        first, second = views(batch).views[0].chunk(2)

    Args:
        changes: The probability of each change, as the flags give them. The two views take the first two
            `blur_probabilities`, and only the second view is ever solarized.
        size: The side of both views, in pixels.
        area: The smallest and largest share of the image's area in a crop.
    """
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
    second = replace(first, blur=changes.blur_probabilities[1], solarize=changes.solarize_probability)
    return [first, second]
