"""The evaluations made during training, and what they say."""

import math
from functools import partial

import numpy as np
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ssl_models.data.loader import Loading
from ssl_models.data.randomness import Purpose, permutation
from ssl_models.distributed import process_index
from ssl_models.methods.multitask.config import DenseMonitorConfig
from ssl_models.methods.multitask.data.sources import DenseData
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.scores.examples import example_sheets
from ssl_models.methods.multitask.scores.metrics import class_ious, direction, main_names, overall
from ssl_models.methods.multitask.scores.passes import Sums, predictions
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.monitor import HIGHEST_OVERALL_SCORE, Monitor, Scores, Verdict, changes, verdict_on

_SHOWN, _GROUPS = 4, 16


class DenseMonitor(Monitor):
    best = HIGHEST_OVERALL_SCORE

    def __init__(
        self,
        network: MultiTaskNetwork,
        data: DenseData,
        config: DenseMonitorConfig,
        preprocessing: Preprocessing,
        loading: Loading,
    ) -> None:
        # A score on the images that it learns from would say nothing, so without others there is none.
        images = data.evaluation or data.train.take(np.zeros(0, np.int64))
        self._images = images.take(np.sort(permutation(len(images), Purpose.SUBSET)[: config.eval_samples]))
        self._predict = partial(
            predictions,
            network,
            preprocessing=preprocessing,
            loading=loading,
            batch_size=config.eval_batch_size,
            canvas_size=data.canvas_size,
        )
        self._tasks, self._loading, self._preprocessing = network.spec.tasks, loading, preprocessing

    def score(self) -> Scores:
        if not len(self._images):
            return {}
        sums = Sums(self._tasks, self._loading.device, _GROUPS)
        for predicted in self._predict(images=self._images):
            sums.add(predicted)
        scores = sums.finish(self._loading, len(self._images))
        by_class = {
            f"{task.name}_IoU/{name}": iou
            for task in self._tasks
            if task.has_classes and f"{task.name}_mIoU" in scores
            for name, iou in zip(task.full_legend.names, class_ious(sums.by_task[task]).tolist(), strict=True)
        }
        return {
            **scores,
            **by_class,
            "overall": overall({name: scores[name] for name in main_names(self._tasks, scores)}),
        }

    def pictures(self) -> dict[str, Tensor]:
        """For each task, rows of input, truth and prediction."""
        if process_index():
            return {}
        shown = self._images.take(np.unique(np.linspace(0, len(self._images) - 1, _SHOWN).round().astype(np.int64)))
        sheets = example_sheets(self._predict(images=shown, shared=False), self._tasks, self._preprocessing)
        return {f"input, truth, prediction/{task.name}": pil_to_tensor(x) / 255 for task, x in sheets.items()}

    def show(self, scores: Scores) -> str:
        shown = [f"{_spoken(name)} {scores[name]:.4g}" for name in main_names(self._tasks, scores)]
        return ", ".join([*shown, f"on {scores['images']:,.0f} images"])

    def judge(self, first: Scores, last: Scores) -> Verdict:
        if not math.isfinite(last["overall"]):
            return Verdict("collapsed", "Verdict: collapsed. The predictions are not finite. Lower --learning-rate.")
        names = main_names(self._tasks, last)
        found = changes(first, last, {name: _spoken(name) for name in names}, [x for x in names if direction(x) < 0])
        verdict = verdict_on(found, "Train for longer, or raise a lagging task's weight.")
        if verdict.word == "learning" and (stuck := [_spoken(name) for name in names if name not in found]):
            return Verdict("learning", f"{verdict.sentence} Still within the sampling error: {', '.join(stuck)}.")
        return verdict


def _spoken(name: str) -> str:
    return " ".join(name.rsplit("_", 1))
