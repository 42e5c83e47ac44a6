"""`model.onnx`, with any batch size and, unless the network is built for one, any image size."""

import json
import logging
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.spec import STOCK_STRIDE, VGGFACE2
from ssl_models.backbones.transformers_network import TransformersNetwork
from ssl_models.core.errors import UserError, short_reason
from ssl_models.weights.exports.export import Export, Trained

INPUT = "images"
_MOST_BYTES = 2**31 - 2**24
"""The 2 GiB that one ONNX file can hold, less room for the graph."""
_SMALLEST_TRACED_SIZE = 128
_CODE = """
session = onnxruntime.InferenceSession(f"{{folder}}/model.onnx")
inputs = ((rgb / 255 - {mean}) / {std}).transpose(2, 0, 1)[None].astype(np.float32)
"""
_RUN_FOR_BOTH = 'pooled, features = session.run(["pooled", "features"], {"images": inputs})'
_RUN_FOR_POOLED = '(pooled,) = session.run(["pooled"], {"images": inputs})'


class CannotTrace(Exception):
    """A network cannot be written as ONNX. The message gives the reason."""


class _PooledAndMap(nn.Module):
    """A backbone that gives both its pooled features and its last map, or its tokens."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.backbone, TransformersNetwork):
            last, own_pooled = self.backbone.outputs(images)
            return self.backbone.pool(last, own_pooled, images), last
        features = self.backbone.forward_features(images)
        return self.backbone.forward_head(features), features


def to_onnx(trained: Trained) -> Export:
    """Return a backbone as ONNX, with the outputs "pooled" and, if it has a map, "features"."""
    spec = trained.metadata.backbone
    size = trained.metadata.preprocessing.image_size
    has_map = adapt(trained.backbone).pools_a_map or spec.is_from_transformers
    module = _PooledAndMap(trained.backbone) if has_map else trained.backbone
    outputs = ["pooled", "features"] if has_map else ["pooled"]

    # The tracer takes a side of 1 for a constant, so its example is large enough to leave a wider map.
    larger_size = max(size + STOCK_STRIDE, _SMALLEST_TRACED_SIZE)
    is_built_for_one_size = spec.image_size or spec.name == VGGFACE2 or adapt(trained.backbone).patch_size
    any_size = not is_built_for_one_size and _runs_at(trained, larger_size)
    traced_size = larger_size if any_size else size
    try:
        content = onnx_bytes(trained, module, outputs, (traced_size, traced_size), any_size)
    except CannotTrace as error:
        remedy = "--format timm" if spec.opens_in_timm else "ssl_models.load"
        raise UserError(f"torch cannot write this {spec.name} as ONNX ({error}). Use {remedy}.") from None

    mean, std = trained.mean_and_std()
    run_session = _RUN_FOR_BOTH if has_map else _RUN_FOR_POOLED
    return Export(
        files={"model.onnx": content},
        needs=("onnxruntime",),
        imports="import onnxruntime",
        code=_CODE.format(mean=mean, std=std) + run_session,
        size=size,
        results="[features]" if has_map else "[pooled]",
        notes=[] if any_size else [f"It takes images of {size}x{size} pixels only."],
    )


def onnx_bytes(
    trained: Trained,
    module: nn.Module,
    outputs: Sequence[str],
    size: tuple[int, int],
    any_size: bool,
    **extra_properties: str,
) -> bytes:
    """Return the content of an ONNX file, which also says how to preprocess and what the weights derive from.

    Args:
        trained: The network that `module` is or wraps.
        module: What is traced.
        outputs: The names of its outputs.
        size: The height and width at which it is traced.
        any_size: Whether the file takes images of other sizes too.
        **extra_properties: Further entries for the file's metadata.

    Raises:
        CannotTrace: If torch cannot write the module as one ONNX file.
    """
    metadata = trained.metadata
    program = _trace(module, outputs, (metadata.backbone.channels, *size), any_size)
    properties = program.model.metadata_props
    properties.update(extra_properties, preprocessing=json.dumps(metadata.preprocessing.to_json()))
    if metadata.origins:
        properties["origins"] = json.dumps(metadata.to_json()["origins"])
    if metadata.tile_size:
        properties["tile_size"] = str(metadata.tile_size)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    return program.model_proto.SerializeToString()


def _trace(module: nn.Module, outputs: Sequence[str], image_shape: tuple[int, int, int], any_size: bool) -> Any:
    """Return torch's `ONNXProgram` of the module, for batches of images (C, H, W)."""
    if not find_spec("onnxscript"):
        raise UserError("--format onnx needs ONNX's own packages: pip install onnxscript onnxruntime")
    from onnx_ir.passes import PassError

    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MOST_BYTES:
        raise CannotTrace("it is larger than the 2 GiB that one ONNX file can hold")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    free_axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(
                module.eval(),
                (torch.zeros(2, *image_shape),),
                input_names=[INPUT],
                output_names=list(outputs),
                dynamic_shapes=(free_axes,),
                verbose=False,
            )
    except (torch.onnx.OnnxExporterError, PassError) as error:
        raise CannotTrace(short_reason(error.__cause__ or error)) from None


def _runs_at(trained: Trained, size: int) -> bool:
    """Return whether it takes images of `size`. A user's own module may be built for one size without saying so."""
    try:
        with torch.no_grad():
            trained.backbone(torch.zeros(1, trained.metadata.backbone.channels, size, size))
    except (RuntimeError, AssertionError):
        return False
    return True
