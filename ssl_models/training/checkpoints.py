"""`checkpoints/step-N/`: written whole or not at all, and checked before use."""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from ssl_models.errors import check_format_version
from ssl_models.storage import rename_durably, write_durably, writing_to

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATE_FILE = "state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
SUMMARY_FILE = "summary.json"
_KEEP_MARK = "keep"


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
    except OSError as error:
        raise DamagedCheckpoint(f"{Path(error.filename or checkpoint).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{STATE_FILE} is not whole") from None
    return state
