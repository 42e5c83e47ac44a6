"""What a run stores: checkpoints, written whole or not at all and checked before use, and its other weights."""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from ssl_models.core.distributed import on_main, process_index
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.runs import upgrade_state
from ssl_models.core.storage import rename_durably, write_atomically, write_durably, writing_to
from ssl_models.training.best_weights import BestWeights, Fallback, Scored
from ssl_models.training.monitor import Best, Records, Scores
from ssl_models.training.updater import Updater
from ssl_models.weights.delivery import export_run
from ssl_models.weights.files import FILE_NAME, ModelMetadata, on_cpu, read_weights, serialize

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE_FILE = "state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
SUMMARY_FILE = "summary.json"
_KEEP_MARK = "keep"
_RECORDS_FILE = "first_records.json"


class DamagedCheckpoint(Exception):
    """The message says what is wrong."""


class Checkpoints:
    """The checkpoints of one run. Only the main process uses it."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def newest_first(self) -> list[Path]:
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def write(self, step: int, files: Mapping[str, bytes], state: Mapping[str, Any], keep: bool) -> Path:
        """`keep` exempts it from pruning."""
        checks = {name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in files.items()}
        document = {"format_version": FORMAT_VERSION, "step": step, "files": checks, **state}
        files = {**files, STATE_FILE: json.dumps(document, indent=1).encode(), **({_KEEP_MARK: b""} if keep else {})}
        target, partial = self.path_of(step), self.folder / ".partial"
        with writing_to(target):
            shutil.rmtree(partial, ignore_errors=True)
            try:
                partial.mkdir(parents=True)
                for name, content in files.items():
                    write_durably(partial / name, content)
                rename_durably(partial, target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return target

    def prune(self, keep_last: int) -> None:
        doomed = self.folder / ".pruned"
        for checkpoint in self.newest_first()[keep_last:]:
            if not (checkpoint / _KEEP_MARK).exists():
                # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
                shutil.rmtree(doomed, ignore_errors=True)
                with writing_to(self.folder):
                    checkpoint.rename(doomed)
                shutil.rmtree(doomed, ignore_errors=True)

    def set_aside_after(self, step: int) -> None:
        """Later checkpoints would be mistaken for this run's future. They are moved, never deleted."""
        for checkpoint in self.newest_first():
            if step_of(checkpoint) > step:
                places = (self.folder / "set-aside" / f"{checkpoint.name}{f'.{n}' if n else ''}" for n in count())
                place = next(place for place in places if not place.exists())
                with writing_to(place):
                    place.parent.mkdir(exist_ok=True)
                    checkpoint.rename(place)
                log.info(f"Moved {checkpoint.name} to {place}.")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def read_state(checkpoint: Path) -> dict[str, Any]:
    """`state.json`, once every file that it lists has proved whole."""
    try:
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
        check_format_version(state["format_version"], FORMAT_VERSION, checkpoint)
        for name, check in state["files"].items():
            content = (checkpoint / name).read_bytes()
            if len(content) != check["bytes"]:
                raise DamagedCheckpoint(f"{name} has {len(content):,} of its {check['bytes']:,} bytes")
            if zlib.crc32(content) != check["crc32"]:
                raise DamagedCheckpoint(f"the content of {name} has changed")
        return upgrade_state(state)
    except OSError as error:
        raise DamagedCheckpoint(f"{Path(error.filename or checkpoint).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{STATE_FILE} is not whole") from None


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What a checkpoint holds. Its tensors may be the run's own, which the next optimizer step changes."""

    step: int
    model: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    state: Mapping[str, Any]
    first_records: Records

    def on_host(self) -> "Snapshot":
        return replace(self, model=on_cpu(self.model), optimizer=on_cpu(self.optimizer))


