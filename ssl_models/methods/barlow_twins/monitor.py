"""Barlow Twins' monitor, which adds the loss on twins that are the same at every epoch."""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.utils import make_grid

from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.loader import Loading
from ssl_models.data.splits.identities import IdentityPairs
from ssl_models.evaluation.passes import Passes
from ssl_models.evaluation.pictures import tiles
from ssl_models.methods.barlow_twins.loss import correlation_loss, standardize
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.methods.barlow_twins.views import TwinViews
from ssl_models.pretraining.measures import view_matches
from ssl_models.pretraining.monitor import FeatureMonitor
from ssl_models.pretraining.setting_up import Setup
from ssl_models.training.scoring.monitor import LOWEST_VALIDATION_LOSS

log = logging.getLogger(__name__)

_PAIRS_SHOWN = 8


class _EmbeddedTwins(NamedTuple):
    indices: Tensor
    """(N,) of the twins that could be read."""

    features: Tensor
    """(N, 2, width) from the backbone."""

    embeddings: Tensor
    """(N, 2, D) from the projector."""


class TwinMonitor(FeatureMonitor):
    """Scores the backbone, and gives a validation loss by which the run chooses the weights in best/.

    The network is in eval mode for that loss, which standardises each batch of `batch_size` by its own statistics.
    """

    best = LOWEST_VALIDATION_LOSS

    def __init__(self, model: BarlowTwins, setup: Setup[Any], loading: Loading, batch_size: int) -> None:
        super().__init__(model.backbone, setup, loading)
        data = setup.data
        config = setup.config.monitor
        self._model = model
        self._batch_size = batch_size
        self._validate_every_epochs = config.validate_every_epochs
        self._twin_passes = Passes(model, loading, config.eval_batch_size, data.canvas_size, data.value_map)
        # These are not the compiled views, since the batch sizes differ.
        self._views = TwinViews(setup.config.views, setup.preprocessing).to(loading.device)

        self._twin_images = data.evaluation or data.train
        self._has_pairs = data.pairs is not None
        if data.pairs is None:
            samples = np.arange(len(self._twin_images))
        else:
            samples = IdentityPairs(self._twin_images.labels, data.pairs.rule).draw(seed=0, epoch=0)
        self._twin_samples = samples[permutation(len(samples), Purpose.SUBSET)[: config.eval_samples]]
        if self._validate_every_epochs and not self._has_unseen_images:
            log.info("For a validation loss at each epoch, and the best weights by it, add --eval-data.")

    def end_epoch(self, epochs: int, is_last: bool) -> dict[str, float]:
        """Return, when it is due, the loss and its terms on the images that are held out, as val_NAME."""
        if not self._has_unseen_images or not self._validate_every_epochs:
            return {}
        if not is_last and epochs % self._validate_every_epochs != 0:
            return {}
        terms = self._loss_terms(self._embed_twins().embeddings)
        return {f"val_{name}": value for name, value in terms.items()}

    def score(self) -> dict[str, float]:
        """Add the loss's terms and, for views, how often a view's most similar second view is of the same image."""
        scores = super().score()
        twins = self._embed_twins()
        scores |= {name: value for name, value in self._loss_terms(twins.embeddings).items() if name != "loss"}
        if not self._has_pairs and twins.features.isfinite().all():
            matches = view_matches(self._loading.for_scoring(twins.features))
            scores |= self.percent_score("view_match", twins.indices, matches)
        return scores

    def pictures(self) -> dict[str, Tensor]:
        """Return a picture of a few pairs of twins, one above the other."""
        batch = self._twin_passes.batch(self._twin_images, self._twin_samples[:_PAIRS_SHOWN])
        if batch is None:
            return {}
        twin_tiles = tiles(self._views.standardize.undo(self._views.twins(batch)))
        return {"views": make_grid(twin_tiles, nrow=len(twin_tiles) // 2, pad_value=1)}

    def _embed_twins(self) -> _EmbeddedTwins:
        parts = list(self._twin_passes.stream(self._twin_images, self._features_and_embeddings, self._twin_samples))
        embedding_size = self._model.config.projector_widths[-1]
        if not parts:
            no_indices = torch.zeros(0, dtype=torch.int64)
            return _EmbeddedTwins(no_indices, torch.zeros(0, 2, 1), torch.zeros(0, 2, embedding_size))
        indices = torch.cat([indices for indices, _ in parts])
        rows = torch.cat([rows for _, rows in parts]).unflatten(1, (2, -1))
        return _EmbeddedTwins(indices, features=rows[..., :-embedding_size], embeddings=rows[..., -embedding_size:])

    def _features_and_embeddings(self, batch: ImageBatch) -> Tensor:
        """Return (B, 2, width + D): for both twins, the backbone's features and then the projector's embedding."""
        twins = self._views.twins(batch)
        with self._loading.autocast():
            features = self._model.backbone(twins)
            embeddings = self._model.projector(features)
        return torch.cat([features, embeddings], dim=1).unflatten(0, (2, -1)).transpose(0, 1)

    def _loss_terms(self, embeddings: Tensor) -> dict[str, float]:
        """Return the loss and its terms for (N, 2, D) embeddings, as means over batches."""
        if len(embeddings) < 2 or not embeddings.isfinite().all():
            return {}
        # Batches of nearly equal size: the loss grows as a batch shrinks, and one row has no variance.
        batch_count = min(math.ceil(len(embeddings) / self._batch_size), len(embeddings) // 2)
        terms_by_batch = [
            correlation_loss(standardize(batch[:, 0]), standardize(batch[:, 1]), self._model.config.off_diagonal_weight)
            for batch in embeddings.to(self._loading.device).tensor_split(batch_count)
        ]
        return {
            name: float(torch.stack([terms[name] for terms in terms_by_batch]).mean()) for name in terms_by_batch[0]
        }
