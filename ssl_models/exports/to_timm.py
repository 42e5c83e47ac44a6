"""A folder that `timm.create_model` opens."""

import re

from ssl_models.exports.export import Export, Trained
from ssl_models.weights.export import backbone_files

_CODE = """
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)  # timm.data.create_transform(**config) also resizes.
inputs = (torch.from_numpy(rgb) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
features = model.forward_features(inputs.permute(2, 0, 1)[None])
"""


def timm_files(trained: Trained, consumer: str) -> dict[str, bytes]:
    if not trained.description.backbone.opens_in_timm:
        raise trained.refuse(consumer, "timm has no arguments for its stem or its strides")
    return backbone_files(trained.tensors, trained.description)


def to_timm(trained: Trained, _folder: str) -> Export:
    size = trained.description.preprocessing.image_size
    code = re.sub("  # timm.*", "", _CODE) if trained.description.preprocessing.values else _CODE
    return Export(
        files=timm_files(trained, "timm"), needs=("timm",), imports="import timm\nimport torch", code=code, size=size
    )
