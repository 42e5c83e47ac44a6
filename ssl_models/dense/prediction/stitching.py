"""Predictions for a large scene at full resolution, from overlapping tiles."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ssl_models.data.sources.tiles import tile_starts
from ssl_models.dense.scores.maps import as_map
from ssl_models.dense.tasks import Task


def stitch(
    shape: tuple[int, int], size: int, tasks: Sequence[Task], predict: Callable[[int, int], dict[str, Tensor]]
) -> dict[Task, Tensor]:
    """Each task's map, as `as_map` gives it. `predict` gives the (K, h, w) outputs for the tile at a top and left.

    Tiles overlap by at least a quarter. Their outputs are averaged with weights that fall towards a tile's edges, where
    the network sees least. Only one row of tiles is held as outputs.
    """
    tops, lefts = (tile_starts(side, size, max(size * 3 // 4, 1)).tolist() for side in shape)
    height, width = (min(side, size) for side in shape)
    ramps = [torch.arange(side).minimum(torch.arange(side).flip(0)) + 1.0 for side in (height, width)]
    weight = torch.outer(*ramps)
    sums = {task: torch.zeros(task.outputs, height, shape[1]) for task in tasks}
    weights, maps = torch.zeros(1, height, shape[1]), {task: torch.empty(task.label_channels, *shape) for task in tasks}
    for top, following in zip(tops, [*tops[1:], shape[0]], strict=True):
        for left in lefts:
            outputs = predict(top, left)
            weights[..., left : left + width] += weight
            for task in tasks:
                sums[task][..., left : left + width] += outputs[task.name].float().cpu() * weight
        done = following - top
        for task in tasks:
            maps[task][:, top:following] = as_map(task, sums[task][:, :done] / weights[:, :done])
        for rows in (weights, *sums.values()):
            rows[:, : height - done], rows[:, height - done :] = rows[:, done:].clone(), 0
    return maps
