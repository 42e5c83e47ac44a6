"""Predictions for a large scene at full resolution, from overlapping tiles."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ssl_models.data.sources.tiles import tile_starts
from ssl_models.dense.scores.maps import as_map
from ssl_models.dense.tasks import Task


def stitch(
    shape: tuple[int, int], size: int, tasks: Sequence[Task], predict: Callable[[int, int], dict[str, Tensor]]
) -> dict[Task, Tensor]:
    """Return each task's map of a whole scene, as `as_map` gives it. The arguments are those of `stitched_strips`."""
    maps = {task: torch.empty(task.label_channels, *shape) for task in tasks}
    top = 0
    for outputs in stitched_strips(shape, size, tasks, predict):
        for task, output in outputs.items():
            maps[task][:, top : top + output.shape[1]] = as_map(task, output)
        top += output.shape[1]
    return maps


def stitched_strips(
    shape: tuple[int, int], size: int, tasks: Sequence[Task], predict: Callable[[int, int], dict[str, Tensor]]
) -> Iterator[dict[Task, Tensor]]:
    """Yield each task's (K, rows, width) output for strips of a scene, from the top down.

    Tiles overlap by at least a quarter. Their outputs are averaged with weights that fall towards a tile's edges, where
    the network sees least. Only one strip of the scene, as high as a tile, is held as outputs.

    Args:
        shape: The scene's height and width.
        size: The side of a tile.
        tasks: The tasks to predict.
        predict: Returns each task's (K, h, w) output for the tile at a top and left.
    """
    height, width = shape
    stride = max(size * 3 // 4, 1)
    tops = tile_starts(height, size, stride).tolist()
    lefts = tile_starts(width, size, stride).tolist()
    tile_height = min(height, size)
    tile_width = min(width, size)
    tile_weights = torch.outer(_ramp_to_middle(tile_height), _ramp_to_middle(tile_width))

    strip_sums = {task: torch.zeros(task.outputs, tile_height, width) for task in tasks}
    strip_weights = torch.zeros(1, tile_height, width)
    for top, next_top in zip(tops, [*tops[1:], height], strict=True):
        for left in lefts:
            outputs = predict(top, left)
            columns = slice(left, left + tile_width)
            strip_weights[..., columns] += tile_weights
            for task in tasks:
                strip_sums[task][..., columns] += outputs[task.name].float().cpu() * tile_weights
        finished_rows = next_top - top  # No later tile covers them.
        yield {task: strip_sums[task][:, :finished_rows] / strip_weights[:, :finished_rows] for task in tasks}
        for strip in (strip_weights, *strip_sums.values()):
            _scroll_up(strip, finished_rows)


def _ramp_to_middle(length: int) -> Tensor:
    """Return weights that rise as 1, 2, 3, ... from both ends."""
    positions = torch.arange(length)
    return positions.minimum(positions.flip(0)) + 1.0


def _scroll_up(strip: Tensor, rows: int) -> None:
    """Drop the first `rows` of a (C, H, W) strip in place, and fill its end with zeros."""
    remaining = strip.shape[1] - rows
    strip[:, :remaining] = strip[:, rows:].clone()
    strip[:, remaining:] = 0
