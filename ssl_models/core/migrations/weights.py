"""The metadata of a `model.safetensors`, and the record of an export."""

import json
from collections.abc import Mapping
from typing import Any


def upgrade_description(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of a `ModelMetadata`, as JSON holds them, from the metadata of a safetensors file."""
    description = json.loads(metadata["ssl_models"])
    if int(metadata["format_version"]) > 1:
        return description
    preprocessing = {**description["preprocessing"], "crop": "centre"}
    if "kind" in metadata:
        return {**description, "kind": metadata["kind"], "preprocessing": preprocessing}
    # The releases that stored no kind also read every file as an 8-bit photo, so that is what these weights know.
    preprocessing["as_photos"] = True
    kind = _kind_of(description.get("network", {}))
    # Prediction has no flag by which a user could say that dark files were among them, so it reads as training did.
    preprocessing["as_a_viewer"] = kind == "multitask"
    return {**description, "kind": kind, "preprocessing": preprocessing}


def crop_of_export(record: Mapping[str, Any]) -> str | None:
    """Return the --crop that an `export.json` was written with. Format 1 always cropped the centre."""
    if record["format_version"] == 1:
        return "centre"
    return record["preprocessing"].get("crop")


def _kind_of(network: Mapping[str, Any]) -> str:
    """Return the kind of weights that were stored without one, from the description of their network."""
    if not network:
        return "backbone"
    return "video" if "frame_width" in network else "multitask"
