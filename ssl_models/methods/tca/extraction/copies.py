"""Altered copies of a video, as people make when they post it again. They give pairs where there are no labels."""

import zlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.data import colour
from ssl_models.data.randomness import Purpose, hash_keys, uniform
from ssl_models.methods.tca.extraction.decoding import centre

_SHORTEST, _LONGEST = 3.0, 120.0


class Alteration:
    """A span, a speed, a crop, a flip, other colours and perhaps borders, decided by the copy's id."""

    def __init__(self, name: str, duration: float) -> None:
        key = hash_keys(Purpose.VIEWS, zlib.crc32(name.encode(errors="surrogateescape")))
        draws = uniform(torch.from_numpy(key), 0, 18)[0]
        span, start, speed, side, top, left, flip, bordered, inset, all_round = draws[:10].tolist()
        length = min(max((0.4 + 0.6 * span) * duration, _SHORTEST), duration, _LONGEST)
        self._due = self._start = start * (duration - length)
        self._end, self._speed, self.count = self._start + length, 2 ** (speed - 0.5), 0
        self._side, self._corner, self._flipped = 0.6 + 0.4 * side, (top, left), flip < 0.5
        self._border, self._all_round = (0.05 + 0.15 * inset) * (bordered < 0.3), all_round < 0.5
        self._amounts = ((2 * draws[10:14] - 1) * draws.new_tensor([0.3, 0.3, 0.4, 0.05]))[None]
        self._order = draws[14:].argsort()[None]

    def wants(self, time: float) -> bool:
        """For each frame in turn: whether it is the copy's next, one of its own seconds after the last."""
        if time < self._due or (time > self._end and self.count):
            return False
        self._due += self._speed * (1 + (time - self._due) // self._speed)
        self.count += 1
        return True

    def __call__(self, pixels: Tensor, size: int) -> Tensor:
        height, width = (max(1, round(self._side * length)) for length in pixels.shape[1:])
        top, left = (np.multiply(self._corner, np.subtract(pixels.shape[1:], (height, width)))).astype(int)
        view = centre(pixels[:, top : top + height, left : left + width], size)[None].float()
        view = colour.jitter(view.flip(3) if self._flipped else view, self._amounts, self._order)
        if bar := round(self._border * size):
            inner = F.interpolate(view, size - 2 * bar, mode="bilinear", antialias=True)
            view = F.pad(inner, (bar,) * 4) if self._all_round else F.pad(view[:, :, bar:-bar], (0, 0, bar, bar))
        return view[0].round().to(torch.uint8)
