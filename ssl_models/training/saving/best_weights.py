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
from ssl_models.training.scoring.monitor import Best
from ssl_models.training.scoring.verdicts import Scores
from ssl_models.weights.delivery import export_run
from ssl_models.weights.files import FILE_NAME, ModelMetadata, on_cpu, read_metadata, read_weights, serialize

BEST_FOLDER = "best"
FALLBACK_FILE = "best-scored.safetensors"


def read_folder_metadata(folder: Path) -> ModelMetadata | None:
    """Return the metadata of the weights in a folder, or None if it has none."""
    file = folder / FILE_NAME
    if not file.is_file():
        return None
    return ModelMetadata.from_metadata(read_metadata(file), file)


def read_best(run_folder: Path) -> ModelMetadata | None:
    """Return the metadata of the weights in a run's `best/`, or None if it has none."""
    return read_folder_metadata(run_folder / BEST_FOLDER)


class BestWeights:
    """The folder `best/`, of a method whose monitor names a `Best`."""

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._leader: ModelMetadata | None = None
        self._unwritten: dict[str, Tensor] | None = None

    def restore(self) -> None:
        """Read the score to beat from the folder."""
        self._leader = read_best(self._run_folder)

    def offer(self, model: nn.Module, metadata: ModelMetadata, criterion: Best, score: float) -> None:
        """Keep the model's weights if `score` beats the leader's."""
        leading_score = getattr(self._leader, criterion.name, None)
        to_beat = -math.inf if leading_score is None else criterion.sign * leading_score
        if criterion.sign * score > to_beat:
            named_score: dict[str, Any] = {criterion.name: score}
            self._leader = replace(metadata, **named_score)
            self._unwritten = on_cpu(model.state_dict())

    def write(self) -> None:
        """Write the leader, unless the folder has it already."""
        if self._unwritten is not None and self._leader is not None:
            export_run(self._run_folder / BEST_FOLDER, self._unwritten, self._leader)
            self._unwritten = None


@dataclass(frozen=True, kw_only=True)
class ScoredWeights:
    """A model's tensors at one step."""

    tensors: Mapping[str, Tensor]
    step: int

    scores: dict[str, Scores]
    """Under "first" those of the starting weights, and under "last" those of these."""


class Fallback:
    """The best weights that a run has scored, which it delivers in place of last ones that are worse or collapsed."""

    def __init__(self, checkpoints_folder: Path, metadata: ModelMetadata) -> None:
        self.kept: ScoredWeights | None = None
        self._file = checkpoints_folder / FALLBACK_FILE
        self._metadata = metadata
        self._is_written = True

    def restore(self, checkpoint: Path, starting_model: nn.Module, first_scores: Scores) -> None:
        """Take the run's own file, or that beside a `checkpoint` of another folder. Without one, begin anew."""
        for file in (self._file, checkpoint.with_name(FALLBACK_FILE)):
            with suppress(UserError):
                tensors, stored = read_weights(file)
                if stored is not None:
                    self._keep(tensors, stored.step, stored.scores)
                    self._is_written = file == self._file
                    return
        if self._metadata.kind == "backbone":
            self._keep(starting_model.state_dict(), 0, {"first": first_scores, "last": first_scores})
        else:  # These runs need not have read their starting weights again, but their best/ began with those.
            self._restore_from_best(checkpoint.parent.parent / BEST_FOLDER / FILE_NAME, first_scores)

    def offer(self, model: nn.Module, step: int, scores: dict[str, Scores], merit: Callable[[Scores], float]) -> None:
        """Keep the model's weights if their scores, under "last", have more merit than those that are kept."""
        if self.kept is None or merit(scores["last"]) > merit(self.kept.scores["last"]):
            self._keep(model.state_dict(), step, scores)

    def write(self) -> None:
        """Write the kept weights, unless the file has them already."""
        if self.kept is not None and not self._is_written:
            metadata = replace(self._metadata, step=self.kept.step, scores=self.kept.scores)
            write_atomically(self._file, serialize(self.kept.tensors, metadata))
            self._is_written = True

    def _restore_from_best(self, file: Path, first_scores: Scores) -> None:
        with suppress(UserError):
            tensors, stored = read_weights(file)
            if stored is not None and stored.overall is not None:
                self._keep(tensors, stored.step, {"first": first_scores, "last": {"overall": stored.overall}})

    def _keep(self, tensors: Mapping[str, Tensor], step: int, scores: dict[str, Scores]) -> None:
        self.kept = ScoredWeights(tensors=on_cpu(self._metadata.exported(tensors)), step=step, scores=scores)
        self._is_written = False
