"""The evaluations made during training, and what they say."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.data.loader import Loading
from ssl_models.data.randomness import Purpose, permutation
from ssl_models.data.views import Standardize
from ssl_models.distributed import process_index
from ssl_models.methods.multitask.config import DenseMonitorConfig
from ssl_models.methods.multitask.data.sources import DenseData
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.scores.maps import as_colours, as_map
from ssl_models.methods.multitask.scores.metrics import direction, main_names, overall
from ssl_models.methods.multitask.scores.passes import Sums, predictions
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.monitor import HIGHEST_OVERALL_SCORE, Monitor, Scores, Verdict, changes, verdict_on

_SHOWN, _TILE_WIDTH, _GROUPS = 4, 256, 16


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
        images = data.evaluation or data.train
        self._images = images.take(np.sort(permutation(len(images), Purpose.SUBSET)[: config.eval_samples]))
        self._predict = partial(
            predictions,
            network,
            preprocessing=preprocessing,
            loading=loading,
            batch_size=config.eval_batch_size,
            canvas_size=data.canvas_size,
        )
        self._tasks, self._loading, self._standardize = network.spec.tasks, loading, Standardize(preprocessing)

    def score(self) -> Scores:
        sums = Sums(self._tasks, self._loading.device, _GROUPS)
        for predicted in self._predict(images=self._images):
            sums.add(predicted)
        scores = sums.finish(self._loading, len(self._images))
        return {**scores, "overall": overall({name: scores[name] for name in main_names(self._tasks, scores)})}

    def pictures(self) -> dict[str, Tensor]:
        """For each task, rows of input, truth and prediction."""
        if process_index():
            return {}
        shown = self._images.take(np.unique(np.linspace(0, len(self._images) - 1, _SHOWN).round().astype(np.int64)))
        rows = defaultdict(list)
        for found in self._predict(images=shown, shared=False):
            for member in range(len(found.indices)):
                image = self._standardize.undo(found.unpadded(found.view.images, member).cpu()).float()
                for task in self._tasks:
                    truth = found.unpadded(found.view.labels[task.name], member).cpu()
                    predicted = as_map(task, found.unpadded(found.outputs[task.name], member))
                    row = torch.cat([image, as_colours(task, truth), as_colours(task, predicted, like=truth)], 2)
                    height = min(max(1, round(_TILE_WIDTH * image.shape[1] / image.shape[2])), 2 * _TILE_WIDTH)
                    rows[task.name].append(F.interpolate(row[None], (height, 3 * _TILE_WIDTH), mode="area")[0])
        return {f"input, truth, prediction/{name}": torch.cat(parts, 1) for name, parts in rows.items()}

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
