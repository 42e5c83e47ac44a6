"""What a finished run leaves: `model.safetensors` and the `backbone/` folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ssl_models.nn.backbones import VGGFACE2, create_backbone
from ssl_models.storage import write_atomically
from ssl_models.weights.files import FILE_NAME, FORMAT_VERSION, Description, serialize, with_prefix
from ssl_models.weights.loading import timm_config

BACKBONE_FOLDER = "backbone"


def export_run(folder: Path, tensors: Mapping[str, Tensor], description: Description) -> None:
    whole = serialize(tensors, description)
    backbone = serialize(with_prefix(tensors, description.prefix), replace(description, prefix=""))
    write_atomically(folder / BACKBONE_FOLDER / FILE_NAME, backbone)
    write_atomically(folder / BACKBONE_FOLDER / "config.json", _config(description).encode())
    write_atomically(folder / BACKBONE_FOLDER / "README.md", _model_card(description).encode())
    write_atomically(folder / FILE_NAME, whole)


def loading_snippet(path: Path | str, description: Description) -> str:
    size = description.preprocessing.image_size
    return (
        "import ssl_models, torch\n"
        f"backbone = ssl_models.load({str(path)!r})\n"
        f"features = backbone(torch.randn(1, 3, {size}, {size}))"
    )


def _config(description: Description) -> str:
    spec = description.backbone
    architecture, arguments = spec.timm_arguments()
    size = description.preprocessing.image_size
    with torch.device("meta"):
        backbone = create_backbone(spec).eval()
        # The VGGFace2 form gives more features for larger images.
        width = backbone(torch.empty(1, 3, size, size)).shape[1] if spec.name == VGGFACE2 and size > 194 else None
    config = {
        # A form that timm cannot build gets a name that timm refuses, not the nearest one that it would misload.
        "architecture": architecture if spec.opens_in_timm else f"ssl_models_{spec.name}",
        "num_classes": 0,
        "num_features": width or backbone.num_features,
        **({"model_args": arguments} if arguments and spec.opens_in_timm else {}),
        "pretrained_cfg": timm_config(backbone, description.preprocessing),
        "format_version": FORMAT_VERSION,
    }
    return json.dumps(config, indent=2) + "\n"


def _model_card(description: Description) -> str:
    spec, pixels = description.backbone, description.preprocessing
    if spec.opens_in_timm:
        in_timm = (
            "timm opens it too:\n\n```python\nimport timm\n"
            'backbone = timm.create_model("local-dir:.", pretrained=True).eval()\n```'
        )
    else:
        in_timm = "timm cannot express this form, so only `ssl_models.load` opens it."
    side = "each side of an image" if pixels.crop_mode == "squash" else "each image's shorter side"
    stride = (
        f"`forward_features` gives the feature map, with one cell for every {spec.output_stride} pixels. A network "
        "built with another stride loads these weights without complaint and gives other features.\n"
    )
    return f"""---
tags: [image-feature-extraction, self-supervised-learning{", timm" if spec.opens_in_timm else ""}]
---
# {spec.name}, trained with {description.method}

A backbone without a classifier, after {description.step:,} steps. From inside this folder:

```python
{loading_snippet(".", description)}
```

{in_timm}

It takes RGB values in 0..1, less the mean {pixels.mean} and divided by the deviation {pixels.std}.
It was evaluated on the central {pixels.crop_share:.1%} of {side}, resized to {pixels.image_size} pixels \
({pixels.interpolation}).
{stride if spec.output_stride else ""}"""
