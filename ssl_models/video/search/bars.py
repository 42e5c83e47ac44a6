"""The bars of one colour that fill a frame beside its picture."""

from typing import NamedTuple

from torch import Tensor

_LEVELS = 6
"""By which a line of the picture differs from a bar, on average."""
_THINNEST = 0.03
_LEAST_LEFT = 0.25
"""Shares of the frame's side."""


class Bars(NamedTuple):
    """Their thicknesses in pixels."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def cut_from(self, pixels: Tensor) -> Tensor:
        _, height, width = pixels.shape
        return pixels[:, self.top : height - self.bottom, self.left : width - self.right]


def without_bars(pixels: Tensor) -> Tensor:
    """(3, H, W) less the lines of one colour that lie on both sides of it."""
    return bars_of(pixels).cut_from(pixels)


def bars_of(pixels: Tensor) -> Bars:
    """For (3, H, W)."""
    top, bottom = _pair_of_bars(pixels, 1)
    return Bars(top, bottom, *_pair_of_bars(Bars(top, bottom).cut_from(pixels), 2))


def _pair_of_bars(pixels: Tensor, axis: int) -> tuple[int, int]:
    """A centred picture's bars differ by two lines at most. Any more on one side are a dark part of the picture."""
    lines = pixels.movedim(axis, 0)[:, :, :: max(1, pixels.shape[3 - axis] // 64)].float()
    is_picture = (lines - lines[0].mean(1, keepdim=True)).abs().mean((1, 2)) > _LEVELS
    if not is_picture.any():
        return 0, 0
    first, last = is_picture.nonzero()[[0, -1], 0].tolist()
    bars = first, len(lines) - 1 - last
    thinner = min(bars)
    if thinner < _THINNEST * len(lines) or len(lines) - 2 * thinner < _LEAST_LEFT * len(lines):
        return 0, 0
    return bars if max(bars) - thinner <= 2 else (thinner, thinner)
