"""`model.pkl` and the config that Detectron2 needs for it."""

import io
import pickle
from typing import Any

import numpy as np
import yaml

from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.resnets import ResNet, refuse_dilation, resnet_form
from ssl_models.weights.names import DETECTRON2_NAMES, renamed

_IMPORTS = """
import torch
from detectron2 import model_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.modeling import build_model
from PIL import Image
"""
_CODE = """
cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
cfg.merge_from_file(f"{folder}/detectron2.yaml")
cfg.merge_from_list(["MODEL.WEIGHTS", f"{folder}/model.pkl", "MODEL.DEVICE", "cpu"])
model = build_model(cfg).eval()
DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
image = convert_PIL_to_numpy(Image.fromarray(rgb), cfg.INPUT.FORMAT)
inputs = model.preprocess_image([{"image": torch.tensor(image.copy()).permute(2, 0, 1)}])
features = model.backbone.bottom_up(inputs.tensor)["res5"]
"""


def to_detectron2(trained: Trained) -> Export:
    """Return a standard ResNet as the weights and the config that Detectron2 takes."""
    form = resnet_form(trained, "Detectron2")
    if form.form_d:
        raise trained.refuse("Detectron2", "its ResNet has neither a deep stem nor pooled shortcuts")
    refuse_dilation(trained, "Detectron2")
    config = yaml.safe_dump(_config(trained, form), sort_keys=False)
    return Export(
        files={"model.pkl": _pickled_weights(trained), "detectron2.yaml": config.encode()},
        needs=("detectron2",),
        imports=_IMPORTS,
        code=_CODE,
        size=224,
        notes=[
            "Merge detectron2.yaml over your config. With Detectron2's defaults the features are silently wrong.",
            "Then set MODEL.WEIGHTS to the path of model.pkl, as the example does.",
        ],
    )


def _config(trained: Trained, form: ResNet) -> dict[str, Any]:
    mean, std = trained.mean_and_std(255)
    model = {
        # Detectron2 stops where it cannot find this file. Without the entry it would load the base config's weights.
        "WEIGHTS": "model.pkl",
        "PIXEL_MEAN": mean,
        "PIXEL_STD": std,
        "BACKBONE": {"FREEZE_AT": 0},
        "RESNETS": {
            "DEPTH": form.depth,
            "STRIDE_IN_1X1": False,
            "NUM_GROUPS": form.groups,
            "WIDTH_PER_GROUP": form.group_width * form.scale,
            "STEM_OUT_CHANNELS": form.stem_width,
            "RES2_OUT_CHANNELS": form.widths[0],
            "NORM": "SyncBN",
        },
    }
    return {"MODEL": model, "INPUT": {"FORMAT": "RGB"}}


def _pickled_weights(trained: Trained) -> bytes:
    tensors = renamed(trained.tensors, DETECTRON2_NAMES)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items() if tensor.is_floating_point()}
    # Without the heuristics the names match nothing, and the network stays random.
    checkpoint = {"model": arrays, "__author__": "ssl_models", "matching_heuristics": True}
    content = io.BytesIO()
    _PortablePickler(content, protocol=4).dump(checkpoint)
    return content.getvalue()


class _PortablePickler(pickle.Pickler):
    """Stores arrays so that any NumPy reads them.

    NumPy 2's own pickles name a module that the NumPy 1 of most Detectron2 installs lacks.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented
