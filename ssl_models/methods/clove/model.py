"""CLoVE's student and teacher."""

from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from ssl_models.backbones.adapters import adapt
from ssl_models.methods.clove.attention import CellAttention
from ssl_models.methods.clove.config import CloveModelConfig
from ssl_models.methods.clove.loss import clove_loss
from ssl_models.nn.frozen import move_towards
from ssl_models.nn.precision import unit_length


class Clove(nn.Module):
    """A student that predicts, cell by cell, a slowly moving teacher's embedding of the same place.

    Args:
        backbone: A module whose `forward_features` maps (B, C, H, W) to (B, `width`, h, w), or one of timm's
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
        """Return the scalar "loss" and its terms.

        Args:
            views: The global views (2 * B, C, S, S) and, if any, the local ones (L * B, C, s, s), view-major.
                Each is one batch for BatchNorm.
            boxes: (2 + L, B, 4) the place of each view in its image.
        """
        # The teacher goes first, so its activations are freed before the student's pile up.
        teacher = self.teacher_map(views[0])
        students = [self.student_map(images) for images in views]
        return self.loss(students, teacher, boxes)

    def loss(self, students: Sequence[Tensor], teacher: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms, from the maps and boxes that `clove_loss` describes."""
        return clove_loss(students, teacher, boxes, self.config.positive_ratio, self.config.positive_weight)

    def student_map(self, images: Tensor) -> Tensor:
        """Return the student's (B, D, h, w) embeddings of the cells, of unit length over D."""
        cells = _project(self.backbone, self.projector, images)
        predicted = unit_length(self.predictor(cells.flatten(1, 2)))
        return predicted.view(cells.shape).permute(0, 3, 1, 2)

    @torch.no_grad()
    def teacher_map(self, images: Tensor) -> Tensor:
        """Return the teacher's (B, D, h, w) embeddings of the cells, of unit length over D."""
        cells = _project(self.teacher_backbone, self.teacher_projector, images)
        return unit_length(cells).permute(0, 3, 1, 2)

    def attention(self, images: Tensor) -> Tensor:
        """Return the predictor's (B, h * w, h * w) attention, averaged over its heads."""
        cells = _project(self.backbone, self.projector, images)
        return self.predictor.weights(cells.flatten(1, 2))

    def update_teacher(self, momentum: float, applied: Tensor | bool = True) -> None:
        """Average the student's parameters into the teacher, unless the optimizer step was not `applied`.

        The teacher keeps BatchNorm statistics of its own.
        """
        teacher = [*self.teacher_backbone.parameters(), *self.teacher_projector.parameters()]
        student = [*self.backbone.parameters(), *self.projector.parameters()]
        # A skipped step moves the teacher by zero, since an `if` on a tensor would make the host wait.
        one_or_zero = applied.to(teacher[0].dtype) if isinstance(applied, Tensor) else float(applied)
        move_towards(teacher, student, one_or_zero * (1 - momentum))

    def reset_teacher(self) -> None:
        """Give the teacher the student's weights, and turn off its stochastic depth."""
        self.teacher_backbone.load_state_dict(self.backbone.state_dict())
        self.teacher_projector.load_state_dict(self.projector.state_dict())
        for layer in self.teacher_backbone.modules():
            if isinstance(layer, DropPath):
                layer.drop_prob = 0.0


def _project(backbone: nn.Module, projector: nn.Module, images: Tensor) -> Tensor:
    """Return the projected cells, (B, h, w, D). With channels-last maps the reshapes copy nothing."""
    cells = adapt(backbone).features(images).map
    return projector(cells.flatten(0, 2)).unflatten(0, cells.shape[:3])
