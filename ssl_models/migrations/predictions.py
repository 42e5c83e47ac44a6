"""The `predictions.json` of a folder of dense predictions."""

from pathlib import Path
from typing import Any


def upgrade_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Where the record does not name its images, the predictions in `folder` belong to none that could replace them."""
    if "images" in record:
        return record
    images = {}
    for task in record["tasks"]:
        for file in (folder / task).rglob("*.*"):
            name = file.relative_to(folder / task).with_suffix("").as_posix()
            images[name] = [f"an image named {name}", "unknown"]
    return {**record, "images": images}
