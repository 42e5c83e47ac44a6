"""The network that the linear probe and fine-tuning train, and its monitor."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.evaluation.passes import Passes
from ssl_models.evaluation.probe import label_ranks
from ssl_models.evaluation.report import percent, percent_record
from ssl_models.training.monitor import Monitor, Records, Scores, Verdict, changes, verdict_on

_IF_WORSE = "Start again with lower learning rates, or with a larger --crop-area."


class Standardize(nn.Module):
    """Gives features a fixed centre and scale, so that one learning rate of the classifier suits any backbone."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.scale


class Classifier(nn.Module):
    """A backbone and a linear layer, which may take standardised features."""

    def __init__(self, backbone: nn.Module, width: int, classes: int, standardizes: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.standardize = Standardize(width) if standardizes else nn.Identity()
        self.classifier = nn.Linear(width, classes)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.zeros_(self.classifier.bias)

    def logits(self, images: Tensor) -> Tensor:
        return self.classifier(self.standardize(self.backbone(images)))

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.logits(images).to(images.dtype), labels)}


class AccuracyMonitor(Monitor):
    """Scores `model` on `images` after each epoch. `prepare` makes its input from a batch."""

    scores_each_epoch = True

    def __init__(
        self, model: Classifier, images: Images, passes: Passes, prepare: Callable[[ImageBatch], Tensor]
    ) -> None:
        self._model = model
        self._images = images
        self._passes = passes
        self._prepare = prepare
        self._latest: Scores = {}
        self._records: Records = {}

    def end_epoch(self, epochs: int, is_last: bool) -> Scores:
        self._measure()
        return {f"val_{name}": self._latest[name] for name in ("images", "classes", "top1", "top5")}

    def score(self) -> Scores:
        """A run scores only before its first step and at the end of an epoch, so this needs no pass of its own."""
        if not self._latest:
            self._measure()
        return self._latest

    def records(self) -> Records:
        return self._records

    def merit(self, scores: Scores) -> float:
        return scores["top1"]

    def show(self, scores: Scores) -> str:
        return f"top-1 accuracy {scores['top1']:.1f}%, on {scores['images']:,.0f} images"

    def judge(self, first: Scores, last: Scores) -> Verdict:
        if not last["finite_share"]:
            return Verdict("collapsed", "Verdict: collapsed. The logits are not finite. Lower the learning rates.")
        found = changes(first, last, {"top1": "top-1 accuracy"})
        return verdict_on(found, "More labels may help.", _IF_WORSE)

    def _measure(self) -> None:
        indices, rows = self._passes.collect(self._images, self._ranks)
        is_finite = rows.isfinite()
        self._records = {"top1": percent_record(indices, rows <= 1)}
        self._latest = {
            "images": len(rows),
            "classes": len(self._images.classes),
            "finite_share": float(is_finite.double().mean()),
            **percent("top1", rows <= 1),
            **percent("top5", rows <= 5),
        }

    def _ranks(self, batch: ImageBatch) -> Tensor:
        """The place of each image's own class among its logits, and infinity where those are not finite."""
        images = self._prepare(batch)
        with self._passes.loading.autocast():
            logits = self._model.logits(images)
        labels = torch.from_numpy(self._images.labels[batch.indices]).to(logits.device)
        return label_ranks(logits, labels).float().where(logits.isfinite().all(1), math.inf)
