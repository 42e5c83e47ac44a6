"""A classifier's final scores, from its calibrated logits. Shapes use N for images and K for classes."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from ssl_models.data.images import Images
from ssl_models.data.stores import Rows
from ssl_models.nn.classifier import decide

_CONFIDENCE_BINS = 15


@dataclass(frozen=True, kw_only=True)
class Outcomes:
    """What a classifier says of some labelled images. An image is right if exactly its classes are predicted."""

    images: Images
    logits: Tensor
    """(N, K)."""
    targets: Tensor
    """(N, K) booleans."""
    groups: Rows
    """(N,) numbers that are equal for images which belong together, as a patient's slices do."""
    is_multi_label: bool

    @cached_property
    def predicted(self) -> Tensor:
        """(N, K) booleans."""
        return decide(self.logits, self.is_multi_label)[0]

    @cached_property
    def is_right(self) -> Tensor:
        """(N,) booleans."""
        return (self.predicted == self.targets).all(1)

    def precisions_and_recalls(self) -> tuple[Tensor, Tensor]:
        """Return both for each class, in percent. A class that is never predicted, or never occurs, has NaN."""
        hits = (self.predicted & self.targets).sum(0).double()
        return 100 * hits / self.predicted.sum(0), 100 * hits / self.targets.sum(0)

    def confusion(self) -> Tensor:
        """Return (K, K) counts by true class and predicted class, for images with one class each."""
        classes = self.targets.shape[1]
        pairs = self.targets.byte().argmax(1) * classes + self.predicted.byte().argmax(1)
        return torch.bincount(pairs, minlength=classes**2).view(classes, classes)

    def scores(self, commonest: Tensor) -> dict[str, float]:
        """Return the scores, in percent. `commonest` has the (K,) booleans that most training images have."""
        _, recalls = self.precisions_and_recalls()
        confidences = decide(self.logits, self.is_multi_label)[1]
        scores = {
            "images": len(self.targets),
            "top1": 100 * float(self.is_right.double().mean()),
            "top1_error": 100 * standard_error(self.is_right, self.groups),
            "mean_class_accuracy": float(recalls.nanmean().nan_to_num()),
            "commonest_top1": 100 * float((self.targets == commonest).all(1).double().mean()),
            "calibration_error": 100 * calibration_error(confidences, self.is_right),
        }
        occurring = self.targets.any(0).nonzero()[:, 0].tolist()
        if self.is_multi_label and occurring:
            precisions = [average_precision_score(self.targets[:, k], self.logits[:, k]) for k in occurring]
            scores["mAP"] = 100 * float(np.mean(precisions))
        return scores


def standard_error(is_right: Tensor, groups: Rows) -> float:
    """Return that of an accuracy in 0..1, allowing for images of one group being right or wrong together.

    It is at least Agresti and Coull's, so that a few images which are all right do not pass for certainty.
    """
    hits = is_right.double().numpy()
    _, group_of_image = np.unique(groups, return_inverse=True)
    residuals_of_groups = np.bincount(group_of_image, hits - hits.mean())
    by_groups = float(np.linalg.norm(residuals_of_groups)) / len(hits)
    cautious_share = (hits.sum() + 2) / (len(hits) + 4)
    return max(by_groups, math.sqrt(cautious_share * (1 - cautious_share) / (len(hits) + 4)))


def calibration_error(confidences: Tensor, is_right: Tensor) -> float:
    """Return the mean distance between confidence and accuracy, over 15 equally wide bins (ECE; Naeini et al. 2015)."""
    bins = (confidences * _CONFIDENCE_BINS).long().clamp(max=_CONFIDENCE_BINS - 1)
    excess_of_bins = torch.bincount(bins, confidences.double() - is_right.double())
    return float(excess_of_bins.abs().sum()) / len(confidences)
