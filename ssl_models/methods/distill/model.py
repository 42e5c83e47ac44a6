"""The student and its heads. The teacher is no part of it, and so enters no checkpoint."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.features import features
from ssl_models.methods.distill import loss
from ssl_models.methods.distill.config import DistillLossConfig
from ssl_models.nn.precision import at_least_float32
from ssl_models.nn.projector import small_linear

_GLOBAL = {"features": loss.global_features_loss, "relations": loss.global_relations_loss}
_DENSE = {"features": loss.dense_features_loss, "relations": loss.dense_relations_loss}


class Student(nn.Module):
    """`pooled` and `cells` each give the backbone's width and the teacher's. Without `cells` there is no dense loss."""

    queue: Tensor
    """The teacher's features from earlier steps, the newest first. Unfilled rows are zero."""

    def __init__(
        self, backbone: Any, pooled: tuple[int, int], cells: tuple[int, int] | None, config: DistillLossConfig
    ) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        self.global_head = small_linear(*pooled)
        self.dense_head = None if cells is None else small_linear(*cells)
        self.register_buffer("queue", torch.zeros(config.queue_size or 0, pooled[1]))

    def forward(self, images: Tensor, pooled: Tensor, cells: Tensor | None, of_step: Tensor) -> dict[str, Tensor]:
        """The teacher gave (B, D) `pooled` and (B, h, w, D) `cells` for these images, and `of_step` for the step's."""
        own = features(self.backbone, images)
        predicted = self.global_head(own.pooled)
        dense = None if self.dense_head is None else self.dense_head(own.map)
        with torch.autocast(images.device.type, enabled=False):
            whole = _GLOBAL[self.config.global_loss](predicted, pooled, torch.cat([of_step, self.queue]))
            if dense is None or cells is None:
                return {"loss": whole}
            dense = F.interpolate(at_least_float32(dense).permute(0, 3, 1, 2), cells.shape[1:3], mode="bilinear")
            local = _DENSE[self.config.dense_loss or "relations"](
                dense.flatten(2).mT, at_least_float32(cells).flatten(1, 2)
            )
        return {"loss": whole + (self.config.dense_weight or 0) * local, "global_loss": whole, "dense_loss": local}

    def remember(self, of_step: Tensor, applied: Tensor) -> None:
        """The step's features enter the queue, unless the optimizer step was not `applied`."""
        self.queue.copy_(torch.where(applied, torch.cat([of_step, self.queue])[: len(self.queue)], self.queue))
