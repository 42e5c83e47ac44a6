"""A whole multi-task network as one ONNX file, with an output for each task."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.dense.tasks import Task
from ssl_models.methods.multitask.loading import open_multitask_network
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.spec import STRIDE, NetworkSpec
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.to_onnx import INPUT, CannotTrace, onnx_bytes
from ssl_models.weights.exports.writing import write_files

log = logging.getLogger(__name__)

_EXAMPLE_CODE = """
session = onnxruntime.InferenceSession(f"{{folder}}/model.onnx")
inputs = ((rgb / 255 - {mean}) / {std}).transpose(2, 0, 1)[None].astype(np.float32)
tasks = json.loads(session.get_modelmeta().custom_metadata_map["tasks"])
outputs = dict(zip(tasks, session.run(list(tasks), {{"images": inputs}})))  # Each is (1, channels, height, width).
"""
_EXAMPLE_MASK_CODE = """classes = tasks[{name!r}]["classes"]
mask = np.array([entry["value"] for entry in classes])[outputs[{name!r}][0].argmax(0)]
"""
_TRACED_SIZE = (16 * STRIDE + 5, 18 * STRIDE + 9)
"""The tracer takes a count of 1 for a constant, so even the last map has several windows in each direction."""


def export_network(location: str, folder: Path, size: Sequence[int] | None, check: bool, python: str | None) -> None:
    """Write a stored network into `folder` as ONNX, with code that runs it.

    Args:
        location: A run, a checkpoint or a file of weights.
        folder: Where the export goes.
        size: The one height and width that it takes, or one number for both. Without it, it takes any size.
        check: Whether to run the export, and compare its outputs with the network's.
        python: The interpreter that the check runs in, if not this one.
    """
    network, metadata, _ = open_multitask_network(location)
    assert isinstance(network, MultiTaskNetwork)
    if INPUT in network.tasks:
        raise UserError(f"The task {INPUT} has the name of the ONNX file's input. Train it under another name.")
    trained = _TrainedNetwork(network, metadata)
    fixed_size = (size[0], size[-1]) if size else None
    if not fixed_size and network.has_patch_positions:
        fixed_size = network.spec.image_size
        log.info(f"An export of {metadata.backbone.name} takes images of one size. --image-size chooses another.")

    content = _trace(trained, network, fixed_size)
    height, width = network.spec.image_size
    unaligned_size = (height + STRIDE + 7, width - 3)  # So that the check covers the padding too.
    export = Export(
        files={"model.onnx": content},
        needs=("onnxruntime",),
        imports="import onnxruntime\nimport json",
        code=_example_code(trained, network.spec.tasks),
        size=fixed_size or unaligned_size,
        results="list(outputs.values())",
        notes=[_size_advice(network.spec, fixed_size), _scale_advice(network.spec, metadata.tile_size)],
    )
    settings = {"format": "onnx", "whole_network": True, "size": list(fixed_size) if fixed_size else None}
    write_files(trained, export, settings, folder, check, python)


class _AllTasks(nn.Module):
    """Gives the network's outputs as a tuple, in the order of its tasks."""

    def __init__(self, network: MultiTaskNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network(images).values())


class _TrainedNetwork(Trained):
    """What the export is checked against. Its `backbone` is the whole network."""

    def expected(self, images: Tensor) -> list[Tensor]:
        return list(self.backbone(images).values())


def _trace(trained: Trained, network: MultiTaskNetwork, fixed_size: tuple[int, int] | None) -> bytes:
    """Return the ONNX file's content, with each task's kind and classes in its metadata."""
    tasks: dict[str, dict[str, Any]] = {}
    for task in network.spec.tasks:
        tasks[task.name] = {"kind": task.kind}
        if task.has_classes:
            tasks[task.name]["classes"] = task.full_legend.describe()
    takes_any_size = fixed_size is None
    traced_size = fixed_size or _TRACED_SIZE
    log.info("Tracing the network, which can take a few minutes.")
    try:
        return onnx_bytes(
            trained, _AllTasks(network), network.tasks, traced_size, takes_any_size, tasks=json.dumps(tasks)
        )
    except CannotTrace as error:
        remedy = "Use ssl_models.load"
        if takes_any_size:
            remedy = "Give --image-size HEIGHT WIDTH, to export it for that size alone"
        raise UserError(f"torch cannot write this network as ONNX ({error}). {remedy}.") from None


def _example_code(trained: Trained, tasks: Sequence[Task]) -> str:
    """Return code that runs the file, and makes a mask of the first task with classes."""
    mean, std = trained.mean_and_std()
    code = _EXAMPLE_CODE.format(mean=mean, std=std)
    mask_tasks = [task for task in tasks if task.has_classes]
    if mask_tasks:
        code += _EXAMPLE_MASK_CODE.format(name=mask_tasks[0].name)
    return code


def _size_advice(spec: NetworkSpec, fixed_size: tuple[int, int] | None) -> str:
    """Say how to give the network images in the frame that it was trained with."""
    if fixed_size:
        height, width = fixed_size
        return (
            f"It takes images of {height}x{width} pixels only. Do not stretch one to that: cut a larger one into "
            "pieces, and centre a smaller one among zeros after normalising it."
        )
    height, width = spec.image_size
    return (
        f"It takes images of any size. Centre one that is smaller than {height}x{width} pixels among zeros after "
        "normalising it, as predict_multitask.py does."
    )


def _scale_advice(spec: NetworkSpec, tile_size: int | None) -> str:
    """Say how to give the network images at the scale that it was trained with."""
    if tile_size is None:
        return f"First shrink an image whose longer side exceeds {spec.canvas_size} pixels to that, as training did."
    if spec.canvas_size < tile_size:
        return (
            f"First cut a scene into overlapping tiles of {tile_size} pixels, and shrink each tile to "
            f"{spec.canvas_size}, as training did."
        )
    return (
        f"Keep images at full resolution, as training did. Cut a large scene into tiles of {tile_size} pixels that "
        "overlap by a quarter, and blend their outputs."
    )
