"""The weights that a run keeps for their scores.

New ones wait in memory for the next checkpoint, so that short epochs do not each pay for a write. The figures to beat
are stored with the weights themselves, so no crash can set the two apart. Only the main process uses these classes.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ssl_models.core.errors import UserError
from ssl_models.core.storage import write_atomically
from ssl_models.training.monitor import Best, Scores
from ssl_models.weights.delivery import export_run
from ssl_models.weights.files import FILE_NAME, ModelMetadata, on_cpu, read_metadata, read_weights, serialize

BEST_FOLDER = "best"
FALLBACK_FILE = "best-scored.safetensors"


def read_description(folder: Path) -> ModelMetadata | None:
    file = folder / FILE_NAME
    return ModelMetadata.from_metadata(read_metadata(file), file) if file.is_file() else None


def read_best(run_folder: Path) -> ModelMetadata | None:
    return read_description(run_folder / BEST_FOLDER)


class BestWeights:
    """The folder `best/`, of a method whose monitor names a `Best`."""

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._leader: ModelMetadata | None = None
        self._waiting: dict[str, Tensor] | None = None

    def restore(self) -> None:
        self._leader = read_best(self._run_folder)

    def offer(self, model: nn.Module, description: ModelMetadata, by: Best, score: float) -> None:
        record = getattr(self._leader, by.name, None)
        if by.sign * score > (-math.inf if record is None else by.sign * record):
            filled: dict[str, Any] = {by.name: score}
            self._leader, self._waiting = replace(description, **filled), on_cpu(model.state_dict())

    def write(self) -> None:
        if self._waiting is not None and self._leader is not None:
            export_run(self._run_folder / BEST_FOLDER, self._waiting, self._leader)
            self._waiting = None


@dataclass(frozen=True, kw_only=True)
class Scored:
    tensors: Mapping[str, Tensor]
    step: int
    scores: dict[str, Scores]
    """Under "first" those of the starting weights, and under "last" those of these."""


class Fallback:
    """The best weights that a run has scored, which it delivers in place of last ones that are worse or collapsed."""

    def __init__(self, checkpoints_folder: Path, description: ModelMetadata) -> None:
        self._file = checkpoints_folder / FALLBACK_FILE
        self._description = description
        self._is_written = True
        self.kept: Scored | None = None

    def restore(self, checkpoint: Path, starting_model: nn.Module, first_scores: Scores) -> None:
        """Take the run's own file, or that beside a `checkpoint` of another folder. Without one, begin anew."""
        for file in (self._file, checkpoint.with_name(FALLBACK_FILE)):
            with suppress(UserError):
                tensors, stored = read_weights(file)
                if stored is not None:
                    self._keep(tensors, stored.step, stored.scores)
                    self._is_written = file == self._file
                    return
        if self._description.kind == "backbone":
            self._keep(starting_model.state_dict(), 0, {"first": first_scores, "last": first_scores})
        else:  # These runs need not have read their starting weights again, but their best/ began with those.
            self._restore_from_best(checkpoint.parent.parent / BEST_FOLDER / FILE_NAME, first_scores)

    def offer(self, model: nn.Module, step: int, scores: dict[str, Scores], merit: Callable[[Scores], float]) -> None:
        """Keep the model's weights if their scores, under "last", have more merit than those that are kept."""
        if self.kept is None or merit(scores["last"]) > merit(self.kept.scores["last"]):
            self._keep(model.state_dict(), step, scores)

    def write(self) -> None:
        if self.kept is not None and not self._is_written:
            description = replace(self._description, step=self.kept.step, scores=self.kept.scores)
            write_atomically(self._file, serialize(self.kept.tensors, description))
            self._is_written = True

    def _restore_from_best(self, file: Path, first_scores: Scores) -> None:
        with suppress(UserError):
            tensors, stored = read_weights(file)
            if stored is not None and stored.overall is not None:
                self._keep(tensors, stored.step, {"first": first_scores, "last": {"overall": stored.overall}})

    def _keep(self, tensors: Mapping[str, Tensor], step: int, scores: dict[str, Scores]) -> None:
        self.kept = Scored(tensors=on_cpu(self._description.exported(tensors)), step=step, scores=scores)
        self._is_written = False
