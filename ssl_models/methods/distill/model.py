"""The student and its heads. The teacher is no part of it, and so enters no checkpoint."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.methods.distill.config import DistillLossConfig
from ssl_models.methods.distill.loss import (
    class_loss,
    dense_features_loss,
    dense_relations_loss,
    global_features_loss,
    global_relations_loss,
)
from ssl_models.nn.frozen import freeze
from ssl_models.nn.precision import at_least_float32
from ssl_models.nn.projector import small_linear
from ssl_models.weights.classifiers import Head

_GLOBAL_LOSSES = {"features": global_features_loss, "relations": global_relations_loss}
_DENSE_LOSSES = {"features": dense_features_loss, "relations": dense_relations_loss}


class FeatureWidths(NamedTuple):
    """The numbers of a network's features."""

    pooled: int

    map: int | None
    """None where there is no dense loss."""


class Outputs(NamedTuple):
    """What the teacher gives for some images, or what the student predicts of that."""

    pooled: Tensor
    """(B, D)."""

    map: Tensor | None
    """(B, h, w, D), or None where there is no dense loss."""


class Student(nn.Module):
    """A backbone with linear heads, which predict the teacher's pooled features and its feature map.

    Args:
        backbone: The network that learns.
        widths: Those of its features.
        teacher_widths: Those of the teacher's.
        config: The losses.
        teacher_head: That of a teacher which is a classifier. The student then has a `classifier` for its classes.
    """

    queue: Tensor
    """The teacher's pooled features from earlier steps, the newest first. Unfilled rows are zero."""

    def __init__(
        self,
        backbone: nn.Module,
        widths: FeatureWidths,
        teacher_widths: FeatureWidths,
        config: DistillLossConfig,
        teacher_head: Head | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.global_head = small_linear(widths.pooled, teacher_widths.pooled)
        self.dense_head = small_linear(widths.map, teacher_widths.map) if widths.map and teacher_widths.map else None
        self.teacher_head = None if teacher_head is None else freeze(teacher_head, stored=False)
        if teacher_head is not None:
            self.classifier = nn.Linear(widths.pooled, teacher_head.out_features)
        self.register_buffer("queue", torch.zeros(config.queue_size or 0, teacher_widths.pooled))

    def forward(self, images: Tensor, targets: Outputs, step_features: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms.

        Args:
            images: (B, C, S, S).
            targets: What the teacher gave for them.
            step_features: (N, D) the teacher's pooled features of the step's whole batch.
        """
        features = adapt(self.backbone).features(images)
        own_pooled = features.pooled
        pooled = self.global_head(own_pooled)
        feature_map = None if self.dense_head is None else self.dense_head(features.map)
        with torch.autocast(images.device.type, enabled=False):
            terms = self.loss(Outputs(pooled, feature_map), targets, torch.cat([step_features, self.queue]))
            if self.teacher_head is None:
                return terms
            logits = self.classifier(at_least_float32(own_pooled))
            divergence = class_loss(logits, self.teacher_head(targets.pooled), self.teacher_head.classes.is_multi_label)
            return {**terms, "loss": terms["loss"] + divergence, "class_loss": divergence}

    def loss(self, predicted: Outputs, targets: Outputs, others: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms. `others` are (N, D) recent pooled features of the teacher."""
        global_loss = _GLOBAL_LOSSES[self.config.global_loss](predicted.pooled, targets.pooled, others)
        if predicted.map is None or targets.map is None:
            return {"loss": global_loss}

        channels_first = at_least_float32(predicted.map).permute(0, 3, 1, 2)
        predicted_cells = F.interpolate(channels_first, targets.map.shape[1:3], mode="bilinear").flatten(2).mT
        target_cells = at_least_float32(targets.map).flatten(1, 2)
        dense_loss = _DENSE_LOSSES[self.config.dense_loss or "relations"](predicted_cells, target_cells)
        return {
            "loss": global_loss + (self.config.dense_weight or 0) * dense_loss,
            "global_loss": global_loss,
            "dense_loss": dense_loss,
        }

    def remember(self, step_features: Tensor, applied: Tensor) -> None:
        """Put the step's features into the queue, unless the optimizer step was not `applied`."""
        advanced = torch.cat([step_features, self.queue])[: len(self.queue)]
        self.queue.copy_(torch.where(applied, advanced, self.queue))
