"""Barlow Twins' monitor, which adds the loss on twins that are the same at every epoch."""

import logging
import math

import numpy as np
import torch
from torch import Tensor
from torchvision.utils import make_grid

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.loader import Loading
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.splits.identities import IdentityPairs
from ssl_models.evaluation.passes import Passes
from ssl_models.evaluation.pictures import tiles
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig
from ssl_models.methods.barlow_twins.loss import correlation_loss, standardize
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.methods.barlow_twins.views import TwinViews
from ssl_models.pretraining.monitor import FeatureMonitor, view_matches
from ssl_models.training.monitor import LOWEST_VALIDATION_LOSS

log = logging.getLogger(__name__)


class TwinMonitor(FeatureMonitor):
    """The network is in eval mode, and the loss standardises each batch of `batch_size` by its own statistics."""

    best = LOWEST_VALIDATION_LOSS

    def __init__(
        self,
        model: BarlowTwins,
        data: TrainingData,
        config: BarlowTwinsConfig,
        preprocessing: Preprocessing,
        loading: Loading,
        batch_size: int,
    ) -> None:
        super().__init__(model.backbone, data, config.monitor, preprocessing, loading)
        self._model, self._batch_size, self._interval = model, batch_size, config.monitor.validate_every_epochs
        self._twin_passes = Passes(model, loading, config.monitor.eval_batch_size, data.canvas_size)
        self._views = TwinViews(config.views, preprocessing).to(
            loading.device
        )  # Not the compiled ones: the sizes differ.
        self._twin_images, self._held_out = data.evaluation or data.train, data.evaluation is not None
        samples = np.arange(len(self._twin_images))
        if data.pairs is not None:
            samples = IdentityPairs(self._twin_images.labels, data.pairs.rule).draw(seed=0, epoch=0)
        self._twins = samples[permutation(len(samples), Purpose.SUBSET)[: config.monitor.eval_samples]]
        if not self._held_out and config.monitor.validate_every_epochs:
            log.info("For a validation loss at each epoch, and the best weights by it, add --eval-data.")

    def end_epoch(self, epochs: int, is_last: bool) -> dict[str, float]:
        """When due, the loss and its terms on the images that are held out, as val_NAME."""
        is_due = self._held_out and self._interval and (is_last or epochs % self._interval == 0)
        return {f"val_{name}": value for name, value in self._terms(self._embed()[2]).items()} if is_due else {}

    def score(self) -> dict[str, float]:
        """Adds the loss's terms and, for views, how often a view's most similar second view is of the same image."""
        scores = super().score()
        indices, features, embeddings = self._embed()
        scores |= {name: value for name, value in self._terms(embeddings).items() if name != "loss"}
        if self._twins.ndim == 1 and features.isfinite().all():
            scores |= self._percent("view_match", indices, view_matches(self._loading.for_scoring(features)))
        return scores

    def pictures(self) -> dict[str, Tensor]:
        """Eight pairs of twins, one above the other."""
        if (batch := self._twin_passes.batch(self._twin_images, self._twins[:8])) is None:
            return {}
        shown = tiles(self._views.standardize.undo(self._views.twins(batch)))
        return {"views": make_grid(shown, nrow=len(shown) // 2, pad_value=1)}

    def _embed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The (N,) indices of the readable twins, and their (N, 2, D) from the backbone and from the projector."""
        found = list(self._twin_passes.stream(self._twin_images, self._measure, self._twins))
        width = self._model.config.projector_widths[-1]
        if not found:
            return torch.zeros(0, dtype=torch.int64), torch.zeros(0, 2, 1), torch.zeros(0, 2, width)
        indices, rows = map(torch.cat, zip(*found, strict=True))
        rows = rows.unflatten(1, (2, -1))
        return indices, rows[..., :-width], rows[..., -width:]

    def _measure(self, batch: ImageBatch) -> Tensor:
        twins = self._views.twins(batch)
        with self._loading.autocast():
            features = self._model.backbone(twins)
            embeddings = self._model.projector(features)
        return torch.cat([features, embeddings], dim=1).unflatten(0, (2, -1)).transpose(0, 1)

    def _terms(self, embeddings: Tensor) -> dict[str, float]:
        if len(embeddings) < 2 or not embeddings.isfinite().all():
            return {}
        # Batches of nearly equal size: the loss grows as a batch shrinks, and one row has no variance.
        count = min(math.ceil(len(embeddings) / self._batch_size), len(embeddings) // 2)
        terms = [
            correlation_loss(standardize(batch[:, 0]), standardize(batch[:, 1]), self._model.config.off_diagonal_weight)
            for batch in embeddings.to(self._loading.device).tensor_split(count)
        ]
        return {name: float(torch.stack([each[name] for each in terms]).mean()) for name in terms[0]}
