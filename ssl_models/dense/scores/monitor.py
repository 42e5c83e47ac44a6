"""The evaluations made during training, and what they say."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ssl_models.core.distributed import process_index
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.data.loading.loader import Loading
from ssl_models.dense.data.sources import DenseData
from ssl_models.dense.scores.examples import example_sheets
from ssl_models.dense.scores.metrics import CONSTANT, class_scores, direction, main_names, overall
from ssl_models.dense.scores.passes import Sums, predictions
from ssl_models.methods.multitask.config import DenseMonitorConfig
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.training.monitor import HIGHEST_OVERALL_SCORE, Monitor, Records, Scores, Verdict, changes, verdict_on

_SHOWN = 4
_GROUPS = 16
_MARGIN = 1.02
"""An mIoU is better than a constant guess once it is this many times as high."""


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
        self._tasks = network.spec.tasks
        if config.paper_scores:
            self._tasks = tuple(replace(task, has_paper_scores=True) for task in self._tasks)
        self._loading = loading
        self._preprocessing = preprocessing
        self._records: Records = {}

    def score(self) -> Scores:
        if not len(self._images):
            return {}
        sums = Sums(self._tasks, self._loading.device, _GROUPS)
        for predicted in self._predict(images=self._images):
            sums.add(predicted)
        scores = sums.finish(self._loading, len(self._images))
        names = main_names(self._tasks, scores)
        self._records = {name: sums.records[name] for name in names if name in sums.records}
        by_class = {
            f"{task.name}_IoU/{found.entry.name}": found.iou
            for task in self._tasks
            for found in class_scores(task, sums.by_task[task])
        }
        return {**scores, **by_class, "overall": overall({name: scores[name] for name in names})}

    def records(self) -> Records:
        return self._records

    def pictures(self) -> dict[str, Tensor]:
        """For each task, rows of input, truth and prediction."""
        if process_index():
            return {}
        shown = self._images.take(np.unique(np.linspace(0, len(self._images) - 1, _SHOWN).round().astype(np.int64)))
        sheets = example_sheets(self._predict(images=shown, shared=False), self._tasks, self._preprocessing)
        return {f"input, truth, prediction/{task.name}": pil_to_tensor(x) / 255 for task, x in sheets.items()}

    def show(self, scores: Scores) -> str:
        shown = []
        for name in main_names(self._tasks, scores):
            constant = _of_constant_guess(name, scores)
            beside = "" if constant is None else f" (a constant guess has {constant:.4g})"
            shown.append(f"{_spoken(name)} {scores[name]:.4g}{beside}")
        return ", ".join([*shown, f"on {scores['images']:,.0f} images"])

    def judge(self, first: Scores, last: Scores) -> Verdict:
        if not math.isfinite(last["overall"]):
            return Verdict("collapsed", "Verdict: collapsed. The predictions are not finite. Lower --learning-rate.")
        names = main_names(self._tasks, last)
        unlearned = [name for name in names if _is_like_a_constant_guess(name, first, last)]
        titles = {name: _spoken(name) for name in names if name not in unlearned}
        found = changes(first, last, titles, [name for name in names if direction(name) < 0])
        remedy = "Train for longer, or raise a lagging task's weight."
        guesses = f"No better than a constant guess: {', '.join(map(_spoken, unlearned))}."
        if not titles:
            return Verdict("stalled", f"Verdict: stalled. {guesses} {remedy}")
        verdict = verdict_on(found, remedy)
        sentences = [verdict.sentence]
        stuck = [title for name, title in titles.items() if name not in found]
        if verdict.word == "learning" and stuck:
            sentences.append(f"Changed by less than twice the standard error of the change: {', '.join(stuck)}.")
        if unlearned:
            sentences.append(guesses)
        return Verdict(verdict.word, " ".join(sentences))


def _of_constant_guess(name: str, scores: Scores) -> float | None:
    return scores.get(name.removesuffix("mIoU") + CONSTANT) if name.endswith("mIoU") else None


def _is_like_a_constant_guess(name: str, first: Scores, last: Scores) -> bool:
    """Below that score, a rise is no sign of learning and a fall loses nothing."""
    constant = _of_constant_guess(name, last)
    return constant is not None and max(first.get(name, 0), last[name]) <= _MARGIN * constant


def _spoken(name: str) -> str:
    return " ".join(name.rsplit("_", 1))
