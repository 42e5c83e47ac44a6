"""A step's views for the student, and what the teacher gives for them."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from accelerate import Accelerator
from torch import Tensor

from ssl_models.backbones.features import features
from ssl_models.core.distributed import all_stack, process_count, process_index
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import FIRST_OWN_DRAW, uniform
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.views.random_views import RandomViews, two_views
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.methods.distill.teacher import Teacher, TeacherFeatures
from ssl_models.nn.precision import at_least_float32
from ssl_models.training.compiling import compiled_if_wanted, prepare_views

Example = tuple[Tensor, Tensor, Tensor | None]
"""A micro-batch's images, and the teacher's pooled features and map."""


class Targets:
    """The teacher takes all of a step's micro-batches first, so that each one's loss can see the whole batch."""

    def __init__(
        self,
        config: DistillConfig,
        preprocessing: Preprocessing,
        teacher: Teacher,
        stored: TeacherFeatures,
        accelerator: Accelerator,
    ) -> None:
        self._config, self._network, self._stored, self._accelerator = config, teacher.network, stored, accelerator
        self._teach = compiled_if_wanted(self._features, accelerator)
        view = two_views(config.views, config.views.image_size, config.views.crop_area)[0]
        kinds = dict.fromkeys([preprocessing, *[teacher.preprocessing] * (not config.teaching.cache_teacher)])
        self._views = [prepare_views(RandomViews([[replace(view, size=x.image_size)]], x), accelerator) for x in kinds]

    @torch.no_grad()
    def __call__(self, batches: Iterable[ImageBatch]) -> tuple[list[Example], Tensor]:
        """Also the (N, D) pooled features of the step's batch over all processes, in its order."""
        micro_batches = list(batches)
        views = [list(images) for images in zip(*map(self._render, micro_batches), strict=True)]
        if self._config.views.mixup:
            shares = [uniform(batch.keys, FIRST_OWN_DRAW, 1) for batch in micro_batches]
            views = [mixed(images, shares) for images in views]
        if self._config.teaching.cache_teacher:
            taught = [(self._stored.of_batch(batch), None) for batch in micro_batches]
        else:
            with self._accelerator.autocast():
                taught = list(map(self._teach, views[-1]))
        examples: list[Example] = [(images, *own) for images, own in zip(views[0], taught, strict=True)]
        return examples, whole_batch([pooled for pooled, _ in taught])

    def _render(self, batch: ImageBatch) -> list[Tensor]:
        """The same view for each network, at its own size and normalisation."""
        canvas, draws = batch.canvas(), self._views[0].draw(batch.keys, batch.sizes)
        return [views.prepared_render(canvas, draws)[0] for views in self._views]

    def _features(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        found = features(self._network, images)
        return at_least_float32(found.pooled), found.map if self._config.loss.dense_weight else None


def whole_batch(micro_batches: list[Tensor]) -> Tensor:
    """From each process's micro-batches, the step's batch in an order that does not depend on how it was divided."""
    return all_stack(torch.stack(micro_batches), process_count()).transpose(0, 1).flatten(0, 2)


def mixed(micro_batches: list[Tensor], shares: list[Tensor]) -> list[Tensor]:
    """Mixup (Zhang et al. 2018): each image takes its (B, 1) share of its neighbour in the step's shuffled batch.

    Neighbours lie in the same micro-batch, and need no exchange, unless its size is odd.
    """
    size = len(micro_batches[0])
    if size % 2 == 0:
        others = [images.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) for images in micro_batches]
    else:
        whole = whole_batch(micro_batches)
        neighbours = (torch.arange(len(whole), device=whole.device) ^ 1) % len(whole)
        others = [whole[own] for own in neighbours.view(len(micro_batches), -1, size)[:, process_index()]]
    return [
        images.lerp(other, share[..., None, None].to(images.dtype)).contiguous(memory_format=torch.channels_last)
        for images, other, share in zip(micro_batches, others, shares, strict=True)
    ]
