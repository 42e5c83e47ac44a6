"""A backbone with a linear layer that tells classes apart."""

import torch
from torch import Tensor, nn

from ssl_models.nn.precision import at_least_float32


class StandardizeFeatures(nn.Module):
    """Gives features a fixed centre and scale, so that one learning rate of the head suits any backbone."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        """Return the (B, D) features less the mean, divided by the scale."""
        return (features - self.mean) / self.scale


class BackboneWithHead(nn.Module):
    """The layers of a classifier. A subclass says what `forward` returns.

    Args:
        backbone: Maps images to pooled features.
        width: The length of those features.
        classes: How many classes there are.
        standardizes: Whether the features are centred and scaled before the linear layer.
    """

    def __init__(self, backbone: nn.Module, width: int, classes: int, standardizes: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.standardize = StandardizeFeatures(width) if standardizes else nn.Identity()
        self.classifier = nn.Linear(width, classes)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.zeros_(self.classifier.bias)

    def logits(self, images: Tensor) -> Tensor:
        """Return the (B, classes) logits of (B, C, H, W) images."""
        features = at_least_float32(self.backbone(images))
        # Half precision would round the logits of close classes to ties.
        with torch.autocast(images.device.type, enabled=False):
            return self.classifier(self.standardize(features))


def probabilities_of(logits: Tensor, is_multi_label: bool) -> Tensor:
    """Return the (B, K) probabilities of the classes. Unless an image may have several, each row sums to 1."""
    return logits.sigmoid() if is_multi_label else logits.softmax(1)


def decide(logits: Tensor, is_multi_label: bool) -> tuple[Tensor, Tensor]:
    """Return (B, K) booleans for the predicted classes, and the (B,) probability that exactly those are right."""
    probabilities = probabilities_of(logits, is_multi_label)
    if is_multi_label:
        return probabilities > 0.5, torch.maximum(probabilities, 1 - probabilities).prod(1)
    confidences, likeliest = probabilities.max(1)
    return likeliest[:, None] == torch.arange(logits.shape[1], device=logits.device), confidences
