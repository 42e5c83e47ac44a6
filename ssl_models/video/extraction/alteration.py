"""Altered copies of a video, which give training its pairs without any labels."""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.randomness import Purpose, hash_keys, uniform
from ssl_models.data.views import colour
from ssl_models.video.extraction.crops import centre_crop

_MIN_SECONDS = 3.0
_MAX_SECONDS = 120.0
_BORDER_PROBABILITY = 0.3
_JITTER_STRENGTHS = (0.3, 0.3, 0.4, 0.05)
"""For brightness, contrast, saturation and hue."""


class Alteration:
    """A span, a speed, a crop, a flip, other colours and perhaps borders, all decided by the copy's id.

    Args:
        name: The copy's id.
        duration: The seconds of the original.
    """

    def __init__(self, name: str, duration: float) -> None:
        key = hash_keys(Purpose.VIEWS, zlib.crc32(name.encode(errors="surrogateescape")))
        geometry_draws, jitter_draws, order_draws = uniform(torch.from_numpy(key), 0, 18)[0].split([10, 4, 4])
        span, start, speed, side, top, left, flip, border, thickness, all_round = geometry_draws.tolist()

        seconds = min(max((0.4 + 0.6 * span) * duration, _MIN_SECONDS), duration, _MAX_SECONDS)
        self._next_time = start * (duration - seconds)
        self._end_time = self._next_time + seconds
        self._speed = 2 ** (speed - 0.5)
        self.frame_count = 0

        self._crop_share = 0.6 + 0.4 * side
        self._crop_top = top
        self._crop_left = left
        self._is_flipped = flip < 0.5
        self._border_share = 0.05 + 0.15 * thickness if border < _BORDER_PROBABILITY else 0
        self._has_border_all_round = all_round < 0.5
        self._jitter_amounts = ((2 * jitter_draws - 1) * jitter_draws.new_tensor(_JITTER_STRENGTHS))[None]
        self._jitter_order = order_draws.argsort()[None]

    def takes(self, time: float) -> bool:
        """Return whether the original's frame at `time` is the copy's next, and count it if so.

        Call it for each frame in turn. The copy takes one for each second at its speed, and at least one in all.
        """
        if time < self._next_time or (time > self._end_time and self.frame_count):
            return False
        skipped_steps = (time - self._next_time) // self._speed
        self._next_time += self._speed * (1 + skipped_steps)
        self.frame_count += 1
        return True

    def __call__(self, pixels: Tensor, size: int) -> Tensor:
        """Return the altered (3, size, size) uint8 view of a (3, H, W) frame."""
        view = centre_crop(self._crop(pixels), size)[None].float()
        if self._is_flipped:
            view = view.flip(3)
        view = colour.jitter(view, self._jitter_amounts, self._jitter_order)
        return self._add_border(view, size)[0].round().to(torch.uint8)

    def _crop(self, pixels: Tensor) -> Tensor:
        _, full_height, full_width = pixels.shape
        height = max(1, round(self._crop_share * full_height))
        width = max(1, round(self._crop_share * full_width))
        top = int(self._crop_top * (full_height - height))
        left = int(self._crop_left * (full_width - width))
        return pixels[:, top : top + height, left : left + width]

    def _add_border(self, view: Tensor, size: int) -> Tensor:
        """Shrink a (1, 3, size, size) view into a black frame, or cover its top and bottom with black bars."""
        bar = round(self._border_share * size)
        if not bar:
            return view
        if self._has_border_all_round:
            return F.pad(F.interpolate(view, size - 2 * bar, mode="bilinear", antialias=True), (bar,) * 4)
        return F.pad(view[:, :, bar:-bar], (0, 0, bar, bar))
