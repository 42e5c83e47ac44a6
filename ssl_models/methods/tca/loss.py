"""TCA's contrastive losses, over each anchor's cosine with its positive and with a bank of negatives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ssl_models.methods.tca.spec import LossName


@dataclass(frozen=True, kw_only=True)
class ContrastiveLoss:
    """InfoNCE, or Circle loss (Sun et al. 2020).

    Circle loss rescales positives by one rule and negatives by another. The paper's form takes column 0 for the
    positives. Both of the authors' programs take row 0 of the batch, and that form is "circle_reference".
    """

    name: LossName
    temperature: float
    margin: float = 0.25
    gamma: float = 256

    def __call__(self, cosines: Tensor, is_first_row: Tensor, left_out: Tensor | None = None) -> Tensor:
        """Return the scalar mean of the anchors' losses.

        Args:
            cosines: (B, 1 + K): each anchor's cosine with its positive, and then with the K negatives.
            is_first_row: (B,), true for row 0 of the step's whole batch. Only "circle_reference" reads it.
            left_out: (B, K), true for the negatives that do not count for an anchor.
        """
        logits = cosines / self.temperature
        positive = logits[:, :1]
        negatives = logits[:, 1:]
        if self.name == "circle_paper":
            positive = self._rescale_as_positive(positive)
            negatives = self._rescale_as_negative(negatives)
        elif self.name == "circle_reference":
            positive = self._rescale_by_row(positive, is_first_row)
            negatives = self._rescale_by_row(negatives, is_first_row)
        if left_out is not None:
            negatives = negatives.masked_fill(left_out, -torch.inf)
        return -torch.cat([positive, negatives], 1).log_softmax(1)[:, 0].mean()

    def _rescale_as_positive(self, logits: Tensor) -> Tensor:
        weight = (1 + self.margin - logits.detach()).clamp(min=0)
        return self.gamma * weight * (logits - (1 - self.margin))

    def _rescale_as_negative(self, logits: Tensor) -> Tensor:
        weight = (logits.detach() + self.margin).clamp(min=0)
        return self.gamma * weight * (logits - self.margin)

    def _rescale_by_row(self, logits: Tensor, is_first_row: Tensor) -> Tensor:
        return torch.where(is_first_row[:, None], self._rescale_as_positive(logits), self._rescale_as_negative(logits))
