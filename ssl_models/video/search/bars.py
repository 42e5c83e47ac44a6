"""Finding the bars of one colour that fill a frame beside its picture, as in a letterbox."""

from typing import NamedTuple

from torch import Tensor

_PICTURE_LEVELS = 6
"""A line of the picture differs from the bar's colour by more than this, on average."""
_THINNEST_BAR_SHARE = 0.03
_SMALLEST_PICTURE_SHARE = 0.25
"""Both are shares of the frame's side."""
_SAMPLES_PER_LINE = 64
_CENTRING_TOLERANCE = 2
"""The two bars of a centred picture differ by at most so many lines."""


class Bars(NamedTuple):
    """The thickness of the bar on each side, in pixels."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def cut_from(self, pixels: Tensor) -> Tensor:
        """Return a (3, H, W) frame without these bars."""
        _, height, width = pixels.shape
        return pixels[:, self.top : height - self.bottom, self.left : width - self.right]


def without_bars(pixels: Tensor) -> Tensor:
    """Return a (3, H, W) frame without the lines of one colour that lie on opposite sides of it."""
    return bars_of(pixels).cut_from(pixels)


def bars_of(pixels: Tensor) -> Bars:
    """Return the bars of a (3, H, W) frame."""
    top, bottom = _opposite_bars(pixels.movedim(1, 0))
    left, right = _opposite_bars(Bars(top, bottom).cut_from(pixels).movedim(2, 0))
    return Bars(top, bottom, left, right)


def _opposite_bars(lines: Tensor) -> tuple[int, int]:
    """Return how many of the first and of the last (lines, 3, length) pixels are bars."""
    lines = lines[:, :, :: max(1, lines.shape[2] // _SAMPLES_PER_LINE)].float()
    bar_colour = lines[0].mean(1, keepdim=True)
    is_picture = (lines - bar_colour).abs().mean((1, 2)) > _PICTURE_LEVELS
    if not is_picture.any():
        return 0, 0
    first, last = is_picture.nonzero()[[0, -1], 0].tolist()
    bars = first, len(lines) - 1 - last
    thinner = min(bars)
    if thinner < _THINNEST_BAR_SHARE * len(lines) or len(lines) - 2 * thinner < _SMALLEST_PICTURE_SHARE * len(lines):
        return 0, 0
    if max(bars) - thinner > _CENTRING_TOLERANCE:
        return thinner, thinner  # The rest of the thicker one is a dark part of the picture.
    return bars
