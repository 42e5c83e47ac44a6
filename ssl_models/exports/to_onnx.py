"""`model.onnx`, with any batch size and, unless the network is built for one, any image size."""

import json
import logging
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.errors import UserError
from ssl_models.exports.export import Export, Trained
from ssl_models.nn.backbones import VGGFACE2

_MOST_BYTES = 2**31 - 2**24
_CODE = """
session = onnxruntime.InferenceSession(f"{{folder}}/model.onnx")
inputs = ((rgb / 255 - {mean}) / {std}).transpose(2, 0, 1)[None].astype(np.float32)
pooled, features = session.run(["pooled", "features"], {{"images": inputs}})
"""


class _BothOutputs(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone.forward_features(images)
        return self.backbone.forward_head(features), features


def to_onnx(trained: Trained, _folder: str) -> Export:
    if not find_spec("onnxscript"):
        raise UserError("--format onnx needs ONNX's own packages: pip install onnxscript onnxruntime")
    spec, preprocessing = trained.description.backbone, trained.description.preprocessing
    if sum(x.nbytes for x in trained.backbone.state_dict().values()) > _MOST_BYTES:
        raise UserError(f"This {spec.name} is larger than the 2 GiB that one ONNX file can hold. Use --format timm.")
    axes = ["batch"] if spec.image_size or spec.name == VGGFACE2 else ["batch", None, "height", "width"]
    # The tracer takes a side of 1 for a constant, so its example is large enough to leave a wider map.
    side = preprocessing.image_size if len(axes) == 1 else max(preprocessing.image_size, 128)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _BothOutputs(trained.backbone).eval(),
                (torch.zeros(2, spec.channels, side, side),),
                input_names=["images"],
                output_names=["pooled", "features"],
                dynamic_shapes=({axis: name for axis, name in enumerate(axes) if name},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UserError(f"torch cannot write this {spec.name} as ONNX ({cause}). Use --format timm.") from None
    program.model.metadata_props["preprocessing"] = json.dumps(preprocessing.to_json())
    if trained.description.origins:
        program.model.metadata_props["origins"] = json.dumps(trained.description.origins)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    mean, std = trained.mean_and_std()
    return Export(
        files={"model.onnx": program.model_proto.SerializeToString()},
        needs=("onnxruntime",),
        imports="import onnxruntime",
        code=_CODE.format(mean=mean, std=std),
        size=preprocessing.image_size,
    )
