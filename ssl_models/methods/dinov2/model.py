"""DINOv2's student and teacher."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ssl_models.backbones.features import features
from ssl_models.core.distributed import all_sum, process_count, process_index
from ssl_models.methods.dinov2.config import Dinov2ModelConfig
from ssl_models.methods.dinov2.loss import dino_loss, ibot_loss, koleo_loss, sinkhorn_offsets
from ssl_models.nn.frozen import freeze, move_towards
from ssl_models.nn.precision import at_least_float32, unit_length
from ssl_models.nn.projector import small_linear

MOST_LOGITS = 2**28
"""Held at once. Beyond this they are made for a block of images at a time, and again in the backward pass."""
_CENTRE_MOMENTUM = 0.9


class Masks(NamedTuple):
    hidden: Tensor
    """(2 * B, h, w): true where the student does not see a global view."""
    scored: Tensor
    """(B, M) indices into the patches of an image's two views: a random sample of the hidden ones, padded."""
    counts: Tensor
    """(B, M): false for the padding."""


class Views(NamedTuple):
    images: Sequence[Tensor]
    """The global views (2 * B, 3, S, S) and, if any, the local ones (L * B, 3, s, s), view-major."""
    masks: Masks


class Prototypes(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(nn.Linear(width, count, bias=False).weight.data)
        self.gains = nn.Parameter(torch.ones(count))

    def forward(self) -> Tensor:
        return self.gains[:, None] * F.normalize(self.directions)


class Head(nn.Module):
    """Gives unit vectors. Their products with `prototypes()` are the logits."""

    def __init__(self, width: int, config: Dinov2ModelConfig) -> None:
        super().__init__()
        hidden, last = config.head_width, config.bottleneck_width
        self.layers = nn.Sequential(
            small_linear(width, hidden), nn.GELU(), small_linear(hidden, hidden), nn.GELU(), small_linear(hidden, last)
        )
        self.prototypes = Prototypes(config.prototypes or 0, last)

    def forward(self, tokens: Tensor) -> Tensor:
        return unit_length(self.layers(tokens))


class Dinov2(nn.Module):
    """`backbone` is one of timm's plain ViTs. Call `make_teacher` once the student has its first weights."""

    centres: Tensor
    """(2, K): the running mean of the teacher's logits, for whole views and for patches."""
    temperature: Tensor
    """The teacher's, for the coming step."""

    def __init__(self, backbone: Any, width: int, views: int, config: Dinov2ModelConfig) -> None:
        super().__init__()
        self.config, self.views, self.backbone, self.head = config, views, backbone, Head(width, config)
        # Training it would take a backward pass through any frozen blocks.
        learns = backbone.patch_embed.proj.weight.requires_grad
        self.mask_token = nn.ParameterList([nn.Parameter(torch.zeros(width), requires_grad=learns)])
        self.register_buffer("centres", torch.zeros(2, config.prototypes or 0))
        self.register_buffer("temperature", torch.tensor(config.teacher_temperature[0]), persistent=False)

    def make_teacher(self) -> None:
        self.teacher_backbone, self.teacher_head = freeze(deepcopy(self.backbone)), freeze(deepcopy(self.head))

    def update_teacher(self, momentum: float, applied: Tensor) -> None:
        """Average what the student trains into the teacher, unless the optimizer step was not `applied`."""
        teacher = [*self.teacher_backbone.parameters(), *self.teacher_head.parameters()]
        student = [*self.backbone.parameters(), *self.head.parameters()]
        trained = [pair for pair in zip(teacher, student, strict=True) if pair[1].requires_grad]
        move_towards([x for x, _ in trained], [x for _, x in trained], applied.to(teacher[0].dtype) * (1 - momentum))

    def forward(self, views: Views) -> dict[str, Tensor]:
        return self.loss(self.embed(views))

    def embed(self, views: Views) -> Tensor:
        """(B, rows, D + 1). For the teacher and then the student, the rows are its views and the scored patches.

        The last column says whether a row counts.
        """
        (large, *small), masks = views
        with torch.no_grad():
            teacher = features(self.teacher_backbone, large)
            found = [teacher.pooled, teacher.map]
        student = features(self.backbone, large, masks.hidden, self.mask_token[0])
        found += [student.pooled, *(features(self.backbone, images).pooled for images in small), student.map]
        parts = []
        for tokens in found:
            by_image = tokens.unflatten(0, (-1, len(masks.scored))).transpose(0, 1).flatten(1, -2)
            if tokens.ndim == 2:
                parts.append(F.pad(by_image, (0, 1), value=1))
            else:
                scored = by_image.take_along_dim(masks.scored[..., None], dim=1)
                parts.append(torch.cat([scored, masks.counts[..., None].to(scored.dtype)], dim=2))
        return at_least_float32(torch.cat(parts, dim=1))

    def loss(self, tokens: Tensor) -> dict[str, Tensor]:
        taught_rows = (tokens.shape[1] - self.views + 2) // 2
        taught, counts = tokens[:, :taught_rows, :-1].detach(), tokens[:, :taught_rows, -1].detach()
        own, processes = tokens[:, taught_rows:, :-1], process_count()
        block = max(MOST_LOGITS // (own.shape[1] * self.centres.shape[1]), 1)
        with torch.no_grad():
            teacher, teachers_prototypes = self.teacher_head(taught), self.teacher_head.prototypes()
            offsets = self._offsets(teacher, teachers_prototypes, counts, block)
        terms: Any = self._terms if block >= len(own) else partial(checkpoint, self._terms, use_reentrant=False)
        shared = self.head.prototypes(), teachers_prototypes, offsets
        blocks = zip(*(x.split(block) for x in (self.head(own), teacher, counts)), strict=True)
        sums = [terms(*parts, *shared) for parts in blocks]
        dino, ibot, entropy, usage = (torch.stack(parts).sum(0) / len(own) for parts in zip(*sums, strict=True))

        with torch.autocast(own.device.type, enabled=False):
            before, after = process_index() * len(own), (processes - process_index() - 1) * len(own)
            everyone = all_sum(F.pad(unit_length(own[:, :2]), (0, 0, 0, 0, before, after)))
            koleo = koleo_loss(everyone[:, 0]) + koleo_loss(everyone[:, 1])
        return {
            "loss": dino + self.config.ibot_weight * ibot + self.config.koleo_weight * koleo,
            "dino_loss": dino,
            "ibot_loss": ibot,
            "koleo_loss": koleo,
            "target_entropy": entropy,
            "mean_target_entropy": torch.special.entr(all_sum(usage) / processes).sum(),
        }

    def _terms(
        self, student: Tensor, teacher: Tensor, counts: Tensor, prototypes: Tensor, teachers: Tensor, offsets: Tensor
    ) -> tuple[Tensor, ...]:
        """Summed over a block of images: DINO, iBOT, and for whole views the targets' entropy and the targets."""
        views, patches = (_logits(x, prototypes) for x in student.tensor_split([self.views], dim=1))
        view_targets, patch_targets = (
            F.softmax(_logits(x, teachers) / self.temperature + offset, dim=-1)
            for x, offset in zip(teacher.tensor_split([2], dim=1), offsets.unbind(), strict=True)
        )
        return (
            dino_loss(views, view_targets).sum(),
            ibot_loss(patches, patch_targets, counts[:, 2:]).sum() / 2,  # The view without a mask counts as 0.
            torch.special.entr(view_targets).sum() / 2,
            view_targets.sum((0, 1)) / 2,
        )

    def _offsets(self, teacher: Tensor, prototypes: Tensor, counts: Tensor, block: int) -> Tensor:
        """(2, K), which the targets of views and of patches add before their softmax. It also moves the centres."""
        kinds = list(zip(teacher.tensor_split([2], dim=1), counts.tensor_split([2], dim=1), strict=True))
        if self.config.targets == "sinkhorn":

            def blocks(rows: Tensor, counted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
                for part, own in zip(rows.split(block), counted.split(block), strict=True):
                    yield _logits(part, prototypes) / self.temperature, own

            return torch.stack([sinkhorn_offsets(partial(blocks, *kind), process_count()) for kind in kinds])
        offsets = -self.centres / self.temperature
        with torch.autocast(teacher.device.type, enabled=False):
            # The mean of the logits is the logit of the mean, which is far shorter to exchange.
            sums = all_sum(torch.stack([(F.pad(x, (0, 1), value=1) * own[..., None]).sum((0, 1)) for x, own in kinds]))
            self.centres.lerp_(sums[:, :-1] / sums[:, -1:] @ prototypes.T, 1 - _CENTRE_MOMENTUM)
        return offsets


def _logits(vectors: Tensor, prototypes: Tensor) -> Tensor:
    return at_least_float32(F.linear(vectors, prototypes))
