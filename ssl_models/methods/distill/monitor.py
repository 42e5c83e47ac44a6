"""The student's scores, beside the teacher's."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.loading.loader import Loading
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.evaluation.knn import Neighbours
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.methods.distill.model import Student
from ssl_models.methods.distill.teacher import TeacherFeatures, is_known
from ssl_models.pretraining.monitor import FeatureMonitor
from ssl_models.training.monitor import Scores

_NEIGHBOURS = 10


def neighbour_matches(student: Tensor, teacher: Tensor) -> Tensor:
    """For each row of features, whether its nearest other row for the teacher is among the student's ten nearest."""
    rows, nearest = torch.arange(len(student)), []
    for own, count in ((teacher, 1), (student, _NEIGHBOURS)):
        neighbours = Neighbours(own, count, rows)
        neighbours.add(rows, own)
        nearest.append(neighbours.indices)
    return (nearest[0] == nearest[1]).any(1).cpu()


class DistillMonitor(FeatureMonitor):
    titles: ClassVar[Mapping[str, str]] = {
        **FeatureMonitor.titles,
        "neighbour_match": "matching of the teacher's neighbours",
    }

    def __init__(
        self,
        model: Student,
        teacher: TeacherFeatures,
        data: TrainingData,
        config: DistillConfig,
        preprocessing: Preprocessing,
        loading: Loading,
    ) -> None:
        super().__init__(model.backbone, data, config.monitor, preprocessing, loading)
        self._teacher = teacher

    @cached_property
    def _taught(self) -> Tensor:
        of = self._teacher.of_some_training if self._on_training_images else self._teacher.of
        return self._loading.for_scoring(of(self._images, "evaluation"))

    @cached_property
    def _teachers_scores(self) -> dict[str, float]:
        if self._bank is None:
            return {}
        bank = self._teacher.of_some_training(self._bank, "labelled")
        queries, known = (is_known(rows).nonzero()[:, 0].cpu() for rows in (self._taught, bank))
        if not len(queries) or not len(known):
            return {}
        hits = self._knn_hits(self._bank, queries, self._taught[queries], (known, bank[known]))
        return {"teacher_knn_top1": 100 * float(hits.double().mean())} if len(hits) else {}

    def _more_scores(self, indices: Tensor, pooled: Tensor) -> dict[str, float]:
        taught = self._taught[indices]
        known = is_known(taught)
        if not known.any():
            return self._teachers_scores
        matches = neighbour_matches(pooled[known], taught[known])
        return self._percent("neighbour_match", indices[known.cpu()], matches) | self._teachers_scores

    @classmethod
    def show(cls, scores: Scores) -> str:
        teachers = scores.get("teacher_knn_top1")
        return super().show(scores) + ("" if teachers is None else f"; the teacher's k-NN accuracy is {teachers:.1f}%")
