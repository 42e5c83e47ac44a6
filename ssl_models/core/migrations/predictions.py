"""The `predictions.json` of a folder of dense predictions."""

from pathlib import Path
from typing import Any


def upgrade_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Where the record does not name its images, the predictions in `folder` belong to none that could replace them."""
    if "images" in record:
        return record
    images = {}
    for task in record["tasks"]:
        has_inner_folder = record["tasks"][task].get("kind") == "edges"
        place = folder / task / "img" if has_inner_folder else folder / task
        for file in place.rglob("*.*"):
            name = file.relative_to(place).with_suffix("").as_posix()
            images[name] = [f"an image named {name}", "unknown"]
    return {**record, "images": images}
