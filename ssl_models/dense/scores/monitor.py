"""The evaluations made during training, and what they say."""

import math
from collections.abc import Iterator, Mapping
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
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.sources import DenseData
from ssl_models.dense.network import DenseNetwork
from ssl_models.dense.scores.cases import Cases
from ssl_models.dense.scores.examples import ImageError, WorstImages, example_sheets
from ssl_models.dense.scores.exhibits import views_exhibit, worst_exhibit
from ssl_models.dense.scores.guesses import GUESSES, GuessSums, fit_guesses, guess_score_name
from ssl_models.dense.scores.metrics import class_scores, direction, main_names, overall
from ssl_models.dense.scores.passes import predictions
from ssl_models.dense.scores.sums import Sums
from ssl_models.dense.tasks import Task
from ssl_models.training.scoring.exhibits import Exhibit, confusion_exhibit
from ssl_models.training.scoring.monitor import HIGHEST_OVERALL_SCORE, Monitor
from ssl_models.training.scoring.verdicts import Records, Scores, Verdict, changes, verdict_on

_PICTURED_IMAGES = 4
_WORST_IMAGES = 3
_JACKKNIFE_GROUPS = 16
_MARGIN_OVER_CONSTANT = 1.02
"""A score is better than a constant guess once it is this many times as good."""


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
        self._images = _subset(images, config.eval_samples)
        self._cases = Cases.of(self._images)
        self._fit_guesses = partial(fit_guesses, data.train, preprocessing, data.canvas_size)
        self._guess_scores: Scores | None = None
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
        self._data = data
        self._records: Records = {}
        self._sums: Mapping[Task, Tensor] = {}
        self._worst: Mapping[Task, list[ImageError]] = {}

    def score(self) -> Scores:
        """Return each task's scores with their standard errors, the guesses', each class's, and the overall one."""
        if not len(self._images):
            return {}
        device = self._loading.device
        sums = Sums(self._tasks, device, _JACKKNIFE_GROUPS, self._cases)
        guesses = self._fit_guesses() if self._guess_scores is None else {}  # Their scores never change.
        guess_sums = GuessSums(guesses, self._tasks, device, self._cases)
        worst = WorstImages(self._tasks)
        for batch in self._predict(images=self._images):
            for tally in (sums, guess_sums, worst):
                tally.add(batch)
        scores = sums.finish(self._loading, len(self._images))
        self._sums = sums.by_task
        self._worst = worst.gather(_WORST_IMAGES)
        if self._guess_scores is None:
            self._guess_scores = guess_sums.finish()
        scores = {**self._guess_scores, **scores}

        main_scores = {name: scores[name] for name in main_names(self._tasks, scores)}
        self._records = {name: sums.records[name] for name in main_scores if name in sums.records}
        class_ious = {
            f"{task.name}_IoU/{class_score.entry.name}": class_score.iou
            for task in self._tasks
            for class_score in class_scores(task, sums.by_task[task])
        }
        class_dice = {
            f"{task.name}_Dice/{name}": score
            for task, dice in sums.dice.items()
            for name, score in dice.by_class().items()
        }
        return {**scores, **class_ious, **class_dice, "overall": overall(main_scores)}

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

    def exhibits(self) -> Iterator[Exhibit]:
        """Yield some training views, and for each task any confusions of its classes, and its worst predictions."""
        yield views_exhibit(self._data, self._preprocessing)
        for task, worst in self._worst.items():
            if task.has_classes:
                title = f"Which classes of {task.name} are confused"
                yield confusion_exhibit(title, task.full_legend.names, self._sums[task].numpy(), "pixels")
            yield worst_exhibit(task, worst, self._images, self._predict, self._preprocessing)

    def show(self, scores: Scores) -> str:
        """Return the main scores as one line for the console."""
        phrases = []
        for name in main_names(self._tasks, scores):
            phrase = f"{_title(name)} {scores[name]:.4g}"
            guessed = [f"{guess} {score:.4g}" for guess, score in _guess_scores(name, scores).items()]
            phrases.append(f"{phrase} ({', '.join(guessed)})" if guessed else phrase)
        dice_names = [f"{task.name}_Dice" for task in self._tasks]
        phrases += [f"{_title(name)} {scores[name]:.4g}" for name in dice_names if name in scores]
        unit = f"slices of {len(self._cases.names):,} volumes" if self._cases else "images"
        return ", ".join([*phrases, f"on {scores['images']:,.0f} {unit}"])

    def judge(self, first: Scores, last: Scores) -> Verdict:
        """Say whether the network has learned between the first evaluation and the last, and which tasks lag."""
        if not math.isfinite(last["overall"]):
            return Verdict("collapsed", "Verdict: collapsed. The predictions are not finite. Lower --learning-rate.")
        names = main_names(self._tasks, last)
        unbeaten = {name: _unbeaten_guess(name, first, last) for name in names}
        unlearned = {name: guess for name, guess in unbeaten.items() if guess}
        remedy = "Train for longer, or raise a lagging task's weight."
        unlearned_sentence = _no_better_than(unlearned)

        # A score that never beat the constant has nothing to lose. One below the regression can lose, but not gain.
        titles = {name: _title(name) for name in names if unbeaten[name] != "constant"}
        lower_is_better = [name for name in names if direction(name) < 0]
        clear_changes = {
            name: change
            for name, change in changes(first, last, titles, lower_is_better).items()
            if name not in unlearned or not change.is_gain
        }
        if not clear_changes and len(unlearned) == len(names):
            return Verdict("stalled", f"Verdict: stalled. {unlearned_sentence} {remedy}")

        verdict = verdict_on(clear_changes, remedy)
        sentences = [verdict.sentence]
        unchanged = [_title(name) for name in names if name not in clear_changes and name not in unlearned]
        if verdict.word == "learning" and unchanged:
            sentences.append(f"Changed by less than twice the standard error of the change: {', '.join(unchanged)}.")
        if unlearned:
            sentences.append(unlearned_sentence)
        return Verdict(verdict.word, " ".join(sentences))


