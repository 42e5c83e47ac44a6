"""The scores that show, during training, whether a backbone is learning."""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ssl_models.config.shared import MonitorConfig
from ssl_models.console import with_progress
from ssl_models.data.batches import ImageBatch
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.images import UNLABELLED, Images, Rows
from ssl_models.data.loader import load_batches
from ssl_models.data.randomness import Purpose, hash_keys, permutation
from ssl_models.data.readers import BatchReader
from ssl_models.data.training_data import TrainingData
from ssl_models.data.views import CentreView, RandomViews
from ssl_models.distributed import gather_rows, process_count, process_index
from ssl_models.errors import UserError
from ssl_models.evaluation.health import dense_matches, effective_rank
from ssl_models.evaluation.knn import knn_predict

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How images reach the device, and the precision that they meet there."""

    side: int
    workers: int
    device: torch.device
    autocast: Callable[[], AbstractContextManager[Any]]
    broken: BrokenFiles


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradient, so that no statistic moves and nothing random is drawn."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


class Monitor:
    """Scores `backbone` on the same images and views each time. Processes share the images; each counts once.

    Args:
        backbone: A timm model.
        data: Where it holds nothing out, the training images are scored.
        config: The sizes.
        view_pair: One group of two views, for dense matching.
        loading: The run's own.
    """

    def __init__(
        self, backbone: nn.Module, data: TrainingData, config: MonitorConfig, view_pair: RandomViews, loading: Loading
    ) -> None:
        self._backbone: Any = backbone
        self._batch_size, self._loading = config.eval_batch_size, loading
        self._pair = view_pair.to(loading.device)
        self._centre = CentreView(view_pair.preprocessing).to(loading.device)
        self._samples, self._on_training_images = len(data.train), data.evaluation is None
        self._images = _subset(data.evaluation or data.train, config.eval_samples)
        self._labels = torch.from_numpy(self._images.labels_in(data.train.classes))
        self._bank = None
        if len(data.train.classes) > 1 and (self._labels != UNLABELLED).any():
            labelled = data.train.take(np.flatnonzero(data.train.labels != UNLABELLED))
            self._bank = _subset(labelled, config.knn_bank_size)
        elif len(data.train.classes) > 1 and self._images.classes:
            log.warning("The evaluation images have none of the training images' classes, so there is no k-NN score.")

    def score(self) -> dict[str, float]:
        """k-NN accuracy where there are labels, dense matching and effective rank; none if a feature is not finite."""
        indices, rows = self._measure(self._images, self._features_and_matches)
        features, matches = rows[:, :-1], rows[:, -1]
        scores: dict[str, float] = {"images": len(indices)}
        if features.isfinite().all():
            if self._bank is not None:
                scores |= _percent("knn_top1", self._knn_hits(self._bank, indices, features))
            scores |= _percent("dense_match", matches[~matches.isnan()])
            scores["effective_rank"] = effective_rank(features)
        self._loading.broken.report(self._samples)
        return scores

    def examples(self, count: int) -> ImageBatch | None:
        """The first few images, for pictures; None if none of them can be read."""
        with closing(self._batches(self._images, np.arange(len(self._images))[:count], count, workers=0)) as batches:
            return next(batches) or None

    def _knn_hits(self, bank: Images, indices: Tensor, features: Tensor) -> Tensor:
        bank_indices, bank_features = self._measure(bank, self._features)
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
            return self._backbone(images).to(images.dtype)

    def _features_and_matches(self, batch: ImageBatch) -> Tensor:
        (views,), boxes = self._pair(batch)
        with self._loading.autocast():
            first, second = self._backbone.forward_features(views).chunk(2)
        return torch.cat([self._features(batch), dense_matches(first, second, boxes)[:, None]], dim=1)

    def _measure(self, images: Images, measure: Callable[[ImageBatch], Tensor]) -> tuple[Tensor, Tensor]:
        """The indices of the readable images, in order, and one row for each."""
        share = np.arange(process_index(), len(images), process_count())
        indices, rows = [], []
        with (
            evaluating(self._backbone),
            closing(self._batches(images, share, self._batch_size, self._loading.workers)) as batches,
        ):
            for batch in with_progress(batches, math.ceil(len(share) / self._batch_size), "Batches evaluated"):
                self._loading.broken.note(batch.broken)
                if batch:
                    indices += batch.indices
                    rows.append(measure(batch))
        all_indices = torch.cat(gather_rows(torch.tensor(indices, dtype=torch.int64)))
        if not len(all_indices):
            self._loading.broken.report(self._samples)
            raise UserError(f"None of the {len(images)} images to evaluate on can be read. check_data says why.")
        # Flat, because a process without images does not know the width of a row.
        values = torch.cat(gather_rows(torch.cat(rows).flatten().cpu() if rows else torch.zeros(0)))
        in_order, order = all_indices.sort()
        return in_order, values.view(len(order), -1)[order]

    def _batches(self, images: Images, indices: Rows, size: int, workers: int) -> Generator[ImageBatch, None, None]:
        parts = [indices[start : start + size] for start in range(0, len(indices), size)]
        requests = [(part, hash_keys(Purpose.VIEWS, part)) for part in parts]
        reader = BatchReader(images, self._loading.side, replace=False)
        return load_batches(reader, requests, min(workers, len(requests)), self._loading.device)


def _subset(images: Images, most: int) -> Images:
    """In a fixed random order, so that its first few images are not all of one class."""
    return images.take(permutation(len(images), Purpose.SUBSET)[:most])


def _percent(name: str, values: Tensor) -> dict[str, float]:
    if len(values) < 2:
        return {}
    values = 100 * values.double()
    return {name: float(values.mean()), f"{name}_error": float(values.std() / len(values) ** 0.5)}
