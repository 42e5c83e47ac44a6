"""The weights and state that a run writes and restores: its checkpoints, its best weights and its final ones."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssl_models.core.distributed import load_from_main, on_main, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.training.refusals import remedy_for_divergence
from ssl_models.training.saving.best_weights import BestWeights, Fallback, ScoredWeights
from ssl_models.training.saving.checkpoints import (
    FORMAT_VERSION,
    OPTIMIZER_FILE,
    RECORDS_FILE,
    SUMMARY_FILE,
    Checkpoints,
    Snapshot,
)
from ssl_models.training.scoring.monitor import Best
from ssl_models.training.scoring.verdicts import Records, Scores, Verdict
from ssl_models.training.updates.updater import Updater
from ssl_models.weights.delivery import export_run
from ssl_models.weights.files import FILE_NAME, ModelMetadata, read_weights, serialize


class RunStorage:
    """Writes a run's weights and state into its folder. All processes call each method, unless it says otherwise.

    Args:
        folder: The run's folder.
        updater: Holds the model and the optimizer.
        metadata: What is stored with the weights.
        identity: What a resume compares; see `open_run`.
    """

    def __init__(self, folder: Path, updater: Updater, metadata: ModelMetadata, identity: Mapping[str, Any]) -> None:
        self.folder = folder
        self._updater = updater
        self._identity = identity
        self._metadata = replace(metadata, settings=identity["settings"])
        self._checkpoints = Checkpoints(folder)
        self._best = BestWeights(folder)
        self._fallback = Fallback(self._checkpoints.folder, self._metadata)
        self._saved_step: int | None = None

    def restore(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        """Load a checkpoint into the model and the optimizer, and set aside what the folder holds of later steps."""
        if not checkpoint.is_dir():
            raise UserError(f"This machine cannot see {checkpoint}. Put --output-dir on a file system that all share.")
        tensors, stored_metadata = read_weights(checkpoint / FILE_NAME)
        if stored_metadata is not None:
            _refuse_other_network(checkpoint, stored_metadata, self._metadata)

        # This comes first, while the model still has the weights that the run began with.
        if process_index() == 0 and state["scores"]:
            self._fallback.restore(checkpoint, self._updater.model, state["scores"]["first"])
        if checkpoint.parent.resolve() == self._checkpoints.folder.resolve():
            self._saved_step = state["step"]

        self._updater.model.load_state_dict(tensors)
        optimizer_tensors, _ = read_weights(checkpoint / OPTIMIZER_FILE)
        self._updater.load_state(optimizer_tensors, state["updater"])
        on_main(lambda: self._forget_after(state["step"]))

    def offer_best(self, step: int, criterion: Best, score: float) -> None:
        """Keep the present weights for `best/`, if their score leads."""
        if process_index() == 0:
            self._best.offer(self._updater.model, replace(self._metadata, step=step), criterion, score)

    def offer_fallback(self, step: int, scores: dict[str, Scores], merit: Callable[[Scores], float]) -> None:
        """Keep the present weights in case the run ends worse or collapsed, if their merit leads."""
        if process_index() == 0:
            self._fallback.offer(self._updater.model, step, scores, merit)

    def write_best(self, step: int) -> None:
        """Write the kept weights that have not been written yet."""
        on_main(lambda: self._write_best(step))

    def snapshot(self, step: int, state: Mapping[str, Any], first_records: Records, alone: bool = False) -> Snapshot:
        """Return all that a checkpoint holds. The main process may call it `alone`."""
        optimizer_tensors, updater_values = self._updater.state(alone)
        return Snapshot(
            step=step,
            model=self._updater.model_state(),
            optimizer=optimizer_tensors,
            state={"identity": self._identity, "updater": updater_values, **state},
            first_records=first_records,
        )

    def save(self, snapshot: Snapshot, keep: bool, keep_last: int) -> Path:
        """Write a checkpoint, unless this step has one, and return its folder. Only the main process calls it."""
        step = snapshot.step
        if step == self._saved_step:
            return self._checkpoints.path_of(step)
        with self._refusing_nonfinite(step):
            files = {
                FILE_NAME: serialize(snapshot.model, replace(self._metadata, step=step)),
                OPTIMIZER_FILE: serialize(snapshot.optimizer),
                RECORDS_FILE: json.dumps(snapshot.first_records).encode(),
            }
        self._write_best(step)
        checkpoint = self._checkpoints.write(step, files, snapshot.state, keep)
        self._saved_step = step
        self._checkpoints.prune(keep_last)
        return checkpoint

    def load_best_scored(self, last_step: int) -> int:
        """Put the weights of the highest merit into the model, and return their step. Without any, the last stay."""
        kept = self._fallback.kept  # Only the main process has them.
        step = on_main(lambda: last_step if kept is None else kept.step)
        if step != last_step:
            model = self._updater.model
            tensors = model.state_dict()
            load_from_main(model, tensors if kept is None else {name: kept.tensors[name] for name in tensors})
        return step

    def finish(self, step: int, model_step: int, scores: dict[str, Scores], verdict: Verdict | None) -> int:
        """Write the weights that the run delivers, and then its summary. Return the step of those weights.

        `step` is the run's last, and `model_step` is that of the weights which the model now has.
        """
        has_failed = verdict is not None and verdict.is_failure
        weights_step = on_main(lambda: self._deliver(model_step, scores, has_failed))
        summary = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "verdict": verdict.word if verdict else None,
            "weights_step": weights_step,
            "scores": scores,
            "identity": self._identity,
        }
        on_main(lambda: write_atomically(self.folder / SUMMARY_FILE, json.dumps(summary, indent=2).encode()))
        return weights_step

    def _deliver(self, step: int, scores: dict[str, Scores], has_failed: bool) -> int:
        if has_failed and self._fallback.kept is not None:
            delivered = self._fallback.kept
        else:
            delivered = ScoredWeights(tensors=self._updater.model.state_dict(), step=step, scores=scores)
        metadata = replace(self._metadata, step=delivered.step, scores=delivered.scores)
        with self._refusing_nonfinite(step):
            export_run(self.folder, delivered.tensors, metadata)
        return delivered.step

    def _forget_after(self, step: int) -> None:
        with writing_to(self.folder):
            (self.folder / SUMMARY_FILE).unlink(missing_ok=True)
        self._checkpoints.set_aside_after(step)
        self._best.restore()

    def _write_best(self, step: int) -> None:
        with self._refusing_nonfinite(step):
            self._best.write()
            self._fallback.write()

    @contextmanager
    def _refusing_nonfinite(self, step: int) -> Iterator[None]:
        """Turn the refusal to serialize a tensor that is not finite into a message for the user."""
        try:
            yield
        except FloatingPointError as error:
            remedy = remedy_for_divergence(self._identity["settings"])
            raise UserError(
                f"At step {step}, {error} is no longer finite, so nothing more was saved. {remedy}"
            ) from None


def _refuse_other_network(checkpoint: Path, stored: ModelMetadata, now: ModelMetadata) -> None:
    """Refuse what differs although the settings are the same, as when the files of --weights have changed."""
    if stored.backbone.arguments != now.backbone.arguments:
        difference = "model_args"
    elif stored.preprocessing.mean != now.preprocessing.mean or stored.preprocessing.std != now.preprocessing.std:
        difference = "means or standard deviations of the input"
    else:
        return
    raise UserError(
        f"{checkpoint} has other {difference} than --weights now give, so its run cannot continue. "
        f"To keep what it has learned, start a run in another --output-dir with --weights {checkpoint}."
    )
