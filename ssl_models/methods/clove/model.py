"""CLoVE's student and teacher."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.features import features
from ssl_models.methods.clove.config import CloveModelConfig
from ssl_models.methods.clove.loss import clove_loss
from ssl_models.nn.frozen import move_towards
from ssl_models.nn.precision import unit_length


class CellAttention(nn.Module):
    """One multi-head self-attention layer over the cells of a view: no residual, position code or norm.

    With a `temperature` it is normalized attention, whose logits are cosine / temperature.
    """

    def __init__(self, width: int, heads: int, temperature: float | None = None, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.temperature, self.dropout = heads, temperature, dropout
        self.scale = (width // heads) ** -0.5 if temperature is None else 1 / temperature
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        # As nn.MultiheadAttention starts, which the authors use.
        nn.init.xavier_uniform_(self.qkv.weight)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.output.bias)

    def forward(self, cells: Tensor) -> Tensor:
        """(B, N, D) -> (B, N, D)."""
        query, key, value = self._split(cells)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, scale=self.scale)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def weights(self, cells: Tensor) -> Tensor:
        """(B, N, D) -> (B, N, N): how much each row's cell attends to each column's, averaged over heads."""
        query, key, _ = self._split(cells)
        return torch.softmax(query @ key.mT * self.scale, dim=-1).mean(1)

    def _split(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.qkv(cells).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.temperature is not None:
            query, key = unit_length(query).to(value.dtype), unit_length(key).to(value.dtype)
        return query, key, value


class Clove(nn.Module):
    """A student that predicts, cell by cell, a slowly moving teacher's embedding of the same place.

    Args:
        backbone: A module whose `forward_features` maps (B, 3, H, W) to (B, `width`, h, w), or one of timm's
            ViTs or Swins.
        width: Channels of that map.
        config: The heads and the loss.
    """

    def __init__(self, backbone: nn.Module, width: int, config: CloveModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.projector = nn.Sequential(
            OrderedDict(
                linear1=nn.Linear(width, config.projector_width, bias=False),
                bn1=nn.BatchNorm1d(config.projector_width),
                relu=nn.ReLU(inplace=True),
                linear2=nn.Linear(config.projector_width, config.embedding_size, bias=False),
                bn2=nn.BatchNorm1d(config.embedding_size, affine=False),
            )
        )
        self.predictor = CellAttention(
            config.embedding_size, config.attention_heads, config.temperature, config.attention_dropout
        )
        self.teacher_backbone = deepcopy(backbone).requires_grad_(False)
        self.teacher_projector = deepcopy(self.projector).requires_grad_(False)

    def forward(self, views: Sequence[Tensor], boxes: Tensor) -> dict[str, Tensor]:
        """The loss and its terms; see `clove_loss`.

        Args:
            views: The global views (2 * B, 3, S, S) and, if any, the local ones (L * B, 3, s, s), view-major.
                Each is one batch for BatchNorm.
            boxes: (2 + L, B, 4).
        """
        # The teacher goes first, so its activations are freed before the student's pile up.
        teacher = self.teacher_map(views[0])
        students = [self.student_map(images) for images in views]
        return clove_loss(students, teacher, boxes, self.config.positive_ratio, self.config.positive_weight)

    def student_map(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, D, h, w), of unit length over D."""
        cells = _project(self.backbone, self.projector, images)
        return unit_length(self.predictor(cells.flatten(1, 2))).view(cells.shape).permute(0, 3, 1, 2)

    @torch.no_grad()
    def teacher_map(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, D, h, w), of unit length over D."""
        return unit_length(_project(self.teacher_backbone, self.teacher_projector, images)).permute(0, 3, 1, 2)

    def attention(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, h * w, h * w): the predictor's attention, averaged over heads."""
        return self.predictor.weights(_project(self.backbone, self.projector, images).flatten(1, 2))

    def update_teacher(self, momentum: float, applied: Tensor | bool = True) -> None:
        """Average the student's parameters into the teacher, unless the optimizer step was not `applied`.

        The teacher keeps BatchNorm statistics of its own.
        """
        teacher = [*self.teacher_backbone.parameters(), *self.teacher_projector.parameters()]
        student = [*self.backbone.parameters(), *self.projector.parameters()]
        share = applied.to(teacher[0].dtype) if isinstance(applied, Tensor) else float(applied)
        move_towards(teacher, student, share * (1 - momentum))

    def reset_teacher(self) -> None:
        """Make the teacher an exact copy of the student."""
        self.teacher_backbone.load_state_dict(self.backbone.state_dict())
        self.teacher_projector.load_state_dict(self.projector.state_dict())


def _project(backbone: Any, projector: nn.Module, images: Tensor) -> Tensor:
    """(B, 3, H, W) -> (B, h, w, D). With channels-last maps the reshapes copy nothing."""
    cells = features(backbone, images).map
    return projector(cells.flatten(0, 2)).unflatten(0, cells.shape[:3])
