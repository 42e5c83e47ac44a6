"""The classifier as it is trained."""

from torch import Tensor

from ssl_models.methods.classifier.build import ClassifierSetup
from ssl_models.methods.classifier.loss import cross_entropies, prior_offsets
from ssl_models.nn.classifier import BackboneWithHead


class LearningClassifier(BackboneWithHead):
    """The backbone of a `setup`, with a linear head and a loss."""

    offsets: Tensor
    """(K,) what is added to the logits in the loss, so that rare classes are not neglected."""

    def __init__(self, setup: ClassifierSetup) -> None:
        parts = setup.data.parts
        super().__init__(setup.backbone, setup.width, len(parts.classes.names), setup.config.fits_first_head)
        self.is_multi_label = parts.classes.is_multi_label
        balance = setup.config.head.balance
        offsets = prior_offsets(parts.train.class_counts(), len(parts.train.images), balance, self.is_multi_label)
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" of (B, C, S, S) images, which have the classes in the (B, K) boolean `targets`."""
        return self.loss(self.logits(images), targets)

    def loss(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" of (B, K) logits."""
        return {"loss": cross_entropies(logits + self.offsets, targets, self.is_multi_label).mean()}
