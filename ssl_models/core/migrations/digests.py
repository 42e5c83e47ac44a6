"""The digest by which folders of format 1 know their network. It hashed the `repr` of two dataclasses."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

_BACKBONE_FIELDS = ("name", "small_stem", "output_stride", "image_size")
_OPTIONAL_BACKBONE_FIELDS = {"arguments": "", "channels": 3}
"""The fields that were hashed only where they differed from these defaults."""

_PREPROCESSING_FIELDS = ("image_size", "crop_share", "mean", "std", "interpolation", "crop_mode")
VALUE_MAP_FIELDS = ("kind", "stored_bands", "bands", "low", "high", "mean", "std", "nodata", "has_opacity", "is_colour")


def earlier_digest(tensors: Iterable[bytes], backbone: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> str:
    """Return the digest that format 1 stored for a network, or an empty text if it could not store such a network.

    Args:
        tensors: The bytes of the network's tensors.
        backbone: The fields of its `BackboneSpec`, as `to_json` gives them.
        preprocessing: The fields of its `Preprocessing`, as `to_json` gives them.
    """
    value_map = preprocessing.get("values") or {}
    if value_map.get("scales_each_file") or value_map.get("folds_bands"):
        return ""

    backbone_fields = list(_BACKBONE_FIELDS)
    for name, default in _OPTIONAL_BACKBONE_FIELDS.items():
        if backbone.get(name, default) != default:
            backbone_fields.append(name)
    backbone_text = _as_in_repr(backbone, backbone_fields)
    preprocessing_text = _as_in_repr(preprocessing, _PREPROCESSING_FIELDS)
    if value_map:
        preprocessing_text += f", values=ValueMap({_as_in_repr(value_map, VALUE_MAP_FIELDS)})"

    digest = hashlib.sha256(f"(BackboneSpec({backbone_text}), Preprocessing({preprocessing_text}))".encode())
    for content in tensors:
        digest.update(content)
    return digest.hexdigest()[:16]


def _as_in_repr(fields: Mapping[str, Any], names: Iterable[str]) -> str:
    """Return the named fields as a dataclass's `repr` lists them."""
    return ", ".join(f"{name}={fields[name]!r}" for name in names)
