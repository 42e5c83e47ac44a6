"""The scores that show, during training, whether a backbone is learning."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.backbones.features import features
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.pretraining import MonitorConfig
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.loader import Loading
from ssl_models.data.loading.training_data import TrainingData, fixed_subset, knn_bank
from ssl_models.data.splits.identities import has_company, sample_identities
from ssl_models.data.views.random_views import CentreView, RandomViews
from ssl_models.evaluation.knn import knn_predict
from ssl_models.evaluation.passes import Passes, evaluating
from ssl_models.evaluation.report import percent, percent_record
from ssl_models.nn.batch_norm import by_batch_statistics, is_settling
from ssl_models.nn.cells import locate_cells, same_place
from ssl_models.training.monitor import Monitor, Record, Records, Scores, Verdict, changes, verdict_on

log = logging.getLogger(__name__)

_MATCH_RATIO = 0.7
_RANKED_IN_A_BATCH = 16
_IF_WORSE = (
    "Start again more gently: --optimizer adamw, a lower --backbone-learning-rate, fewer --trained-blocks, or views "
    "that change less, as with a larger crop area."
)
_LOWEST_RANK, _LOWEST_SHARE_OF_RANK = 1.5, 0.2


def effective_rank(features: Tensor) -> float:
    """exp(entropy) of the singular values of (N, D) unit-length features (Roy and Vetterli 2007).

    It is 1 when all images have the same feature, and at most min(N, D).
    """
    values = torch.linalg.svdvals(F.normalize(features.double()))
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.sum() > 0 else 1.0


def view_matches(features: Tensor) -> Tensor:
    """From (N, 2, D) features of two views, whether each first view's most similar second view is its own image's."""
    own = torch.arange(len(features))
    return knn_predict(features[:, 0], features[:, 1], own, k=1) == own


def dense_matches(first: Tensor, second: Tensor, boxes: Tensor) -> Tensor:
    """For each image, how often a cell's most similar cell in another view lies at the same place.

    Args:
        first: (B, C, H, W) feature maps of one view.
        second: (B, C, H, W) of the other.
        boxes: (2, B, 4).

    Returns:
        (B,) shares of those cells of `first` whose place the other view shows; NaN where there is none.
    """
    first_cells, second_cells = (locate_cells(box, *first.shape[2:]) for box in boxes)
    right = same_place(first_cells, second_cells, _MATCH_RATIO)  # (B, N, N)
    similarity = F.normalize(first.flatten(2).to(boxes.dtype)).mT @ F.normalize(second.flatten(2).to(boxes.dtype))
    hits = right.gather(2, similarity.argmax(2, keepdim=True))
    return hits.sum((1, 2)) / right.any(2).sum(1)


class FeatureMonitor(Monitor):
    """Scores `backbone`, a timm model, on the same images each time: the training ones if `data` holds none out.

    `dense_views` and `pooled_views` are pairs of views, between which it matches cells and pooled features. Those
    scores need no labels.
    """

    titles: ClassVar[Mapping[str, str]] = {
        "knn_top1": "k-NN accuracy",
        "identity_top1": "identity top-1",
        "dense_match": "dense matching",
        "view_match": "view matching",
    }
    """The percentages that are shown and judged. So is any other score with a standard error, under its own name."""

    def __init__(
        self,
        backbone: nn.Module,
        data: TrainingData,
        config: MonitorConfig,
        preprocessing: Preprocessing,
        loading: Loading,
        dense_views: RandomViews | None = None,
        pooled_views: RandomViews | None = None,
    ) -> None:
        self._backbone: Any = backbone
        self._records: dict[str, Record] = {}
        self._passes, self._loading = Passes(backbone, loading, config.eval_batch_size, data.canvas_size), loading
        self._centre = CentreView(preprocessing).to(loading.device)
        self._dense_views, self._pooled_views = dense_views, pooled_views
        self._samples = len(data.train)
        # Labels give a score only on images that training has not seen.
        has_unseen = data.evaluation is not None
        self._on_training_images = not has_unseen
        self._by_identity = has_unseen and data.pairs is not None
        self._bank = None
        choose = sample_identities if self._by_identity else fixed_subset
        self._images = choose(data.evaluation or data.train, config.eval_samples)
        self._labels = torch.from_numpy(self._images.labels_in(data.train.classes))
        if has_unseen and len(data.train.classes) > 1 and data.pairs is None:
            if (self._labels != UNLABELLED).any():
                self._bank = knn_bank(data.train, config.knn_bank_size)
            else:
                log.info("The evaluation images have none of the training images' classes, so there is no k-NN score.")

    def score(self) -> dict[str, float]:
        """Effective rank, matching, and an accuracy where there are labels; none of them if a feature is not finite."""
        self._records = {}
        indices, pooled = self._features_of(self._images)
        scores: dict[str, float] = {"images": len(indices)}
        if pooled.isfinite().all():
            pooled = self._loading.for_scoring(pooled)
            if self._by_identity:
                scores |= self._percent("identity_top1", indices, self._identity_hits(indices, pooled))
            if self._bank is not None:
                hits = self._knn_hits(self._bank, indices, pooled, self._features_of(self._bank))
                scores |= self._percent("knn_top1", indices, hits)
            scores |= self._more_scores(indices, pooled)
            if self._dense_views is not None:
                matched, matches = self._passes.collect(self._images, partial(self._matches, self._dense_views))
                overlaps = ~matches.isnan().flatten()
                scores |= self._percent("dense_match", matched[overlaps], matches[overlaps])
            scores["effective_rank"] = effective_rank(pooled)
            if is_settling(self._backbone) and (batch := self.examples(_RANKED_IN_A_BATCH)):
                with evaluating(self._backbone), by_batch_statistics(self._backbone):
                    in_a_batch = self._features(batch).nan_to_num().cpu()
                scores["effective_rank_in_a_batch"] = effective_rank(self._loading.for_scoring(in_a_batch))
        self._loading.broken.report(self._samples)
        return scores if self._pooled_views is None else scores | self._match_views(self._pooled_views)

    def records(self) -> Records:
        return self._records

    def merit(self, scores: Scores) -> float:
        """The first of the percentages, which is the one with labels if there is any."""
        return next((scores[name] for name in self._titles_of(scores)), -math.inf)

    def _percent(self, name: str, indices: Tensor, shares: Tensor) -> dict[str, float]:
        """As `percent`, for `shares` that came from the images at `indices`. It also records them."""
        self._records[name] = percent_record(indices, shares)
        return percent(name, shares)

    @classmethod
    def _titles_of(cls, scores: Scores) -> dict[str, str]:
        others = {name: name.replace("_", " ") for name in scores if f"{name}_error" in scores}
        known = {name: title for name, title in cls.titles.items() if name in scores}
        return known | {name: title for name, title in others.items() if name not in known and name[-5:] != "_loss"}

    @classmethod
    def show(cls, scores: Scores) -> str:
        shown = [f"{title} {scores[name]:.1f}%" for name, title in cls._titles_of(scores).items()]
        if "effective_rank" in scores:
            shown.append(f"effective rank {scores['effective_rank']:.1f}")
        shown += [f"{name.removesuffix('_loss')} loss {x:.4g}" for name, x in scores.items() if name.endswith("_loss")]
        return ", ".join([*shown, f"on {scores['images']:,.0f} images"])

    @classmethod
    def judge(cls, first: Scores, last: Scores) -> Verdict:
        if "effective_rank" not in last:
            return Verdict("collapsed", "Verdict: collapsed. The features are not finite. Lower --base-learning-rate.")
        rank = last["effective_rank"]
        if (rank < _LOWEST_RANK and last["images"] >= 8) or rank < _LOWEST_SHARE_OF_RANK * first.get(
            "effective_rank", 0
        ):
            if last.get("effective_rank_in_a_batch", 0) >= 2 * _LOWEST_RANK:
                return Verdict(
                    "stalled",
                    "Verdict: stalled. BatchNorm's running statistics have not settled after so few steps, so the "
                    "scores say little. Train for longer.",
                )
            return Verdict(
                "collapsed",
                f"Verdict: collapsed. The images all get nearly the same features (effective rank {rank:.1f}). "
                "Check that the images differ, or lower --base-learning-rate.",
            )
        # A percentage without an error is taken for a share of the images.
        errors = {
            f"{name}_error": math.sqrt(abs(last[name] * (100 - last[name])) / last["images"])
            for name in cls._titles_of(last)
        }
        found = changes(first, {**errors, **last}, cls._titles_of(last))
        return verdict_on(found, "Train for longer, or on more images.", _IF_WORSE, ("knn_top1", "identity_top1"))

    def _match_views(self, view_pair: RandomViews) -> dict[str, float]:
        indices, rows = self._passes.collect(self._images, partial(self._view_features, view_pair))
        pooled = self._loading.for_scoring(rows).unflatten(1, (2, -1))
        return self._percent("view_match", indices, view_matches(pooled)) if rows.isfinite().all() else {}

    def examples(self, count: int) -> ImageBatch | None:
        """The first few images, for pictures; None if none of them can be read."""
        return self._passes.batch(self._images, np.arange(len(self._images))[:count])

    def _identity_hits(self, indices: Tensor, pooled: Tensor) -> Tensor:
        labels = torch.from_numpy(self._images.labels)[indices]
        predicted = knn_predict(pooled, pooled, labels, k=1, own=torch.arange(len(labels)))
        return (predicted == labels)[has_company(labels.numpy())]

    def _more_scores(self, indices: Tensor, pooled: Tensor) -> dict[str, float]:
        """A method's own, from the finite features of the evaluation images at `indices`."""
        return {}

    def _features_of(self, images: Images) -> tuple[Tensor, Tensor]:
        return self._passes.collect(images, self._features)

    def _knn_hits(self, bank: Images, indices: Tensor, pooled: Tensor, of_bank: tuple[Tensor, Tensor]) -> Tensor:
        bank_indices, bank_features = of_bank
        predicted = knn_predict(pooled, bank_features, torch.from_numpy(bank.labels)[bank_indices])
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
            first, second = features(self._backbone, views).map.permute(0, 3, 1, 2).chunk(2)
        return dense_matches(first, second, boxes)
