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
from ssl_models.backbones.building import VGGFACE2
from ssl_models.core.errors import UserError
from ssl_models.weights.exports.export import Export, Trained

INPUT = "images"
_STRIDE = 32
_MOST_BYTES = 2**31 - 2**24
_CODE = """
session = onnxruntime.InferenceSession(f"{{folder}}/model.onnx")
inputs = ((rgb / 255 - {mean}) / {std}).transpose(2, 0, 1)[None].astype(np.float32)
"""
_RUN_FOR_BOTH = 'pooled, features = session.run(["pooled", "features"], {"images": inputs})'
_RUN_FOR_POOLED = '(pooled,) = session.run(["pooled"], {"images": inputs})'


class _BothOutputs(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone.forward_features(images)
        return self.backbone.forward_head(features), features


class CannotTrace(Exception):
    """With torch's reason."""


def onnx_bytes(
    trained: Trained, module: nn.Module, outputs: Sequence[str], size: tuple[int, int], any_size: bool, **metadata: str
) -> bytes:
    """`module` is traced at `size`. The file also says how to preprocess, and what the weights derive from."""
    if not find_spec("onnxscript"):
        raise UserError("--format onnx needs ONNX's own packages: pip install onnxscript onnxruntime")
    from onnx_ir.passes import PassError

    description = trained.description
    if sum(x.nbytes for x in module.state_dict().values()) > _MOST_BYTES:
        raise CannotTrace("it is larger than the 2 GiB that one ONNX file can hold")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                module.eval(),
                (torch.zeros(2, description.backbone.channels, *size),),
                input_names=[INPUT],
                output_names=list(outputs),
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"},),
                verbose=False,
            )
    except (torch.onnx.OnnxExporterError, PassError) as error:
        raise CannotTrace(str(error.__cause__ or error).strip().partition("\n")[0][:300]) from None
    program.model.metadata_props.update(metadata, preprocessing=json.dumps(description.preprocessing.to_json()))
    if description.origins:
        program.model.metadata_props["origins"] = json.dumps(description.to_json()["origins"])
    if description.tile_size:
        program.model.metadata_props["tile_size"] = str(description.tile_size)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    return program.model_proto.SerializeToString()


def to_onnx(trained: Trained) -> Export:
    spec = trained.description.backbone
    size = trained.description.preprocessing.image_size
    has_map = adapt(trained.backbone).pools_a_map
    module = _BothOutputs(trained.backbone) if has_map else trained.backbone
    outputs = ["pooled", "features"] if has_map else ["pooled"]
    # The tracer takes a side of 1 for a constant, so its example is large enough to leave a wider map.
    larger_size = max(size + _STRIDE, 128)
    any_size = not (spec.image_size or spec.name == VGGFACE2) and _runs_at(trained, larger_size)
    side = larger_size if any_size else size
    try:
        content = onnx_bytes(trained, module, outputs, (side, side), any_size)
    except CannotTrace as error:
        remedy = "--format timm" if spec.opens_in_timm else "ssl_models.load"
        raise UserError(f"torch cannot write this {spec.name} as ONNX ({error}). Use {remedy}.") from None
    mean, std = trained.mean_and_std()
    return Export(
        files={"model.onnx": content},
        needs=("onnxruntime",),
        imports="import onnxruntime",
        code=_CODE.format(mean=mean, std=std) + (_RUN_FOR_BOTH if has_map else _RUN_FOR_POOLED),
        size=size,
        results="[features]" if has_map else "[pooled]",
        notes=[] if any_size else [f"It takes images of {size}x{size} pixels only."],
    )


def _runs_at(trained: Trained, size: int) -> bool:
    """A user's own module may be built for one size without saying so."""
    try:
        with torch.no_grad():
            trained.backbone(torch.zeros(1, trained.description.backbone.channels, size, size))
    except (RuntimeError, AssertionError):
        return False
    return True
