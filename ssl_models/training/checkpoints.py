"""What a run stores: checkpoints, written whole or not at all and checked before use, `best/`, and the export."""

import json
import logging
import math
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ssl_models.distributed import on_main, process_index
from ssl_models.errors import UserError, check_format_version
from ssl_models.migrations.runs import upgrade_state
from ssl_models.storage import rename_durably, write_atomically, write_durably, writing_to
from ssl_models.training.monitor import Best
from ssl_models.training.updater import Updater
from ssl_models.weights.export import export_run
from ssl_models.weights.files import FILE_NAME, Description, on_cpu, read_metadata, read_weights, serialize

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE_FILE = "state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
SUMMARY_FILE = "summary.json"
_KEEP_MARK = "keep"
BEST_FOLDER = "best"


class DamagedCheckpoint(Exception):
    """The message says what is wrong."""


class Checkpoints:
    """The checkpoints of one run. Only the main process uses it."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def newest_first(self) -> list[Path]:
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def write(self, step: int, files: Mapping[str, bytes], state: Mapping[str, Any], keep: bool) -> Path:
        """`keep` exempts it from pruning."""
        checks = {name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in files.items()}
        document = {"format_version": FORMAT_VERSION, "step": step, "files": checks, **state}
        files = {**files, STATE_FILE: json.dumps(document, indent=1).encode(), **({_KEEP_MARK: b""} if keep else {})}
        target, partial = self.folder / f"step-{step}", self.folder / ".partial"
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


def read_best(run_folder: Path) -> Description | None:
    file = run_folder / BEST_FOLDER / FILE_NAME
    return Description.from_metadata(read_metadata(file), file) if file.is_file() else None


class BestWeights:
    """A new best waits in memory for the next checkpoint, so that short epochs do not each pay for a write.

    The figure to beat is stored with the weights themselves, so no crash can set the two apart.
    """

    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._leader: Description | None = None
        self._waiting: dict[str, Tensor] | None = None

    def restore(self) -> None:
        self._leader = read_best(self._run_folder)

    def offer(self, model: nn.Module, description: Description, by: Best, score: float) -> None:
        record = getattr(self._leader, by.name, None)
        if by.sign * score > (-math.inf if record is None else by.sign * record):
            filled: dict[str, Any] = {by.name: score}
            self._leader, self._waiting = replace(description, **filled), on_cpu(model.state_dict())

    def write(self) -> None:
        if self._waiting is not None and self._leader is not None:
            export_run(self._run_folder / BEST_FOLDER, self._waiting, self._leader)
            self._waiting = None


class RunStorage:
    """`identity` is what `check_same_run` compares."""

    def __init__(self, folder: Path, updater: Updater, description: Description, identity: Mapping[str, Any]) -> None:
        self._folder, self._updater, self._identity = folder, updater, identity
        self._description = replace(description, settings=identity["settings"])
        self._checkpoints, self._best = Checkpoints(folder), BestWeights(folder)
        setting = "--learning-rate" if "learning_rate" in identity["settings"] else "--base-learning-rate"
        self.remedy_for_divergence = f"Lower {setting}, and start again in another --output-dir."

    def restore(self, checkpoint: Path, state: Mapping[str, Any]) -> None:
        if not checkpoint.is_dir():
            raise UserError(f"This machine cannot see {checkpoint}. Put --output-dir on a file system that all share.")
        tensors, earlier = read_weights(checkpoint / FILE_NAME)
        if earlier and earlier.backbone.arguments != self._description.backbone.arguments:
            raise UserError(
                f"{checkpoint} was built with other model_args than --weights now give, so its run cannot continue. "
                f"To keep what it has learned, start a run in another --output-dir with --weights {checkpoint}."
            )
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
