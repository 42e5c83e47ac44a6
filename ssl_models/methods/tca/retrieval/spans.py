"""Where two videos show the same."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SPEEDS = (1, 0.8, 1.25, 0.67, 1.5, 0.5, 2)
_CELLS_AT_ONCE = 1 << 22
_OTHER_SPEED, _SLIP, _UNRELATED = 0.98, 0.02, 0.25


class Match(NamedTuple):
    """The first and last frame in each video."""

    query: tuple[int, int]
    video: tuple[int, int]


def matching_span(query: Tensor, video: Tensor) -> Match:
    """For unit rows (Q, D) and (V, D): the straight stretch of their similarities that most exceeds the usual."""
    stride = max(1, round((len(query) * len(video) / _CELLS_AT_ONCE) ** 0.5))
    products = query[::stride].float() @ video[::stride].float().T
    # In a single scene the mean is itself a match, and says nothing of what unrelated frames score.
    gains = products - (products.max() + min(products.mean(), _UNRELATED * products.max())) / 2
    # Frames a second apart seldom fall on a straight line, so each may count for its neighbour, at a small price.
    nearby, places = F.max_pool1d(gains, 3, 1, 1, return_indices=True)
    found = max((_best_line(gains.maximum(nearby - _SLIP), speed) for speed in _SPEEDS), key=lambda line: line[0])[1]
    first, last = sorted(int(places[row, column]) for row, column in zip(*found, strict=True))
    best = Match(found.query, (first, last))
    return Match(*((stride * first, stride * last) for first, last in best))


def _best_line(gains: Tensor, speed: float) -> tuple[float, Match]:
    if len(gains) > gains.shape[1]:  # There are then fewer lines the other way round.
        total, found = _best_line(gains.T, 1 / speed)
        return total, Match(found.video, found.query)
    steps = (speed * torch.arange(len(gains), device=gains.device)).round().long()
    columns = steps[:, None] + torch.arange(-int(steps[-1]), gains.shape[1], device=gains.device)
    inside = (columns >= 0) & (columns < gains.shape[1])
    lines = gains.gather(1, columns.clamp(0, gains.shape[1] - 1)).where(inside, -1)
    sums = lines.cumsum(0)
    lowest, firsts = (sums - lines).cummin(0)
    last, line = divmod(int((sums - lowest).argmax()), lines.shape[1])
    first, total = int(firsts[last, line]), float(sums[last, line] - lowest[last, line])
    worth = total * min(speed, 1) ** 0.5 * (1 if speed == 1 else _OTHER_SPEED)  # A slow line counts frames twice.
    return worth, Match((first, last), (int(columns[first, line]), int(columns[last, line])))
