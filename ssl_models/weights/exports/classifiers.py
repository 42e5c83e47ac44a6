"""A classifier with its head, its classes and its preprocessing, as ONNX or as a folder for timm and transformers."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ssl_models.backbones.building import create_backbone
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Crop
from ssl_models.nn.classifier import probabilities_of
from ssl_models.weights.card import model_card
from ssl_models.weights.classifiers import Head, read_head
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.to_onnx import CannotTrace, onnx_bytes
from ssl_models.weights.exports.to_timm import timm_files
from ssl_models.weights.exports.writing import ready_for, write_files
from ssl_models.weights.files import FILE_NAME, on_cpu
from ssl_models.weights.start import read_described

_ONNX_CODE = """
session = onnxruntime.InferenceSession(f"{{folder}}/model.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
inputs = ((rgb / 255 - {mean}) / {std}).transpose(2, 0, 1)[None].astype(np.float32)
(probabilities,) = session.run(["probabilities"], {{"images": inputs}})
"""
_TIMM_CODE = """
model = timm.create_model(f"local-dir:{{folder}}", pretrained=True).eval()
classes = model.pretrained_cfg["label_names"]
config = timm.data.resolve_model_data_config(model)
{inputs}
probabilities = model(inputs[None]).{activation}
"""
_PIPELINE_CODE = """
classify = pipeline("image-classification", folder, device="cpu")
classes = list(classify.model.config.id2label.values())
scores = {answer["label"]: answer["score"] for answer in classify(Image.fromarray(photo), top_k=len(classes))}
probabilities = np.array([[scores[name] for name in classes]])
"""
_TRANSFORMERS_CODE = """
classify = pipeline("image-classification", folder, device="cpu")  # classify(file) also crops and resizes.
classes = list(classify.model.config.id2label.values())
config = classify.image_processor.data_config
{inputs}
probabilities = classify.model(inputs[None]).logits.{activation}
"""
_BY_TIMMS_TRANSFORM = "inputs = timm.data.create_transform(**config)(Image.fromarray(photo))"
_BY_HAND = (
    'inputs = ((torch.from_numpy(rgb) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"]))'
    ".permute(2, 0, 1)"
)


class _LogitsAndProbabilities(nn.Module):
    """A classifier that gives both."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(self.backbone(images))
        return probabilities_of(logits, self.head.classes.is_multi_label), logits


@dataclass(frozen=True)
class TrainedClassifier(Trained):
    """A classifier that is to be exported."""

    head: Head

    @property
    def tensors(self) -> dict[str, Tensor]:
        """A new copy of the backbone's tensors and the head's."""
        return on_cpu(nn.Sequential(self.backbone, self.head).state_dict())

    def expected(self, images: Tensor) -> list[Tensor]:
        """Return the probabilities of the classes."""
        return [_LogitsAndProbabilities(self.backbone, self.head)(images)[0]]

    @property
    def activation(self) -> str:
        """The call of a tensor's method that turns its logits into probabilities."""
        return "sigmoid()" if self.head.classes.is_multi_label else "softmax(1)"

    @property
    def takes_whole_photos(self) -> bool:
        """Whether other libraries' own transforms prepare its images just as we do. For a crop they resize first."""
        preprocessing = self.metadata.preprocessing
        return preprocessing.crop == "whole" and not preprocessing.values


def head_of(location: str) -> Head | None:
    """Return the head of the weights at `location`, or None if they are no classifier's."""
    file, tensors, metadata = read_described(location)
    return read_head(file, tensors, metadata) if metadata.kind == "classifier" else None


def write_classifier(
    backbone: Trained, head: Head, name: str, folder: Path, check: bool, python: str | None, crop: Crop | None
) -> None:
    """Export a classifier in one of the `FORMATS_WITH_A_HEAD`. The other arguments are those of `write_export`."""
    backbone = ready_for(backbone, name, folder, crop)
    trained = TrainedClassifier(backbone.backbone, backbone.metadata, head)
    export = replace(FORMATS_WITH_A_HEAD[name](trained), fits_image=True, results="[probabilities]")
    write_files(trained, export, {"format": name, "classes": list(head.classes.names)}, folder, check, python)


def _to_onnx(trained: TrainedClassifier) -> Export:
    size = trained.metadata.preprocessing.image_size
    module = _LogitsAndProbabilities(trained.backbone, trained.head)
    classes = json.dumps(trained.head.classes.names)
    try:
        content = onnx_bytes(trained, module, ["probabilities", "logits"], (size, size), False, classes=classes)
    except CannotTrace as error:
        name = trained.metadata.backbone.name
        raise UserError(f"torch cannot write this {name} as ONNX ({error}). Use ssl_models.load.") from None
    mean, std = trained.mean_and_std()
    return Export(
        files={"model.onnx": content},
        needs=("onnxruntime",),
        imports="import json\nimport onnxruntime",
        code=_ONNX_CODE.format(mean=mean, std=std),
        size=size,
        notes=[f"It takes images of {size}x{size} pixels, and gives probabilities and logits."],
    )


def _to_timm(trained: TrainedClassifier) -> Export:
    inputs = _BY_TIMMS_TRANSFORM if trained.takes_whole_photos else _BY_HAND
    return Export(
        files=_folder_files(trained, "timm"),
        needs=("timm",),
        imports="import timm\nimport torch",
        code=_TIMM_CODE.format(inputs=inputs, activation=trained.activation),
        size=trained.metadata.preprocessing.image_size,
    )


def _to_transformers(trained: TrainedClassifier) -> Export:
    by_hand = _TRANSFORMERS_CODE.format(inputs=_BY_HAND, activation=trained.activation)
    return Export(
        files=_folder_files(trained, "transformers"),
        needs=("transformers", "timm"),
        imports="import torch\nfrom transformers import pipeline",
        code=_PIPELINE_CODE if trained.takes_whole_photos else by_hand,
        size=trained.metadata.preprocessing.image_size,
        notes=["transformers opens it through timm, which must be installed too."],
    )


FORMATS_WITH_A_HEAD: dict[str, Callable[[TrainedClassifier], Export]] = {
    "onnx": _to_onnx,
    "timm": _to_timm,
    "transformers": _to_transformers,
}


def _folder_files(trained: TrainedClassifier, library: str) -> dict[str, bytes]:
    """Return the files of a timm folder, which transformers opens too."""
    if trained.metadata.backbone.is_users_own:
        raise UserError(f"{library} cannot give a head to a network of your own. Use --format onnx.")
    backbone = Trained(trained.backbone, trained.metadata)
    classes = trained.head.classes
    config = json.loads(timm_files(backbone, library)["config.json"])
    config["num_classes"] = config["pretrained_cfg"]["num_classes"] = len(classes.names)
    config["label_names"] = list(classes.names)
    config["problem_type"] = f"{'multi' if classes.is_multi_label else 'single'}_label_classification"
    tensors = backbone.tensors
    tensors |= _head_in_timm(trained, tensors)
    card = model_card(replace(trained.metadata, kind="classifier"), library, "`example.py` loads it.")
    return {
        FILE_NAME: safetensors.torch.save(tensors, {"format": "pt"}),
        "config.json": json.dumps(config, indent=2).encode(),
        "README.md": card.encode(),
    }


def _head_in_timm(trained: TrainedClassifier, backbone_tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the head under the names, and in the shapes, that timm's network with so many classes has for it.

    It may be a 1x1 convolution. A distilled DeiT averages two heads, and gets this one as both.
    """
    with torch.device("meta"):
        network: Any = create_backbone(trained.metadata.backbone)
        network.reset_classifier(trained.head.out_features)
    head = on_cpu(trained.head.state_dict())
    tensors = {}
    for name, wanted in network.state_dict().items():
        if name in backbone_tensors:
            continue
        values = head.get(name.rpartition(".")[2])
        if values is None or values.numel() != wanted.numel():
            raise UserError(f"timm's head for {trained.metadata.backbone.name} is no linear layer. Use --format onnx.")
        tensors[name] = values.reshape(wanted.shape).clone()
    return tensors
