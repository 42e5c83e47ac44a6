"""The digest by which folders of format 1 know their network. It hashed the `repr` of two dataclasses."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

_BACKBONE_FIELDS = ("name", "small_stem", "output_stride", "image_size")
_OPTIONAL_BACKBONE_FIELDS = {"arguments": "", "channels": 3}
_PREPROCESSING_FIELDS = ("image_size", "crop_share", "mean", "std", "interpolation", "crop_mode")
VALUE_MAP_FIELDS = ("kind", "stored_bands", "bands", "low", "high", "mean", "std", "nodata", "has_opacity", "is_colour")


def earlier_digest(tensors: Iterable[bytes], backbone: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> str:
    """Return what format 1 stored for this network. `backbone` and `preprocessing` are as JSON holds them."""
    values = preprocessing.get("values") or {}
    if values.get("scales_each_file") or values.get("folds_bands"):
        return ""  # Format 1 had no such network.
    optional = [name for name, usual in _OPTIONAL_BACKBONE_FIELDS.items() if backbone.get(name, usual) != usual]
    backbone_text = _fields_as_text(backbone, [*_BACKBONE_FIELDS, *optional])
    preprocessing_text = _fields_as_text(preprocessing, _PREPROCESSING_FIELDS)
    if preprocessing.get("values"):
        preprocessing_text += f", values=ValueMap({_fields_as_text(preprocessing['values'], VALUE_MAP_FIELDS)})"
    digest = hashlib.sha256(f"(BackboneSpec({backbone_text}), Preprocessing({preprocessing_text}))".encode())
    for content in tensors:
        digest.update(content)
    return digest.hexdigest()[:16]


def _fields_as_text(fields: Mapping[str, Any], names: Iterable[str]) -> str:
    return ", ".join(f"{name}={fields[name]!r}" for name in names)
