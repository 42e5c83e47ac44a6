"""A run's checkpoints, which are written whole or not at all, and checked before use."""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ssl_models.core.errors import check_format_version
from ssl_models.core.migrations.runs import upgrade_state
from ssl_models.core.storage import rename_durably, write_durably, writing_to
from ssl_models.training.scoring.verdicts import Records
from ssl_models.weights.files import on_cpu

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE_FILE = "state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
RECORDS_FILE = "first_records.json"
SUMMARY_FILE = "summary.json"
_KEEP_MARK = "keep"


class DamagedCheckpoint(Exception):
    """A checkpoint is not whole. The message says what is wrong."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What a checkpoint holds. Its tensors may be the run's own, which the next optimizer step changes."""

    step: int
    model: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    state: Mapping[str, Any]
    first_records: Records

    def on_host(self) -> "Snapshot":
        """Return a copy that later steps do not change."""
        return replace(self, model=on_cpu(self.model), optimizer=on_cpu(self.optimizer))


class Checkpoints:
    """The folder `checkpoints/` of one run. Only the main process uses it."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def newest_first(self) -> list[Path]:
        checkpoints = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(checkpoints, key=step_of, reverse=True)

    def write(self, step: int, files: Mapping[str, bytes], state: Mapping[str, Any], keep: bool) -> Path:
        """Write a step's `files` and `state` into its folder, and return that. `keep` exempts it from pruning."""
        checks = {name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in files.items()}
        document = {"format_version": FORMAT_VERSION, "step": step, "files": checks, **state}
        contents = {**files, STATE_FILE: json.dumps(document, indent=1).encode()}
        if keep:
            contents[_KEEP_MARK] = b""

        checkpoint = self.path_of(step)
        unfinished = self.folder / ".partial"
        with writing_to(checkpoint):
            shutil.rmtree(unfinished, ignore_errors=True)
            try:
                unfinished.mkdir(parents=True)
                for name, content in contents.items():
                    write_durably(unfinished / name, content)
                rename_durably(unfinished, checkpoint)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
        return checkpoint

    def prune(self, keep_last: int) -> None:
        """Delete all but the newest `keep_last` checkpoints, and those that are kept for good."""
        doomed = self.folder / ".pruned"
        for checkpoint in self.newest_first()[keep_last:]:
            if (checkpoint / _KEEP_MARK).exists():
                continue
            # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
            shutil.rmtree(doomed, ignore_errors=True)
            with writing_to(self.folder):
                checkpoint.rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)

    def set_aside_after(self, step: int) -> None:
        """Move later checkpoints away, since they would be mistaken for this run's future. None is deleted."""
        for checkpoint in self.newest_first():
            if step_of(checkpoint) <= step:
                continue
            target = self._free_place_aside(checkpoint.name)
            with writing_to(target):
                target.parent.mkdir(exist_ok=True)
                checkpoint.rename(target)
            log.info(f"Moved {checkpoint.name} to {target}.")

    def _free_place_aside(self, name: str) -> Path:
        target = self.folder / "set-aside" / name
        number = 0
        while target.exists():
            number += 1
            target = target.with_name(f"{name}.{number}")
        return target


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's `state.json`, once every file that it lists has proved whole.

    Raises:
        DamagedCheckpoint: A file is missing, cut short or changed.
    """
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


def read_first_records(checkpoint: Path) -> Records:
    """Return each image's scores at the start of the run, if the checkpoint has them."""
    file = checkpoint / RECORDS_FILE
    return json.loads(file.read_bytes()) if file.is_file() else {}
