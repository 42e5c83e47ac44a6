"""Contrastive losses over logits (B, 1 + K): each anchor's cosine with its positive, and then with the bank."""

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

    def __call__(self, cosines: Tensor, first_row: Tensor, left_out: Tensor | None = None) -> Tensor:
        """The mean over rows. `first_row`, (B,), marks row 0 of the whole batch. `left_out` is (B, K)."""
        logits = cosines / self.temperature
        positive, negatives = logits[:, :1], logits[:, 1:]
        if self.name == "circle_paper":
            positive, negatives = self._as_positive(positive), self._as_negative(negatives)
        elif self.name == "circle_reference":
            positive, negatives = (
                torch.where(first_row[:, None], self._as_positive(x), self._as_negative(x))
                for x in (positive, negatives)
            )
        if left_out is not None:
            negatives = negatives.masked_fill(left_out, -torch.inf)
        return -torch.cat([positive, negatives], 1).log_softmax(1)[:, 0].mean()

    def _as_positive(self, logits: Tensor) -> Tensor:
        return self.gamma * (1 + self.margin - logits.detach()).clamp(min=0) * (logits - (1 - self.margin))

    def _as_negative(self, logits: Tensor) -> Tensor:
        return self.gamma * (logits.detach() + self.margin).clamp(min=0) * (logits - self.margin)
