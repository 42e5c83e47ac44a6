"""Runs of format 1 that have learned labels. They keep no record of their images, so a hold-out cannot avoid those."""

from pathlib import Path
from typing import Any

import yaml

from ssl_models.core.errors import UserError
from ssl_models.data.sources.locating import absolute
from ssl_models.training.saving.training_images import RECORD_FILE, run_folders

_START_OF_FORMAT_1 = b"format_version: 1\n"


def refuse_untraced_runs(data: str | None, *weights: str | None) -> None:
    """Refuse to score on a part of `data` if one of the `weights` is from such a run, and may have learned from it."""
    for folder in run_folders(*weights):
        settings = _settings_of_format_1(folder)
        is_untraced = _learns_labels(settings) and not (folder / RECORD_FILE).exists()
        if is_untraced and data is not None and _may_share_images(settings["data"], data):
            raise UserError(
                f"The run in {folder} has learned labels from {settings['data']}, and the release that made it kept no "
                f"record of which. A score on images held out of {data} could be one on its training images. "
                "Give images that it has not seen as --eval-data."
            )


def _settings_of_format_1(folder: Path) -> dict[str, Any]:
    """Return the folder's settings, or none if it holds a later run or another program's files."""
    file = folder / "config.yaml"
    content = file.read_bytes() if file.is_file() else b""
    return yaml.safe_load(content) if content.startswith(_START_OF_FORMAT_1) else {}


def _learns_labels(settings: dict[str, Any]) -> bool:
    """Return whether these are the settings of a multi-task run, of fine-tuning or of a run on identity pairs."""
    return "tasks" in settings or settings.get("protocol") == "finetune" or settings.get("pairs", "views") != "views"


def _may_share_images(earlier_data: str | None, data: str) -> bool:
    """Return whether one location lies in the other, or the earlier one is gone and may have been moved to `data`."""
    if earlier_data is None:
        return False
    earlier, current = Path(absolute(earlier_data)), Path(absolute(data))
    if not earlier.is_absolute():  # A Hub id or a URL.
        return earlier == current
    if not earlier.exists():
        return True
    earlier, current = earlier.resolve(), current.resolve()
    return earlier.is_relative_to(current) or current.is_relative_to(earlier)
