"""The `predictions.json` of a folder of dense predictions."""

from pathlib import Path
from typing import Any


def upgrade_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the record with its "images", which say what image each prediction in `folder` belongs to.

    Where the record does not name them, the predictions are ascribed to unknown images, so that none is replaced.
    """
    if "images" in record:
        return record
    images = {}
    for task, description in record["tasks"].items():
        task_folder = folder / task
        if description.get("kind") == "edges":
            task_folder /= "img"
        for file in task_folder.rglob("*.*"):
            name = file.relative_to(task_folder).with_suffix("").as_posix()
            images[name] = [f"an image named {name}", "unknown"]
    return {**record, "images": images}
