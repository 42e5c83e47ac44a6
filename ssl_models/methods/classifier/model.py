"""The classifier as it is trained."""

from typing import NamedTuple

from torch import Tensor, nn

from ssl_models.methods.classifier.loss import cross_entropies
from ssl_models.nn.classifier import BackboneWithHead


class HeadSpec(NamedTuple):
    """What the data and the settings say about a classifier's head."""

    offsets: Tensor
    """(K,) what is added to the logits in the loss, so that rare classes are not neglected."""

    is_multi_label: bool

    standardizes: bool
    """Whether the features are centred and scaled first, as for a head that starts fitted to them."""


class LearningClassifier(BackboneWithHead):
    """A backbone that gives `width` features, with a linear head and a loss."""

    offsets: Tensor

    def __init__(self, backbone: nn.Module, width: int, head: HeadSpec) -> None:
        super().__init__(backbone, width, len(head.offsets), head.standardizes)
        self.is_multi_label = head.is_multi_label
        self.register_buffer("offsets", head.offsets, persistent=False)

    def forward(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" of (B, C, S, S) images, which have the classes in the (B, K) boolean `targets`."""
        return self.loss(self.logits(images), targets)

    def loss(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" of (B, K) logits."""
        return {"loss": cross_entropies(logits + self.offsets, targets, self.is_multi_label).mean()}
