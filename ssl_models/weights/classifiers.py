"""A classifier's stored weights: its classes, its head, and the network that they make."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.nn.classifier import probabilities_of
from ssl_models.weights.files import FILE_NAME, ModelMetadata
from ssl_models.weights.loading import build_backbone

SEPARATOR = ";"
"""Stands between an image's classes, where it has several."""


@dataclass(frozen=True)
class Classes:
    """What a classifier tells apart."""

    names: tuple[str, ...]
    """In the order of its logits."""

    is_multi_label: bool
    """Whether an image may have any number of them, and not exactly one."""

    def joined(self, is_present: Tensor) -> str:
        """Return as one text the classes that (K,) booleans select."""
        return SEPARATOR.join(self.names[index] for index in is_present.nonzero()[:, 0].tolist())


class ClassifierMetadata(ModelMetadata):
    """The metadata of a run that delivers a classifier."""

    @classmethod
    def of(cls, backbone: ModelMetadata, classes: Classes) -> "ClassifierMetadata":
        """Return that of a model which keeps the `backbone`, and a linear layer in its attribute `classifier`."""
        values = {field.name: getattr(backbone, field.name) for field in fields(backbone)}
        network = {"legend": list(classes.names), "is_multi_label": classes.is_multi_label}
        return cls(**{**values, "kind": "classifier", "network": network})

    def usage(self, folder: Path) -> str:
        """Return the text that says where the classifier is, and how to use it."""
        return (
            f"The classifier is in {folder / FILE_NAME}. predict_classes.py applies it to a folder, and "
            f"export_weights.py writes it as ONNX. To load it:\n\n"
            f"import ssl_models, torch\nclassifier = ssl_models.load({str(folder)!r})\n"
            f"logits = classifier(torch.randn(1, {self.backbone.channels}, {self.preprocessing.image_size}, "
            f"{self.preprocessing.image_size}))  # In the order of classifier.classes.\n"
        )


class Head(nn.Linear):
    """A trained linear layer from a backbone's pooled features to the logits of its `classes`."""

    def __init__(self, weight: Tensor, bias: Tensor, classes: Classes) -> None:
        super().__init__(weight.shape[1], weight.shape[0], device="meta")
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)
        self.classes = classes

    def forward(self, features: Tensor) -> Tensor:
        """Return the (B, K) logits of (B, D) features, in the head's own precision."""
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.weight.dtype))


class Classifier(nn.Module):
    """A trained classifier, which maps normalised images (B, C, H, W) to calibrated logits (B, K).

    Attributes:
        classes: The K names, in the order of the logits.
        is_multi_label: Whether an image may have any number of the classes.
    """

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.classes = list(head.classes.names)
        self.is_multi_label = head.classes.is_multi_label

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def probabilities(self, images: Tensor) -> Tensor:
        """Return the (B, K) probabilities of the classes."""
        return probabilities_of(self(images), self.is_multi_label)


def read_head(source: object, tensors: Mapping[str, Tensor], metadata: ModelMetadata) -> Head:
    """Return a classifier's head, with any standardisation of the features folded in. Messages name it `source`."""
    if metadata.kind != "classifier":
        what = {
            "backbone": "a backbone without classes",
            "multitask": "a multi-task network",
            "video": "a video encoder",
        }
        raise UserError(
            f"{source} opens as {what[metadata.kind]}. Give the folder of a run of train_classifier.py, which makes a "
            "classifier from labelled images and any --weights."
        )
    try:
        classes = Classes(tuple(metadata.network["legend"]), metadata.network["is_multi_label"])
        weight = tensors["classifier.weight"]
        bias = tensors["classifier.bias"]
    except KeyError as error:
        raise UserError(f"{source} describes a classifier, and lacks its {error}. Copy it again.") from None
    if "standardize.mean" in tensors:
        weight = weight / tensors["standardize.scale"]
        bias = bias - weight @ tensors["standardize.mean"]
    dtype = torch.get_default_dtype()
    return Head(weight.to(dtype), bias.to(dtype), classes)


def build_classifier(file: Path, tensors: Mapping[str, Tensor], metadata: ModelMetadata) -> Any:
    """Return the `Classifier` that the tensors of `file` hold, in eval mode."""
    head = read_head(file, tensors, metadata)
    return Classifier(build_backbone(file, tensors, metadata), head).eval()