def _subset(images: DenseImages, most: int | None) -> DenseImages:
    """Return up to `most` of the images, in their order. Volumes stay whole, and there is at least one."""
    cases = Cases.of(images)
    if cases is None or most is None:
        return images.take(np.sort(permutation(len(images), Purpose.SUBSET)[:most]))
    order = permutation(len(cases.names), Purpose.SUBSET)
    slices_so_far = np.bincount(cases.codes)[order].cumsum()
    chosen = order[: max(int((slices_so_far <= most).sum()), 1)]
    return images.take(np.flatnonzero(np.isin(cases.codes, chosen)))


def _guess_scores(name: str, scores: Scores) -> dict[str, float]:
    """Return what each of GUESSES scores in place of the named score."""
    names = {guess: guess_score_name(name, guess) for guess in GUESSES}
    return {guess: scores[guess_name] for guess, guess_name in names.items() if guess_name in scores}


def _unbeaten_guess(name: str, first: Scores, last: Scores) -> str | None:
    """Return the simplest guess that the named score has not beaten, neither at first nor at last."""
    sign = direction(name)
    best = max(sign * first.get(name, last[name]), sign * last[name])
    for guess, score in _guess_scores(name, last).items():
        margin = _MARGIN_OVER_CONSTANT**sign if guess == "constant" else 1
        if best <= sign * score * margin:
            return guess
    return None


def _no_better_than(guess_of_score: Mapping[str, str]) -> str:
    """Return a sentence for each guess, with the scores that have not beaten it."""
    sentences = []
    for guess, description in GUESSES.items():
        titles = [_title(name) for name, unbeaten in guess_of_score.items() if unbeaten == guess]
        if titles:
            sentences.append(f"No better than {description}: {', '.join(titles)}.")
    return " ".join(sentences)


def _title(name: str) -> str:
    """Turn "depth_RMSE" into "depth RMSE"."""
    return " ".join(name.rsplit("_", 1))
