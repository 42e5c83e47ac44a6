"""A multi-task network's stored description, and the network from that. Imports neither accelerate nor datasets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.backbones.building import BackboneSpec
from ssl_models.backbones.swins import SWINS
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.pixels.levels import in_0_to_255
from ssl_models.data.views.own_loop import ImageLike, pack_images
from ssl_models.data.views.random_views import Standardize
from ssl_models.methods.multitask.config import METHODS
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.methods.multitask.weighting import PREFIX
from ssl_models.weights.delivery import BACKBONE_FOLDER
from ssl_models.weights.files import FILE_NAME, ModelMetadata
from ssl_models.weights.loading import read_own_weights

_CITATIONS = {
    "pgt": "Lu, Sirejiding, Ding, Wang and Lu, Prompt Guided Transformer for Multi-Task Dense Prediction, 2024",
    "tit": "Lu et al., Task Indicating Transformer for Task-conditional Dense Predictions, 2024",
}
_SWIN_SIZE = 224
_LONGEST_SCENE = 2**16
"""The canvas of a network that was trained on tiles, and so takes scenes of any size."""


class _NetworkDescription(ModelMetadata):
    def exported(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return _of_the_network(tensors)

    def usage(self, folder: Path) -> str:
        encoder = "" if self.prefix is None else f", and its encoder in {folder / BACKBONE_FOLDER}"
        height, width = self.network["image_size"]
        return (
            f"The network is in {folder / FILE_NAME}{encoder}. predict_multitask.py applies it to a folder. "
            f"To load it:\n\nimport ssl_models, torch\nnetwork = ssl_models.load({str(folder)!r})\n"
            f"outputs = network(torch.randn(1, {self.backbone.channels}, {height}, {width}))\n"
        )


def _of_the_network(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in tensors.items() if not name.startswith(PREFIX)}


def describe(
    architecture: str, backbone: BackboneSpec, spec: NetworkSpec, preprocessing: Preprocessing
) -> ModelMetadata:
    """The preprocessing's size is the one that the exported encoder is built for."""
    size = _SWIN_SIZE if backbone.name in SWINS else min(spec.image_size)
    return _NetworkDescription(
        kind="multitask",
        method=METHODS[architecture],
        citation=_CITATIONS.get(architecture, ""),
        backbone=replace(backbone, image_size=size) if backbone.name in SWINS else backbone,
        prefix="backbone." if spec.has_plain_encoder else None,
        preprocessing=Preprocessing.for_size(size).with_pixels_of(preprocessing),
        network=spec.to_json(),
    )


def tile_scale(spec: NetworkSpec, description: ModelMetadata) -> float:
    """Return the factor by which training shrank its tiles, if --canvas-size was below --tile-size, and else 1."""
    return min(spec.canvas_size / (description.tile_size or spec.canvas_size), 1)


@dataclass(frozen=True)
class PreprocessWhole:
    """A Pillow image, an array or a file -> (C, H, W): upright, normalised, and shrunk to `canvas_size`."""

    preprocessing: Preprocessing
    canvas_size: int
    tile_scale: float | None = None
    """For a network that was trained on tiles. A scene is then shrunk only as they were."""

    def __call__(self, image: ImageLike) -> Tensor:
        longest = self.canvas_size if self.tile_scale is None else _LONGEST_SCENE
        batch = pack_images([image], longest, [0], self.preprocessing)
        height, width = batch.sizes[0].tolist()
        pixels = batch.flat()[: height * width].view(1, height, width, -1).permute(0, 3, 1, 2)
        inputs = Standardize(self.preprocessing)(in_0_to_255(pixels, torch.get_default_dtype()))
        scale = max(self.tile_scale or 1, self.canvas_size / max(height, width))
        if scale < 1:
            size = max(1, round(height * scale)), max(1, round(width * scale))
            inputs = F.interpolate(inputs, size, mode="bilinear", antialias=True)
        return inputs[0].contiguous()


def build_network(file: Path, tensors: Mapping[str, Tensor], description: ModelMetadata) -> Any:
    try:
        spec = NetworkSpec.from_json(description.network)
        with torch.random.fork_rng(devices=[]):
            network: Any = MultiTaskNetwork(description.backbone, spec)
        network.load_state_dict(_of_the_network(tensors))
    except (RuntimeError, TypeError, KeyError, ValueError) as error:
        raise UserError(f"{file} does not hold the {description.method} network that it describes: {error}") from None
    scale = tile_scale(spec, description) if description.tile_size else None
    network.preprocess = PreprocessWhole(description.preprocessing, spec.canvas_size, scale)
    return network.eval()


def open_multitask_network(location: str, flag: str = "--weights") -> tuple[MultiTaskNetwork, ModelMetadata, Path]:
    file, tensors, description = read_own_weights(location)
    if description.kind != "multitask":
        raise UserError(f"{flag} is {location}, an encoder that predicts nothing. Give a run of train_multitask.py.")
    if bad := next((name for name, x in tensors.items() if not x.isfinite().all()), None):
        raise UserError(f"{file} holds values that are not finite, in {bad}. Use other weights.")
    return build_network(file, tensors, description), description, file
