"""A whole multi-task network as one ONNX file, with an output for each task."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.methods.multitask.loading import open_multitask_network
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.to_onnx import INPUT, CannotTrace, onnx_bytes
from ssl_models.weights.exports.writing import write_files

log = logging.getLogger(__name__)

_CODE = """
session = onnxruntime.InferenceSession(f"{{folder}}/model.onnx")
inputs = ((rgb / 255 - {mean}) / {std}).transpose(2, 0, 1)[None].astype(np.float32)
tasks = json.loads(session.get_modelmeta().custom_metadata_map["tasks"])
outputs = dict(zip(tasks, session.run(list(tasks), {{"images": inputs}})))  # Each is (1, channels, height, width).
"""
_CLASSES = """classes = tasks[{name!r}]["classes"]
mask = np.array([entry["value"] for entry in classes])[outputs[{name!r}][0].argmax(0)]
"""
_TRACED_SIZE = 16 * STRIDE + 5, 18 * STRIDE + 9
"""The tracer takes a count of 1 for a constant, so even the last map has several windows in each direction."""


class _AllTasks(nn.Module):
    def __init__(self, network: MultiTaskNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network(images).values())


class _WholeNetwork(Trained):
    def expected(self, images: Tensor) -> list[Tensor]:
        return list(self.backbone(images).values())


def export_network(location: str, folder: Path, size: Sequence[int] | None, check: bool, python: str | None) -> None:
    """Without a `size`, for images of any size."""
    network, description, _ = open_multitask_network(location)
    if INPUT in network.tasks:
        raise UserError(f"The task {INPUT} has the name of the ONNX file's input. Train it under another name.")
    trained, tasks = _WholeNetwork(network, description), network.spec.tasks
    fixed = (size[0], size[-1]) if size else None
    if not fixed and network.is_built_for_one_size:
        fixed = network.spec.image_size
        log.info(
            f"{description.backbone.name} is built for one size, so this export is too. --image-size takes another."
        )
    described = {
        x.name: {"kind": x.kind} | ({"classes": x.full_legend.describe()} if x.has_classes else {}) for x in tasks
    }
    log.info("Tracing the network, which can take a few minutes.")
    try:
        content = onnx_bytes(
            trained, _AllTasks(network), network.tasks, fixed or _TRACED_SIZE, not fixed, tasks=json.dumps(described)
        )
    except CannotTrace as error:
        remedy = "Use ssl_models.load" if fixed else "Give --image-size HEIGHT WIDTH, to export it for that size alone"
        raise UserError(f"torch cannot write this network as ONNX ({error}). {remedy}.") from None
    mean, std = trained.mean_and_std()
    height, width = network.spec.image_size
    export = Export(
        files={"model.onnx": content},
        needs=("onnxruntime",),
        imports="import onnxruntime\nimport json",
        code=_CODE.format(mean=mean, std=std)
        + "".join([_CLASSES.format(name=x.name) for x in tasks if x.has_classes][:1]),
        size=fixed or (height + STRIDE + 7, width - 3),
        results="list(outputs.values())",
        notes=_size_advice(network.spec, description.tile_size, fixed),
    )
    write_files(
        trained,
        export,
        {"format": "onnx", "whole_network": True, "size": np.array(fixed).tolist()},
        folder,
        check,
        python,
    )


def _size_advice(spec: NetworkSpec, tile_size: int | None, fixed: tuple[int, int] | None) -> list[str]:
    """Say how to give the network images at the scale, and in the frame, that it was trained with."""
    height, width = spec.image_size
    if fixed:
        sizes = (
            f"It takes images of {fixed[0]}x{fixed[1]} pixels only. Do not stretch one to that: cut a larger one into "
            "pieces, and centre a smaller one among zeros after normalising it."
        )
    else:
        sizes = (
            f"It takes images of any size. Centre one that is smaller than {height}x{width} pixels among zeros after "
            "normalising it, as predict_multitask.py does."
        )
    if tile_size is None:
        scale = f"First shrink an image whose longer side exceeds {spec.canvas_size} pixels to that, as training did."
    elif spec.canvas_size < tile_size:
        scale = (
            f"First cut a scene into overlapping tiles of {tile_size} pixels, and shrink each tile to "
            f"{spec.canvas_size}, as training did."
        )
    else:
        scale = (
            f"Keep images at full resolution, as training did. Cut a large scene into tiles of {tile_size} pixels that "
            "overlap by a quarter, and blend their outputs."
        )
    return [sizes, scale]
