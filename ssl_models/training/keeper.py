"""What a run stores, and takes up again: checkpoints, exports and the summary. All processes call each method."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssl_models.distributed import on_main, process_index
from ssl_models.errors import UserError
from ssl_models.storage import write_atomically, writing_to
from ssl_models.training.best import BestWeights
from ssl_models.training.checkpoints import FORMAT_VERSION, OPTIMIZER_FILE, SUMMARY_FILE, Checkpoints
from ssl_models.training.monitor import Best
from ssl_models.training.updater import Updater
from ssl_models.weights.export import export_run
from ssl_models.weights.files import FILE_NAME, Description, read_weights, serialize

log = logging.getLogger(__name__)


class Keeper:
    """`identity` is what `check_same_run` compares."""

    def __init__(self, folder: Path, updater: Updater, description: Description, identity: Mapping[str, Any]) -> None:
        self._folder, self._updater, self._identity = folder, updater, identity
        self._description = replace(description, settings=identity["settings"])
        self._checkpoints, self._best = Checkpoints(folder), BestWeights(folder)
        rate = "--learning-rate" if "learning_rate" in identity["settings"] else "--base-learning-rate"
        self.remedy_for_divergence = f"Lower {rate}, and start again in another --output-dir."

    def restore(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        if not checkpoint.is_dir():
            raise UserError(f"This machine cannot see {checkpoint}. Put --output-dir on a file system that all share.")
        self._updater.model.load_state_dict(read_weights(checkpoint / FILE_NAME)[0])
        self._updater.load_state(read_weights(checkpoint / OPTIMIZER_FILE)[0], state["updater"])
        on_main(lambda: self._forget_after(state["step"]))

    def _forget_after(self, step: int) -> None:
        with writing_to(self._folder):
            (self._folder / SUMMARY_FILE).unlink(missing_ok=True)
        self._checkpoints.set_aside_after(step)
        self._best.restore()

    def offer_best(self, step: int, by: Best, score: float) -> None:
        if process_index() == 0:
            self._best.offer(self._updater.model, replace(self._description, step=step), by, score)

    def write_best(self, step: int) -> None:
        def write() -> None:
            with self._refusing_nonfinite(step):
                self._best.write()

        on_main(write)

    def save(self, step: int, state: Mapping[str, Any], keep: bool, keep_last: int) -> Path:
        tensors, values = self._updater.state()

        def write() -> str:
            with self._refusing_nonfinite(step):
                model = serialize(self._updater.model.state_dict(), replace(self._description, step=step))
                files = {FILE_NAME: model, OPTIMIZER_FILE: serialize(tensors)}
                self._best.write()
            written = self._checkpoints.write(
                step, files, {"identity": self._identity, "updater": values, **state}, keep
            )
            self._checkpoints.prune(keep_last)
            return str(written)

        return Path(on_main(write))

    def export(self, step: int, scores: dict[str, Mapping[str, float]]) -> None:
        description = replace(self._description, step=step, scores=scores)

        def write() -> None:
            with self._refusing_nonfinite(step):
                export_run(self._folder, self._updater.model.state_dict(), description)

        on_main(write)

    def mark_finished(self, outcome: Mapping[str, Any]) -> None:
        summary = {"format_version": FORMAT_VERSION, **outcome, "identity": self._identity}
        on_main(lambda: write_atomically(self._folder / SUMMARY_FILE, json.dumps(summary, indent=2).encode()))

    @contextmanager
    def _refusing_nonfinite(self, step: int) -> Iterator[None]:
        try:
            yield
        except FloatingPointError as error:
            raise UserError(
                f"At step {step}, {error} is no longer finite, so nothing more was saved. {self.remedy_for_divergence}"
            ) from None
