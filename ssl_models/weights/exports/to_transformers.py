"""A folder for `AutoModel` and `AutoImageProcessor`: one of transformers' own networks, else its timm wrapper."""

import json
from typing import Any

import safetensors.torch
from PIL import Image

from ssl_models.backbones.spec import STOCK_STRIDE
from ssl_models.weights.card import model_card
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.into_transformers import into_original, original_on_the_hub, tower_alone
from ssl_models.weights.exports.resnets import RESNETS, ResNet
from ssl_models.weights.exports.to_timm import timm_files
from ssl_models.weights.exports.vits import ConfigAndTensors, as_transformers_vit
from ssl_models.weights.files import FILE_NAME
from ssl_models.weights.names import TRANSFORMERS_RESNET_NAMES, renamed

_IMPORTS = "import torch\nfrom transformers import AutoImageProcessor, AutoModel"
_NATIVE_CODE = """
model, processor = AutoModel.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder)
inputs = processor(rgb, do_resize=False, do_center_crop=False, return_tensors="pt")  # This one has the size already.
with torch.no_grad():
    features = model(**inputs).last_hidden_state
"""
_WRAPPED_CODE = """
model, processor = AutoModel.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder)
config = processor.data_config  # processor(image) also resizes.
inputs = (torch.from_numpy(rgb) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
with torch.no_grad():
    features = model(inputs.permute(2, 0, 1)[None]).last_hidden_state
"""


def to_transformers(trained: Trained) -> Export:
    """Return a backbone as a folder that transformers opens."""
    if trained.metadata.backbone.is_users_own:
        raise trained.refuse("transformers", "it is a network of your own, which that library cannot build")
    if trained.metadata.backbone.is_from_transformers:
        original = original_on_the_hub(trained.metadata)
        if original is not None:
            return into_original(trained, original)
        return tower_alone(trained, json.dumps(_processor_config(trained), indent=2).encode())
    size = trained.metadata.preprocessing.image_size
    native = _as_transformers_resnet(trained) or as_transformers_vit(trained)
    if native is None:
        return Export(
            files=timm_files(trained, "transformers"),
            needs=("transformers", "timm"),
            imports=_IMPORTS,
            code=_WRAPPED_CODE,
            size=size,
            notes=["This backbone is none of transformers' own ResNets and ViTs, so it opens it through timm."],
        )
    config, tensors = native
    files = {
        FILE_NAME: safetensors.torch.save(tensors, {"format": "pt"}),
        "config.json": json.dumps(config, indent=2).encode(),
        "preprocessor_config.json": json.dumps(_processor_config(trained), indent=2).encode(),
        "README.md": model_card(trained.metadata, "transformers", "`example.py` loads it.").encode(),
    }
    notes = []
    if config["model_type"] == "vit":
        notes.append("It has no pooler, so use `last_hidden_state[:, 0]` and not `pooler_output`.")
    return Export(files=files, needs=("transformers",), imports=_IMPORTS, code=_NATIVE_CODE, size=size, notes=notes)


def _as_transformers_resnet(trained: Trained) -> ConfigAndTensors | None:
    """Return the config.json and the tensors of transformers' ResNet, or None if that cannot express the backbone."""
    spec = trained.metadata.backbone
    form = RESNETS.get(spec.name)
    # Its ResNet has settings for the depth and the width, and for nothing else of a form.
    if form is None or form != ResNet(form.depth, scale=form.scale):
        return None
    if spec.small_stem or spec.arguments or spec.output_stride not in (None, STOCK_STRIDE):
        return None
    config = {
        "model_type": "resnet",
        "architectures": ["ResNetModel"],
        "layer_type": "bottleneck" if form.bottleneck else "basic",
        "embedding_size": form.stem_width,
        "depths": form.blocks,
        "hidden_sizes": form.widths,
        "downsample_in_bottleneck": False,
    }
    return config, renamed(trained.tensors, TRANSFORMERS_RESNET_NAMES)


def _processor_config(trained: Trained) -> dict[str, Any]:
    """Return the settings of an image processor that prepares images as the backbone's `Preprocessing` does."""
    preprocessing = trained.metadata.preprocessing
    mean, std = trained.mean_and_std()
    side = int(preprocessing.image_size / preprocessing.crop_share)  # Before the crop.
    return {
        "image_processor_type": "BitImageProcessor",  # The plain one that resizes and then crops the centre.
        "size": {"height": side, "width": side} if preprocessing.crop_mode == "squash" else {"shortest_edge": side},
        "resample": Image.Resampling[preprocessing.interpolation.upper()].value,
        "crop_size": {"height": preprocessing.image_size, "width": preprocessing.image_size},
        "image_mean": mean,
        "image_std": std,
    }
