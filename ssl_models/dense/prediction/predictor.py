"""From a decoded image, or a scene and its tiles, to each task's map at the file's own size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.data.pixels.levels import Decoded, array_of, decode_as, in_0_to_255
from ssl_models.data.sources.scenes import Scene
from ssl_models.data.views.standardize import Standardize
from ssl_models.dense.network import DenseNetwork, tile_scale
from ssl_models.dense.prediction.folder import PICTURE_SIDE
from ssl_models.dense.prediction.stitching import stitch
from ssl_models.dense.scores.maps import as_map
from ssl_models.dense.tasks import Task
from ssl_models.weights.files import ModelMetadata


class Prediction(NamedTuple):
    """A picture of one image, and each task's map as `as_map` gives it."""

    picture: Image.Image
    maps: dict[Task, Tensor]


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
        self._tile_scale = tile_scale(network.spec, metadata)

    def predict_image(self, image: Decoded, file_size: tuple[int, int]) -> Prediction:
        """Predict an image in one pass, and enlarge the maps to the width and height of its file."""
        width, height = file_size
        picture, outputs = self._forward(image)
        maps = {task: as_map(task, outputs[task.name], (height, width)) for task in self._tasks}
        return Prediction(picture, maps)

    def predict_scene(self, scene: Scene, tile_size: int) -> Prediction:
        """Predict a scene from overlapping tiles. Its picture is a small overview that is pasted from them."""
        scene_height, scene_width = scene.shape
        scale = min(PICTURE_SIDE / max(scene.shape), 1)
        overview = Image.new("RGB", (math.ceil(scene_width * scale), math.ceil(scene_height * scale)))
        input_side = round(tile_size * self._tile_scale)

        def predict_tile(top: int, left: int) -> dict[str, Tensor]:
            window = scene.window(top, left, tile_size)
            image, (width, height) = decode_as(window, self._value_map, input_side, exact=True)
            picture, outputs = self._forward(image)
            thumbnail = picture.resize((math.ceil(width * scale), math.ceil(height * scale)))
            overview.paste(thumbnail, (round(left * scale), round(top * scale)))
            if picture.size == (width, height):
                return outputs
            return {
                name: F.interpolate(output[None].float(), (height, width), mode="bilinear")[0]
                for name, output in outputs.items()
            }

        maps = stitch(scene.shape, tile_size, self._tasks, predict_tile)
        return Prediction(overview, maps)

    def _forward(self, image: Decoded) -> tuple[Image.Image, dict[str, Tensor]]:
        """Return a picture of the image, and each task's raw (K, H, W) output."""
        pixels = torch.from_numpy(array_of(image)).to(self._accelerator.device).permute(2, 0, 1)[None]
        inputs = self._standardize(in_0_to_255(pixels, torch.get_default_dtype()))
        frame = self._network.spec.frame(*inputs.shape[2:])
        with torch.no_grad(), self._accelerator.autocast():
            outputs = self._network.predict_in_frame(inputs, frame, [task.name for task in self._tasks])
        picture = image if isinstance(image, Image.Image) else to_pil_image(self._standardize.undo(inputs)[0])
        return picture, {name: output[0] for name, output in outputs.items()}
