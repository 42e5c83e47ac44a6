"""The scores that show, during training, whether a backbone is learning."""

import logging
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ssl_models.config.pretraining import MonitorConfig
from ssl_models.data.batches import ImageBatch
from ssl_models.data.identities import has_company, sample_identities
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.randomness import Purpose, permutation
from ssl_models.data.training_data import TrainingData
from ssl_models.data.views import CentreView, RandomViews
from ssl_models.evaluation.health import dense_matches, effective_rank, view_matches
from ssl_models.evaluation.knn import knn_predict
from ssl_models.evaluation.passes import Loading, Passes
from ssl_models.evaluation.verdict import percent
from ssl_models.preprocessing import Preprocessing

log = logging.getLogger(__name__)


class Monitor:
    """Scores `backbone`, a timm model, on the same images each time: the training ones if `data` holds none out."""

    def __init__(
        self, backbone: nn.Module, data: TrainingData, config: MonitorConfig, pixels: Preprocessing, loading: Loading
    ) -> None:
        self._backbone: Any = backbone
        self._passes, self._loading = Passes(backbone, loading, config.eval_batch_size), loading
        self._centre = CentreView(pixels).to(loading.device)
        self._samples, self._on_training_images = len(data.train), data.evaluation is None
        self._by_identity, self._bank = data.pairs is not None, None
        choose = sample_identities if self._by_identity else fixed_subset
        self._images = choose(data.evaluation or data.train, config.eval_samples)
        self._labels = torch.from_numpy(self._images.labels_in(data.train.classes))
        if len(data.train.classes) > 1 and not self._by_identity:
            if (self._labels != UNLABELLED).any():
                labelled = data.train.take(np.flatnonzero(data.train.labels != UNLABELLED))
                self._bank = fixed_subset(labelled, config.knn_bank_size)
            elif self._images.classes:
                log.warning(
                    "The evaluation images have none of the training images' classes, so there is no k-NN score."
                )

    def score(self, view_pair: RandomViews | None = None) -> dict[str, float]:
        """Effective rank, an accuracy where there are labels, and dense matching between the views of `view_pair`.

        There is no score if a feature is not finite.
        """
        indices, features = self._passes.collect(self._images, self._features)
        scores: dict[str, float] = {"images": len(indices)}
        if features.isfinite().all():
            features = self._loading.for_scoring(features)
            if self._by_identity:
                scores |= percent("identity_top1", self._identity_hits(indices, features))
            if self._bank is not None:
                scores |= percent("knn_top1", self._knn_hits(self._bank, indices, features))
            if view_pair is not None:
                _, matches = self._passes.collect(self._images, partial(self._matches, view_pair))
                scores |= percent("dense_match", matches[~matches.isnan()])
            scores["effective_rank"] = effective_rank(features)
        self._loading.broken.report(self._samples)
        return scores

    def match_views(self, view_pair: RandomViews) -> dict[str, float]:
        """View matching by pooled features, which needs no labels; nothing if a feature is not finite."""
        _, rows = self._passes.collect(self._images, partial(self._view_features, view_pair))
        features = self._loading.for_scoring(rows).unflatten(1, (2, -1))
        return percent("view_match", view_matches(features)) if rows.isfinite().all() else {}

    def examples(self, count: int) -> ImageBatch | None:
        """The first few images, for pictures; None if none of them can be read."""
        return self._passes.batch(self._images, np.arange(len(self._images))[:count])

    def _identity_hits(self, indices: Tensor, features: Tensor) -> Tensor:
        labels = torch.from_numpy(self._images.labels)[indices]
        predicted = knn_predict(features, features, labels, k=1, own=torch.arange(len(labels)))
        return (predicted == labels)[has_company(labels.numpy())]

    def _knn_hits(self, bank: Images, indices: Tensor, features: Tensor) -> Tensor:
        bank_indices, bank_features = self._passes.collect(bank, self._features)
        own = None
        if self._on_training_images:
            position = {row: at for at, row in enumerate(bank.rows[bank_indices.numpy()].tolist())}
            own = torch.tensor([position.get(row, -1) for row in self._images.rows[indices.numpy()].tolist()])
        predicted = knn_predict(features, bank_features, torch.from_numpy(bank.labels)[bank_indices], own=own)
        labels = self._labels[indices]
        return (predicted == labels)[labels != UNLABELLED]

    def _features(self, batch: ImageBatch) -> Tensor:
        images = self._centre(batch)
        with self._loading.autocast():
            return self._backbone(images)

    def _view_features(self, view_pair: RandomViews, batch: ImageBatch) -> Tensor:
        (views,), _ = view_pair.to(self._loading.device)(batch)
        with self._loading.autocast():
            return torch.cat(self._backbone(views).chunk(2), dim=1)

    def _matches(self, view_pair: RandomViews, batch: ImageBatch) -> Tensor:
        (views,), boxes = view_pair.to(self._loading.device)(batch)
        with self._loading.autocast():
            first, second = self._backbone.forward_features(views).chunk(2)
        return dense_matches(first, second, boxes)


def fixed_subset(images: Images, most: int) -> Images:
    """In a fixed random order, so that its first few images are not all of one class."""
    return images.take(permutation(len(images), Purpose.SUBSET)[:most])
