"""DINOv2's student and teacher."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ssl_models.backbones.adapters import adapt
from ssl_models.core.distributed import all_sum, process_count, process_index
from ssl_models.methods.dinov2.config import Dinov2ModelConfig
from ssl_models.methods.dinov2.head import Head
from ssl_models.methods.dinov2.loss import dino_loss, ibot_loss, koleo_loss, sinkhorn_offsets
from ssl_models.methods.dinov2.masks import Masks
from ssl_models.nn.frozen import freeze, move_towards
from ssl_models.nn.precision import at_least_float32, unit_length

MOST_LOGITS = 2**28
"""Held at once. Beyond this they are made for a block of images at a time, and again in the backward pass."""

_GLOBAL_VIEWS = 2
_CENTRE_MOMENTUM = 0.9


class Views(NamedTuple):
    """The model's input for one batch."""

    images: Sequence[Tensor]
    """The global views (2 * B, C, S, S) and, if any, the local ones (L * B, C, s, s), view-major."""

    masks: Masks


class Dinov2(nn.Module):
    """A student that predicts a moving teacher's prototypes, for whole views and for patches that it does not see.

    Call `make_teacher` once the student has its first weights.

    Args:
        backbone: A ViT whose patches can be masked.
        width: The number of its features.
        views: The number of views of an image, global and local.
        config: The head and the losses.
    """

    centres: Tensor
    """(2, K): the running mean of the teacher's logits, for whole views and for patches."""

    temperature: Tensor
    """The teacher's temperature in the coming step."""

    def __init__(self, backbone: nn.Module, width: int, views: int, config: Dinov2ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.views = views
        self.backbone = backbone
        self.head = Head(width, config)
        # Training the mask token behind frozen blocks would take a backward pass through all of them.
        stem_learns = next(adapt(backbone).patch_embedding.parameters()).requires_grad
        self.mask_token = nn.ParameterList([nn.Parameter(torch.zeros(width), requires_grad=stem_learns)])
        self.register_buffer("centres", torch.zeros(2, config.prototypes or 0))
        self.register_buffer("temperature", torch.tensor(config.teacher_temperature[0]), persistent=False)

    def make_teacher(self) -> None:
        """Make the teacher, as a frozen copy of the student."""
        self.teacher_backbone = freeze(deepcopy(self.backbone))
        self.teacher_head = freeze(deepcopy(self.head))

    def update_teacher(self, momentum: float, applied: Tensor) -> None:
        """Average what the student trains into the teacher, unless the optimizer step was not `applied`."""
        student = [*self.backbone.parameters(), *self.head.parameters()]
        teacher = [*self.teacher_backbone.parameters(), *self.teacher_head.parameters()]
        trained = [weight for weight in student if weight.requires_grad]
        following = [copy for copy, weight in zip(teacher, student, strict=True) if weight.requires_grad]
        # A skipped step moves the teacher by zero, since an `if` on a tensor would make the host wait.
        move_towards(following, trained, applied.to(teacher[0].dtype) * (1 - momentum))

    def forward(self, views: Views) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms."""
        return self.loss(self.embed(views))

    def embed(self, views: Views) -> Tensor:
        """Return (B, rows, D + 1): the tokens that the losses need. The last column says whether a row counts.

        The rows are the teacher's two global views and its scored patches, then all the student's views and its scored
        patches.
        """
        global_views, *local_views = views.images
        masks = views.masks
        with torch.no_grad():
            teacher = adapt(self.teacher_backbone).features(global_views)
            teacher_pooled = teacher.pooled
            teacher_map = teacher.map
        student = adapt(self.backbone).features(global_views, masks.hidden, self.mask_token[0])
        student_pooled = [student.pooled, *(adapt(self.backbone).features(images).pooled for images in local_views)]
        rows = [
            _view_rows(teacher_pooled, masks),
            _patch_rows(teacher_map, masks),
            *(_view_rows(pooled, masks) for pooled in student_pooled),
            _patch_rows(student.map, masks),
        ]
        return at_least_float32(torch.cat(rows, dim=1))

    def loss(self, tokens: Tensor) -> dict[str, Tensor]:
        """Return the scalar "loss" and its terms, from what `embed` gave for this process's whole batch."""
        # The student has as many rows as the teacher, and one more for each local view.
        teacher_rows = (tokens.shape[1] - (self.views - _GLOBAL_VIEWS)) // 2
        teacher_tokens = tokens[:, :teacher_rows, :-1].detach()
        counts = tokens[:, :teacher_rows, -1].detach()
        student_tokens = tokens[:, teacher_rows:, :-1]
        images, student_rows, _ = student_tokens.shape
        images_at_once = max(MOST_LOGITS // (student_rows * self.centres.shape[1]), 1)

        with torch.no_grad():
            teacher = self.teacher_head(teacher_tokens)
            teacher_prototypes = self.teacher_head.prototypes()
            offsets = self._target_offsets(teacher, teacher_prototypes, counts, images_at_once)
        summed_terms: Callable[..., tuple[Tensor, ...]] = self._summed_terms
        if images_at_once < images:
            summed_terms = partial(checkpoint, self._summed_terms, use_reentrant=False)
        prototypes = self.head.prototypes()
        student = self.head(student_tokens)
        blocks = zip(*(rows.split(images_at_once) for rows in (student, teacher, counts)), strict=True)
        sums = [summed_terms(*block, prototypes, teacher_prototypes, offsets) for block in blocks]
        dino, ibot, entropy, mean_target = (torch.stack(parts).sum(0) / images for parts in zip(*sums, strict=True))

        koleo = _koleo_over_processes(student_tokens[:, :_GLOBAL_VIEWS])
        return {
            "loss": dino + self.config.ibot_weight * ibot + self.config.koleo_weight * koleo,
            "dino_loss": dino,
            "ibot_loss": ibot,
            "koleo_loss": koleo,
            "target_entropy": entropy,
            "mean_target_entropy": torch.special.entr(all_sum(mean_target) / process_count()).sum(),
        }

    def _summed_terms(
        self,
        student: Tensor,
        teacher: Tensor,
        counts: Tensor,
        prototypes: Tensor,
        teacher_prototypes: Tensor,
        offsets: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return sums over a block of images: DINO, iBOT, and for whole views the targets' entropy and the targets."""
        view_logits, patch_logits = (_logits(rows, prototypes) for rows in student.tensor_split([self.views], dim=1))
        view_targets, patch_targets = (
            F.softmax(_logits(rows, teacher_prototypes) / self.temperature + offset, dim=-1)
            for rows, offset in zip(_views_and_patches(teacher), offsets.unbind(), strict=True)
        )
        patch_counts = counts[:, _GLOBAL_VIEWS:]
        return (
            dino_loss(view_logits, view_targets).sum(),
            ibot_loss(patch_logits, patch_targets, patch_counts).sum() / _GLOBAL_VIEWS,  # The unmasked view adds 0.
            torch.special.entr(view_targets).sum() / _GLOBAL_VIEWS,
            view_targets.sum((0, 1)) / _GLOBAL_VIEWS,
        )

    def _target_offsets(self, teacher: Tensor, prototypes: Tensor, counts: Tensor, images_at_once: int) -> Tensor:
        """Return (2, K), which the targets of views and of patches add before their softmax to use all prototypes."""
        kinds = list(zip(_views_and_patches(teacher), _views_and_patches(counts), strict=True))
        if self.config.targets == "centring":
            offsets = -self.centres / self.temperature
            self._move_centres(kinds, prototypes)
            return offsets

        def logits_in_blocks(rows: Tensor, row_counts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            for block, block_counts in zip(rows.split(images_at_once), row_counts.split(images_at_once), strict=True):
                yield _logits(block, prototypes) / self.temperature, block_counts

        return torch.stack([sinkhorn_offsets(partial(logits_in_blocks, *kind), process_count()) for kind in kinds])

    def _move_centres(self, kinds: Sequence[tuple[Tensor, Tensor]], prototypes: Tensor) -> None:
        """Move the centres towards this step's mean logits. `kinds` has the rows and counts of views and of patches."""
        with torch.autocast(prototypes.device.type, enabled=False):
            # The mean of the logits is the logit of the mean, which is far shorter to exchange.
            # A column of ones makes the same sum count the rows.
            local_sums = [(F.pad(rows, (0, 1), value=1) * counts[..., None]).sum((0, 1)) for rows, counts in kinds]
            sums = all_sum(torch.stack(local_sums))
            means = sums[:, :-1] / sums[:, -1:]
            self.centres.lerp_(means @ prototypes.T, 1 - _CENTRE_MOMENTUM)


def _by_image(tokens: Tensor, masks: Masks) -> Tensor:
    """Regroup view-major (V * B, ..., D) tokens as (B, rows, D)."""
    images = len(masks.scored)
    return tokens.unflatten(0, (-1, images)).transpose(0, 1).flatten(1, -2)


def _view_rows(pooled: Tensor, masks: Masks) -> Tensor:
    """Return (B, V, D + 1) from the (V * B, D) features of whole views, which all count."""
    return F.pad(_by_image(pooled, masks), (0, 1), value=1)


def _patch_rows(maps: Tensor, masks: Masks) -> Tensor:
    """Return (B, M, D + 1) from (2 * B, h, w, D) maps: the scored patches, and whether each counts."""
    scored = _by_image(maps, masks).take_along_dim(masks.scored[..., None], dim=1)
    return torch.cat([scored, masks.counts[..., None].to(scored.dtype)], dim=2)


def _views_and_patches(teacher_rows: Tensor) -> Sequence[Tensor]:
    return teacher_rows.tensor_split([_GLOBAL_VIEWS], dim=1)


def _logits(vectors: Tensor, prototypes: Tensor) -> Tensor:
    return at_least_float32(F.linear(vectors, prototypes))


def _koleo_over_processes(global_views: Tensor) -> Tensor:
    """Return the KoLeo loss of both global views, given this process's (B, 2, D) features of them."""
    with torch.autocast(global_views.device.type, enabled=False):
        # Summing rows that are padded with zeros gathers them, and lets the gradient flow back.
        rows_before = process_index() * len(global_views)
        rows_after = (process_count() - process_index() - 1) * len(global_views)
        whole_batch = all_sum(F.pad(unit_length(global_views), (0, 0, 0, 0, rows_before, rows_after)))
        return koleo_loss(whole_batch[:, 0]) + koleo_loss(whole_batch[:, 1])
