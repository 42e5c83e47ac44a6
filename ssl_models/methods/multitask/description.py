"""What is stored with a multi-task network's weights."""

from dataclasses import replace
from pathlib import Path

from ssl_models.methods.multitask.spec import NetworkSpec
from ssl_models.nn.backbones import BackboneSpec
from ssl_models.nn.swins import SWINS
from ssl_models.preprocessing import Preprocessing
from ssl_models.weights.export import BACKBONE_FOLDER
from ssl_models.weights.files import FILE_NAME, Description

METHODS = {"multi_decoder": "Multi-decoder", "pgt": "PGT", "tit": "TIT"}
_CITATIONS = {
    "pgt": "Lu, Sirejiding, Ding, Wang and Lu, Prompt Guided Transformer for Multi-Task Dense Prediction, 2024",
    "tit": "Lu et al., Task Indicating Transformer for Task-conditional Dense Predictions, 2024",
}
_SWIN_SIZE = 224


class _NetworkDescription(Description):
    def usage(self, folder: Path) -> str:
        encoder = "" if self.prefix is None else f", and its encoder in {folder / BACKBONE_FOLDER}"
        height, width = self.network["image_size"]
        return (
            f"The network is in {folder / FILE_NAME}{encoder}. predict_multitask.py applies it to a folder. "
            f"To load it:\n\nimport ssl_models, torch\nnetwork = ssl_models.load({str(folder)!r})\n"
            f"outputs = network(torch.randn(1, 3, {height}, {width}))\n"
        )


def describe(architecture: str, backbone: BackboneSpec, spec: NetworkSpec, pixels: Preprocessing) -> Description:
    """The preprocessing's size is the one that the exported encoder is built for."""
    size = _SWIN_SIZE if backbone.name in SWINS else min(spec.image_size)
    return _NetworkDescription(
        kind="multitask",
        method=METHODS[architecture],
        citation=_CITATIONS.get(architecture, ""),
        backbone=replace(backbone, image_size=size) if backbone.name in SWINS else backbone,
        prefix="backbone." if spec.has_plain_encoder else None,
        preprocessing=replace(Preprocessing.for_size(size), mean=pixels.mean, std=pixels.std),
        network=spec.to_json(),
    )
