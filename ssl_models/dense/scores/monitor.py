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
from ssl_models.dense.config import DenseMonitorConfig
from ssl_models.dense.data.sources import DenseData
from ssl_models.dense.network import DenseNetwork
from ssl_models.dense.scores.examples import example_sheets
from ssl_models.dense.scores.metrics import CONSTANT_MIOU, class_scores, direction, main_names, overall
from ssl_models.dense.scores.passes import predictions
from ssl_models.dense.scores.sums import Sums
from ssl_models.training.scoring.monitor import HIGHEST_OVERALL_SCORE, Monitor
from ssl_models.training.scoring.verdicts import Records, Scores, Verdict, changes, verdict_on

_PICTURED_IMAGES = 4
_JACKKNIFE_GROUPS = 16
_MARGIN_OVER_CONSTANT = 1.02
"""An mIoU is better than a constant guess once it is this many times as high."""


class DenseMonitor(Monitor):
    """Scores every task on the evaluation images during training. Give it to `Run.steps`.

    The run keeps the weights with the highest "overall" score, the geometric mean of the tasks' main scores.

    Args:
        network: The network that is being trained.
        data: Holds the evaluation images. Without any, nothing is scored.
        config: How many images are scored, and how many at once.
        preprocessing: How the network's inputs are normalised.
        loading: The run's `loading`, with its device and workers.
    """

    best = HIGHEST_OVERALL_SCORE

    def __init__(
        self,
        network: DenseNetwork,
        data: DenseData,
        config: DenseMonitorConfig,
        preprocessing: Preprocessing,
        loading: Loading,
    ) -> None:
        # A score on the images that it learns from would say nothing, so without others there is none.
        images = data.evaluation or data.train.take(np.zeros(0, np.int64))
        subset = permutation(len(images), Purpose.SUBSET)[: config.eval_samples]
        self._images = images.take(np.sort(subset))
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
        """Return each task's scores with their standard errors, each class's IoU, and the overall score."""
        if not len(self._images):
            return {}
        sums = Sums(self._tasks, self._loading.device, _JACKKNIFE_GROUPS)
        for batch in self._predict(images=self._images):
            sums.add(batch)
        scores = sums.finish(self._loading, len(self._images))

        main_scores = {name: scores[name] for name in main_names(self._tasks, scores)}
        self._records = {name: sums.records[name] for name in main_scores if name in sums.records}
        class_ious = {
            f"{task.name}_IoU/{class_score.entry.name}": class_score.iou
            for task in self._tasks
            for class_score in class_scores(task, sums.by_task[task])
        }
        return {**scores, **class_ious, "overall": overall(main_scores)}

    def records(self) -> Records:
        """Return the last evaluation's main scores for each group of images, which the paired test compares."""
        return self._records

    def pictures(self) -> dict[str, Tensor]:
        """Return a picture for each task, with rows of input, truth and prediction. Only the main process has any."""
        if process_index() != 0:
            return {}
        evenly_spaced = np.linspace(0, len(self._images) - 1, _PICTURED_IMAGES).round().astype(np.int64)
        shown = self._images.take(np.unique(evenly_spaced))
        sheets = example_sheets(self._predict(images=shown, sharded=False), self._tasks, self._preprocessing)
        return {f"input, truth, prediction/{task.name}": pil_to_tensor(sheet) / 255 for task, sheet in sheets.items()}

    def show(self, scores: Scores) -> str:
        """Return the main scores as one line for the console."""
        phrases = []
        for name in main_names(self._tasks, scores):
            phrase = f"{_title(name)} {scores[name]:.4g}"
            constant = _constant_guess_score(name, scores)
            if constant is not None:
                phrase += f" (a constant guess has {constant:.4g})"
            phrases.append(phrase)
        return ", ".join([*phrases, f"on {scores['images']:,.0f} images"])

    def judge(self, first: Scores, last: Scores) -> Verdict:
        """Say whether the network has learned between the first evaluation and the last, and which tasks lag."""
        if not math.isfinite(last["overall"]):
            return Verdict("collapsed", "Verdict: collapsed. The predictions are not finite. Lower --learning-rate.")
        names = main_names(self._tasks, last)
        unlearned = [name for name in names if _is_like_a_constant_guess(name, first, last)]
        titles = {name: _title(name) for name in names if name not in unlearned}
        remedy = "Train for longer, or raise a lagging task's weight."
        unlearned_sentence = f"No better than a constant guess: {', '.join(map(_title, unlearned))}."
        if not titles:
            return Verdict("stalled", f"Verdict: stalled. {unlearned_sentence} {remedy}")

        lower_is_better = [name for name in names if direction(name) < 0]
        clear_changes = changes(first, last, titles, lower_is_better)
        verdict = verdict_on(clear_changes, remedy)
        sentences = [verdict.sentence]
        unchanged = [title for name, title in titles.items() if name not in clear_changes]
        if verdict.word == "learning" and unchanged:
            sentences.append(f"Changed by less than twice the standard error of the change: {', '.join(unchanged)}.")
        if unlearned:
            sentences.append(unlearned_sentence)
        return Verdict(verdict.word, " ".join(sentences))


def _constant_guess_score(name: str, scores: Scores) -> float | None:
    """Return what a constant guess scores in place of the named mIoU. Other scores have no such baseline."""
    if not name.endswith("mIoU"):
        return None
    return scores.get(name.removesuffix("mIoU") + CONSTANT_MIOU)


def _is_like_a_constant_guess(name: str, first: Scores, last: Scores) -> bool:
    """Return whether a score has stayed so low that a rise is no sign of learning, and a fall loses nothing."""
    constant = _constant_guess_score(name, last)
    if constant is None:
        return False
    return max(first.get(name, 0), last[name]) <= _MARGIN_OVER_CONSTANT * constant


def _title(name: str) -> str:
    """Turn "depth_RMSE" into "depth RMSE"."""
    return " ".join(name.rsplit("_", 1))
