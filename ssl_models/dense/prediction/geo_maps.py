"""A GeoTIFF's predictions as GeoTIFFs on its grid. They are made strip by strip, and never held whole in memory."""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_models.core.storage import replacing, writing_to
from ssl_models.data.formats.geotiff import Bands, Grid, write_geotiff
from ssl_models.data.formats.orientations import as_stored
from ssl_models.dense.scores.maps import as_map, file_path
from ssl_models.dense.tasks import Task

PROBABILITIES = "probabilities"

_BYTE_VALUES = 256
_TO_16_BITS = 257
_AXES_OF_NORMALS = ("x", "y", "z")


class PlacedOutputs(NamedTuple):
    """A network's raw outputs for an image that has a grid."""

    grid: Grid
    shape: tuple[int, int]
    """Height and width of the upright image."""
    strips: Iterable[Mapping[Task, Tensor]]
    """From the top down, each task's (K, rows, width) output. It is NaN where the image has no data."""


def geotiff_path(task: Task, name: str) -> str:
    """Return where the GeoTIFF for an image of that name lies, below the predictions' folder."""
    return str(Path(file_path(task, name)).with_suffix(".tif"))


def write_geotiffs(
    folder: Path, name: str, tasks: Sequence[Task], placed: PlacedOutputs, has_probabilities: bool, overview_side: int
) -> dict[Task, Tensor]:
    """Write each task's GeoTIFF for the image `name`, and return small maps of about `overview_side` to draw."""
    step = math.ceil(max(placed.shape) / overview_side)
    overviews: dict[Task, list[Tensor]] = {task: [] for task in tasks}
    with writing_to(folder), ExitStack() as stack:

        def begin(bands: Bands) -> _Spool:
            return _Spool(stack.enter_context(tempfile.TemporaryFile(dir=folder)), bands)

        maps = {task: begin(_bands_of(task)) for task in tasks}
        with_probabilities = [task for task in tasks if has_probabilities and task.has_classes]
        probabilities = {task: begin(Bands(task.full_legend.names, math.nan)) for task in with_probabilities}
        top = 0
        for outputs in placed.strips:
            for task, output in outputs.items():
                values = as_map(task, output).masked_fill(output[:1].isnan(), math.nan)
                maps[task].append(_stored_values(task, values, maps[task].bands))
                overviews[task].append(values[:, -top % step :: step, ::step].clone())
                if task in probabilities:
                    probabilities[task].append(output.softmax(0).numpy())
            top += values.shape[1]

        for task, spool in maps.items():
            spool.write(folder / geotiff_path(task, name), placed)
        for task, spool in probabilities.items():
            spool.write(folder / PROBABILITIES / geotiff_path(task, name), placed)
    return {task: torch.cat(rows, 1) for task, rows in overviews.items()}


class _Spool:
    """Gathers the rows of one GeoTIFF in a temporary file, since all tasks' rows come at once."""

    def __init__(self, file: IO[bytes], bands: Bands) -> None:
        self.bands = bands
        self._file = file

    def append(self, rows: np.ndarray) -> None:
        """Add (bands, rows, width) values."""
        self._dtype = rows.dtype
        self._file.write(rows.transpose(1, 2, 0).tobytes())

    def write(self, path: Path, placed: PlacedOutputs) -> None:
        """Write the GeoTIFF, once all rows have come."""
        self._file.flush()
        shape = (*placed.shape, len(self.bands.names))

        def open_values() -> np.ndarray:
            return as_stored(np.memmap(self._file, self._dtype, "r", shape=shape), placed.grid.orientation)

        with replacing(path) as partial:
            write_geotiff(partial, open_values, placed.grid, self.bands)


def _bands_of(task: Task) -> Bands:
    """Return what a task's GeoTIFF says of its values. A mask marks no data by the highest number that no class has."""
    if not task.has_classes:
        return Bands(_AXES_OF_NORMALS if task.kind == "normals" else [task.name], math.nan)
    numbers = task.full_legend.values
    fits_in_a_byte = numbers.max() < _BYTE_VALUES and len(numbers) < _BYTE_VALUES
    count = _BYTE_VALUES if fits_in_a_byte else _BYTE_VALUES**2
    colours = np.zeros((3, count), np.uint16)
    colours[:, numbers] = task.full_legend.colours.T.astype(np.uint16) * _TO_16_BITS
    return Bands([task.name], int(np.setdiff1d(np.arange(count), numbers).max()), colours)


def _stored_values(task: Task, values: Tensor, bands: Bands) -> np.ndarray:
    """Return a map as its GeoTIFF holds it: classes as the numbers that the labels store, and the rest as floats."""
    if bands.colours is None:
        return values.numpy()
    numbers = np.append(task.full_legend.values, bands.nodata).astype(np.min_scalar_type(bands.colours.shape[1] - 1))
    return numbers[values.nan_to_num(-1).long().numpy()]