def read_first_records(checkpoint: Path) -> Records:
    file = checkpoint / _RECORDS_FILE
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _other_reading(earlier: ModelMetadata, now: ModelMetadata) -> str | None:
    """Say what differs although the settings are the same, as when the files of --weights have changed."""
    if earlier.backbone.arguments != now.backbone.arguments:
        return "model_args"
    if (earlier.preprocessing.mean, earlier.preprocessing.std) != (now.preprocessing.mean, now.preprocessing.std):
        return "means or standard deviations of the input"
    return None


class RunStorage:
    """`identity` is what `check_same_run` compares."""

    def __init__(self, folder: Path, updater: Updater, description: ModelMetadata, identity: Mapping[str, Any]) -> None:
        self._folder, self._updater, self._identity = folder, updater, identity
        self._description = replace(description, settings=identity["settings"])
        self._checkpoints, self._best = Checkpoints(folder), BestWeights(folder)
        self._fallback = Fallback(self._checkpoints.folder, self._description)
        self._saved_step: int | None = None
        setting = "--learning-rate" if "learning_rate" in identity["settings"] else "--base-learning-rate"
        self.remedy_for_divergence = f"Lower {setting}, and start again in another --output-dir."

    def restore(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        if not checkpoint.is_dir():
            raise UserError(f"This machine cannot see {checkpoint}. Put --output-dir on a file system that all share.")
        tensors, earlier = read_weights(checkpoint / FILE_NAME)
        if earlier and (difference := _other_reading(earlier, self._description)):
            raise UserError(
                f"{checkpoint} has other {difference} than --weights now give, so its run cannot continue. "
                f"To keep what it has learned, start a run in another --output-dir with --weights {checkpoint}."
            )
        if process_index() == 0 and state["scores"]:
            self._fallback.restore(checkpoint, self._updater.model, state["scores"]["first"])
        if checkpoint.parent.resolve() == self._checkpoints.folder.resolve():
            self._saved_step = state["step"]
        self._updater.model.load_state_dict(tensors)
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

    def offer_fallback(self, step: int, scores: dict[str, Scores], merit: Callable[[Scores], float]) -> None:
        if process_index() == 0:
            self._fallback.offer(self._updater.model, step, scores, merit)

    def write_best(self, step: int) -> None:
        on_main(lambda: self._write_best(step))

    def _write_best(self, step: int) -> None:
        with self._refusing_nonfinite(step):
            self._best.write()
            self._fallback.write()

    def snapshot(self, step: int, state: Mapping[str, Any], first_records: Records, alone: bool = False) -> Snapshot:
        """All processes call it, unless the main one does `alone`."""
        tensors, values = self._updater.state(alone)
        return Snapshot(
            step=step,
            model=self._updater.model_state(),
            optimizer=tensors,
            state={"identity": self._identity, "updater": values, **state},
            first_records=first_records,
        )

    def save(self, snapshot: Snapshot, keep: bool, keep_last: int) -> Path:
        """Write a checkpoint, unless this step has one. Only the main process calls it."""
        step = snapshot.step
        if step == self._saved_step:
            return self._checkpoints.path_of(step)
        with self._refusing_nonfinite(step):
            files = {
                FILE_NAME: serialize(snapshot.model, replace(self._description, step=step)),
                OPTIMIZER_FILE: serialize(snapshot.optimizer),
                _RECORDS_FILE: json.dumps(snapshot.first_records).encode(),
            }
        self._write_best(step)
        written = self._checkpoints.write(step, files, snapshot.state, keep)
        self._saved_step = step
        self._checkpoints.prune(keep_last)
        return written

    def export(self, step: int, scores: dict[str, Scores], has_failed: bool) -> int:
        """Write the weights that the run delivers, and return their step. One that `has_failed` gives its best."""

        def write() -> int:
            delivered = Scored(tensors=self._updater.model.state_dict(), step=step, scores=scores)
            if has_failed and self._fallback.kept is not None:
                delivered = self._fallback.kept
            description = replace(self._description, step=delivered.step, scores=delivered.scores)
            with self._refusing_nonfinite(step):
                export_run(self._folder, delivered.tensors, description)
            return delivered.step

        return on_main(write)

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
