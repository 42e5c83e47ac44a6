"""`model.pth` and the config that MMDetection needs for it."""

import io
from pprint import pformat
from typing import Any

import torch

from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.resnets import ResNet, refuse_dilation, resnet_form
from ssl_models.weights.names import MMDETECTION_DEEP_STEM_NAMES, renamed

_IMPORTS = """
import mmdet
import torch
from mmdet.registry import MODELS
from mmengine import Config, init_default_scope
"""
_CODE = """
init_default_scope("mmdet")
cfg = Config.fromfile(f"{mmdet.__path__[0]}/.mim/configs/mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py")
cfg.merge_from_dict(Config.fromfile(f"{folder}/mmdetection.py").to_dict())
model = MODELS.build(cfg.model)
model.init_weights()
model.eval()
bgr = torch.from_numpy(rgb).flip(2).permute(2, 0, 1)  # As MMDetection reads files.
features = model.backbone(model.data_preprocessor({"inputs": [bgr]})["inputs"])[-1]
"""
_WEIGHTS_PATH = "{{ fileDirname }}/model.pth"
"""MMEngine puts the config's folder into the file's text before it runs it."""


def to_mmdetection(trained: Trained) -> Export:
    """Return a standard ResNet as the weights and the config that MMDetection takes."""
    form = resnet_form(trained, "MMDetection")
    if form.groups == 1 and form.group_width != 64:
        raise trained.refuse("MMDetection", "its ResNet cannot widen the inside of a block alone")
    refuse_dilation(trained, "MMDetection")
    tensors = renamed(trained.tensors, MMDETECTION_DEEP_STEM_NAMES) if form.form_d else trained.tensors
    weights = io.BytesIO()
    torch.save({"state_dict": tensors}, weights)
    return Export(
        files={"model.pth": weights.getvalue(), "mmdetection.py": _config(trained, form).encode()},
        needs=("mmdet",),
        imports=_IMPORTS,
        code=_CODE,
        size=224,
        notes=["Merge mmdetection.py over your config. With a caffe-style one the features are silently wrong."],
    )


def _config(trained: Trained, form: ResNet) -> str:
    """Return the Python source of the config."""
    backbone: dict[str, Any] = {
        "type": "ResNet",
        "depth": form.depth,
        "style": "pytorch",
        "base_channels": form.stem_width,
        "deep_stem": form.form_d,
        "avg_down": form.form_d,
        "frozen_stages": -1,
        "norm_cfg": {"type": "SyncBN", "requires_grad": True},
        "norm_eval": False,
        "init_cfg": {"type": "Pretrained", "checkpoint": _WEIGHTS_PATH},
    }
    if form.groups > 1:
        backbone |= {"type": "ResNeXt", "groups": form.groups, "base_width": form.group_width}
    mean, std = trained.mean_and_std(255)
    model = {
        "data_preprocessor": {"type": "DetDataPreprocessor", "mean": mean, "std": std, "bgr_to_rgb": True},
        "backbone": backbone,
        "neck": {"in_channels": form.widths},
    }
    # Triple quotes hold a folder whose name has a quote in it.
    source = pformat(model, sort_dicts=False).replace(repr(_WEIGHTS_PATH), f'"""{_WEIGHTS_PATH}"""')
    return f"model = {source}\n"
