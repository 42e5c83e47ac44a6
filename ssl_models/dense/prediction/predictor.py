"""From a decoded image, or a scene and its tiles, to each task's map at the file's own size."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.data.formats.geotiff import Grid, read_grid
from ssl_models.data.formats.rasters import read_raster
from ssl_models.data.pixels.levels import Decoded, array_of, decode_as, in_0_to_255
from ssl_models.data.pixels.stored_values import pixels_without_data
from ssl_models.data.sources.scenes import Scene
from ssl_models.data.views.standardize import Standardize
from ssl_models.dense.network import DenseNetwork, tile_scale
from ssl_models.dense.prediction.folder import PICTURE_SIDE
from ssl_models.dense.prediction.geo_maps import PlacedOutputs
from ssl_models.dense.prediction.stitching import stitch, stitched_strips
from ssl_models.dense.scores.maps import as_map
from ssl_models.dense.tasks import Task
from ssl_models.weights.files import ModelMetadata

_STRIP_ROWS = 256


class Placement(NamedTuple):
    """A GeoTIFF's grid, and its (H, W) pixels without data."""

    grid: Grid
    lacks_data: Tensor


class Prediction(NamedTuple):
    """A picture of one image, and each task's map as `as_map` gives it, or for a GeoTIFF the outputs on its grid."""

    picture: Image.Image
    maps: dict[Task, Tensor] | PlacedOutputs


class Predictor:
    """Applies a network to one image at a time, for some of its tasks."""

    def __init__(
        self, network: DenseNetwork, tasks: Sequence[Task], metadata: ModelMetadata, accelerator: Accelerator
    ) -> None:
        self._network = network.to(accelerator.device)
        self._tasks = tasks
        self._accelerator = accelerator
        self._standardize = Standardize(metadata.preprocessing).to(accelerator.device)
        self._value_map = metadata.preprocessing.reading
        self._stored_map = metadata.preprocessing.values
        self._tile_scale = tile_scale(network.spec, metadata)

    def predict_image(self, image: Decoded, file_size: tuple[int, int], placement: Placement | None) -> Prediction:
        """Predict an image in one pass, and enlarge the maps to the width and height of its file."""
        width, height = file_size
        picture, outputs = self._forward(image)
        if placement is not None:
            strips = self._enlarged_strips(outputs, placement.lacks_data)
            return Prediction(picture, PlacedOutputs(placement.grid, (height, width), strips))
        maps = {task: as_map(task, outputs[task.name], (height, width)) for task in self._tasks}
        return Prediction(picture, maps)

    def predict_scene(self, scene: Scene, tile_size: int) -> Prediction:
        """Predict a scene from overlapping tiles. Its picture is a small overview that is pasted from them.

        A GeoTIFF's tiles are predicted, and its picture is filled, only as its strips are taken.
        """
        scene_height, scene_width = scene.shape
        scale = min(PICTURE_SIDE / max(scene.shape), 1)
        overview = Image.new("RGB", (math.ceil(scene_width * scale), math.ceil(scene_height * scale)))
        input_side = round(tile_size * self._tile_scale)
        grid = scene.read_grid()

        def predict_tile(top: int, left: int) -> dict[str, Tensor]:
            window = scene.window(top, left, tile_size)
            image, (width, height) = decode_as(window, self._value_map, input_side, exact=True)
            picture, outputs = self._forward(image)
            thumbnail = picture.resize((math.ceil(width * scale), math.ceil(height * scale)))
            overview.paste(thumbnail, (round(left * scale), round(top * scale)))
            if picture.size != (width, height):
                outputs = {name: _enlarged(output, height, width) for name, output in outputs.items()}
            if grid is None:
                return outputs
            lacks_data = self._pixels_without_data(window)
            return {name: output.cpu().masked_fill(lacks_data, math.nan) for name, output in outputs.items()}

        if grid is None:
            return Prediction(overview, stitch(scene.shape, tile_size, self._tasks, predict_tile))
        strips = stitched_strips(scene.shape, tile_size, self._tasks, predict_tile)
        return Prediction(overview, PlacedOutputs(grid, scene.shape, strips))

    def find_placement(self, content: bytes) -> Placement | None:
        """Return the placement of an image file, if it is a GeoTIFF. Any thread may call this."""
        grid = read_grid(content)
        return None if grid is None else Placement(grid, self._pixels_without_data(content))

    def _pixels_without_data(self, content: bytes) -> Tensor:
        return torch.from_numpy(pixels_without_data(read_raster(content), self._stored_map))

    def _enlarged_strips(self, outputs: dict[str, Tensor], lacks_data: Tensor) -> Iterator[dict[Task, Tensor]]:
        """Yield strips of the outputs at the size of `lacks_data`. The rows are enlarged first, and then each strip."""
        height, width = lacks_data.shape
        tall = {task: _enlarged(outputs[task.name].cpu(), height, outputs[task.name].shape[2]) for task in self._tasks}
        for top in range(0, height, _STRIP_ROWS):
            rows = slice(top, top + _STRIP_ROWS)
            missing = lacks_data[rows]
            yield {
                task: _enlarged(output[:, rows], len(missing), width).masked_fill(missing, math.nan)
                for task, output in tall.items()
            }

    def _forward(self, image: Decoded) -> tuple[Image.Image, dict[str, Tensor]]:
        """Return a picture of the image, and each task's raw (K, H, W) output."""
        pixels = torch.from_numpy(array_of(image)).to(self._accelerator.device).permute(2, 0, 1)[None]
        inputs = self._standardize(in_0_to_255(pixels, torch.get_default_dtype()))
        frame = self._network.spec.frame(*inputs.shape[2:])
        with torch.no_grad(), self._accelerator.autocast():
            outputs = self._network.predict_in_frame(inputs, frame, [task.name for task in self._tasks])
        picture = image if isinstance(image, Image.Image) else to_pil_image(self._standardize.undo(inputs)[0])
        return picture, {name: output[0] for name, output in outputs.items()}


def _enlarged(output: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(output[None].float(), (height, width), mode="bilinear")[0]
