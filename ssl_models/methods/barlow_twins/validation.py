"""The loss on twins that are the same at every epoch."""

import logging
import math

import numpy as np
import torch
from torch import Tensor
from torchvision.utils import make_grid

from ssl_models.data.batches import ImageBatch
from ssl_models.data.identities import IdentityPairs
from ssl_models.data.randomness import Purpose, permutation
from ssl_models.data.training_data import TrainingData
from ssl_models.evaluation.health import view_matches
from ssl_models.evaluation.passes import Loading, Passes
from ssl_models.evaluation.pictures import tiles
from ssl_models.evaluation.verdict import percent
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig
from ssl_models.methods.barlow_twins.loss import correlation_loss, standardize
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.methods.barlow_twins.views import TwinViews
from ssl_models.preprocessing import Preprocessing

log = logging.getLogger(__name__)


class Validation:
    """The network is in eval mode, and the loss standardises each batch of `batch_size` by its own statistics."""

    def __init__(
        self,
        model: BarlowTwins,
        data: TrainingData,
        config: BarlowTwinsConfig,
        pixels: Preprocessing,
        loading: Loading,
        batch_size: int,
    ) -> None:
        self._model, self._batch_size, self._loading = model, batch_size, loading
        self._passes = Passes(model, loading, config.monitor.eval_batch_size)
        self._views = TwinViews(config.views, pixels).to(loading.device)  # Not the compiled ones: the sizes differ.
        self._images, self._held_out = data.evaluation or data.train, data.evaluation is not None
        samples = np.arange(len(self._images))
        if data.pairs is not None:
            samples = IdentityPairs(self._images.labels, data.pairs.rule).draw(seed=0, epoch=0)
        self._samples = samples[permutation(len(samples), Purpose.SUBSET)[: config.monitor.eval_samples]]
        if not self._held_out and config.monitor.validate_every_epochs:
            log.info("For a validation loss at each epoch, and the best weights by it, add --eval-data.")

    def loss(self) -> dict[str, float]:
        """The loss and its terms as val_NAME; nothing if no images are held out."""
        return {f"val_{name}": value for name, value in self._terms(self._embed()[1]).items()} if self._held_out else {}

    def score(self) -> dict[str, float]:
        """Both terms of the loss and, for views, how often a view's most similar second view is of the same image."""
        features, embeddings = self._embed()
        scores = {name: value for name, value in self._terms(embeddings).items() if name != "loss"}
        if self._samples.ndim == 1 and features.isfinite().all():
            scores |= percent("view_match", view_matches(self._passes.loading.for_scoring(features)))
        return scores

    def pictures(self) -> dict[str, Tensor]:
        """Eight pairs of twins, one above the other."""
        if (batch := self._passes.batch(self._images, self._samples[:8])) is None:
            return {}
        shown = tiles(self._views.standardize.undo(self._views.twins(batch)))
        return {"views": make_grid(shown, nrow=len(shown) // 2, pad_value=1)}

    def _embed(self) -> tuple[Tensor, Tensor]:
        """(N, 2, D) from the backbone, and from the projector."""
        found = [rows for _, rows in self._passes.stream(self._images, self._measure, self._samples)]
        width = self._model.config.projector_widths[-1]
        rows = torch.cat(found).unflatten(1, (2, -1)) if found else torch.zeros(0, 2, width + 1)
        return rows[..., :-width], rows[..., -width:]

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
