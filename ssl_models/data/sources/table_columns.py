"""Which columns of a table hold its images, labels, splits and groups. Imported only when a table is opened."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.formats.rasters import as_npy, reading
from ssl_models.data.images import LABEL_NAMES
from ssl_models.data.sources.path_lists import GROUP_NAMES
from ssl_models.data.sources.table_store import array_dtype
from ssl_models.data.sources.tables import IMAGE_NAMES, WEBDATASET_KEY, datasets

Features = Mapping[str, Any]
"""The type of each column, as `datasets` describes it."""

_ARRAY_NAMES = ("npy", "pixels", "pixel_values", "array", "bands")


@dataclass(frozen=True)
class Columns:
    """The names of the columns in which a table keeps its images, labels, splits and groups."""

    images: Sequence[str]
    """A row's image is in the first that it fills: WebDataset has a column for each suffix."""
    label: str | None
    label_key: str | None
    """The label's key, where its column holds JSON objects."""
    class_names: Sequence[str]
    """The names for which the labels are numbers, where the table declares them."""
    array_type: str | None = None
    """The type of the numbers, where the images are arrays."""
    split: str | None = None
    group: str | None = None

    @classmethod
    def find(cls, features: Features, config: DataConfig, location: str) -> "Columns":
        """Return the columns that `config` names, and find the others by their types and their usual names."""
        images = _find_image_columns(features, config.image_column, location)
        label = _find_label(features, config.label_column, location)
        others = {name: feature for name, feature in features.items() if _is_scalar(feature) and name != label.column}
        return cls(
            images=images,
            label=label.column,
            label_key=label.json_key,
            class_names=getattr(_item_type(features.get(label.column or "")), "names", None) or (),
            array_type=array_dtype(features[images[0]]),
            split=_first_named(others, ["split"]),
            group=_first_named(others, GROUP_NAMES),
        )

    def cell(self, row: Mapping[str, Any]) -> Any:
        """Return the cell that holds a row's image, or None. An array is returned as the bytes of a .npy file."""
        cell = next(filter(None, (row[name] for name in self.images)), None)
        if not cell or not self.array_type:
            return cell
        with reading():
            return as_npy(np.array(cell, self.array_type))

    def class_name(self, value: Any) -> str | None:
        """Return the class that a cell of the labels' column names, or None if it names none. A list becomes JSON."""
        if isinstance(value, list):
            return json.dumps([name for name in map(self.class_name, value) if name is not None])
        if value is not None and self.label_key is not None:
            value = value[self.label_key]
        if _is_missing(value) or value == -1:
            return None
        if isinstance(value, int) and 0 <= value < len(self.class_names):
            return self.class_names[value]
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        return str(value)

    def undecoded(self, table: Any) -> Any:
        """Return the table with only these columns, and with images as files: our decoders decide what they show."""
        table = table.select_columns([*self.images, *filter(None, [self.label, self.split, self.group])])
        for name in self.images:
            if isinstance(table.features[name], datasets.Image):
                table = table.cast_column(name, datasets.Image(decode=False))
        return table


class _Label(NamedTuple):
    column: str | None
    json_key: str | None = None


def cell_text(value: Any, feature: Any) -> str:
    """Return a cell of splits or groups as text, or "" if it is empty. A `ClassLabel` stores the number of its name."""
    if _is_missing(value):
        return ""
    if isinstance(feature, datasets.ClassLabel) and value >= 0:
        return feature.names[value]
    return str(value).strip()


def _is_missing(value: Any) -> bool:
    return value is None or value != value  # Only NaN differs from itself.


def _is_scalar(feature: Any) -> bool:
    return isinstance(feature, datasets.Value | datasets.ClassLabel)


def _item_type(feature: Any) -> Any:
    """Return the type of the items in a column of lists, and any other type as it is."""
    return getattr(feature, "feature", feature)


def _find_image_columns(features: Features, wanted: str | None, location: str) -> list[str]:
    """Return the column of the images, followed by any that hold the same field of WebDataset in other formats."""
    formats = _formats_by_first_column(features) if wanted is None else {name: [name] for name in features}
    candidates = {name: feature for name, feature in features.items() if name in formats}
    usual_names = (*IMAGE_NAMES, *_ARRAY_NAMES)
    column = _find_column(candidates, wanted, "--image-column", datasets.Image, usual_names, location)
    if not column:
        array_columns = [name for name, feature in features.items() if array_dtype(feature)]
        if len(array_columns) != 1:
            raise UserError(f"{location} has no image column. Name it with --image-column: {', '.join(features)}.")
        column = array_columns[0]
    if not _may_hold_images(features[column]):
        raise UserError(
            f"Column {column!r} of {location} holds {features[column]}, not image files, their paths or arrays of "
            f"pixels. Choose another with --image-column: {', '.join(features)}."
        )
    return formats[column]


def _formats_by_first_column(features: Features) -> dict[str, list[str]]:
    """Group WebDataset's columns of images that differ only in their suffix. Any other column is a group alone."""
    groups = defaultdict(list)
    for name in sorted(features, key=str.lower):
        is_image_field = WEBDATASET_KEY in features and isinstance(features[name], datasets.Image)
        group = f"{name.rpartition('.')[0]}." if is_image_field else name
        groups[group].append(name)
    return {names[0]: names for names in groups.values()}


def _may_hold_images(feature: Any) -> bool:
    if isinstance(feature, datasets.Image) or array_dtype(feature):
        return True
    if isinstance(feature, dict):
        return "bytes" in feature or "path" in feature
    return str(getattr(feature, "dtype", "")).endswith(("binary", "string"))


def _find_label(features: Features, wanted: str | None, location: str) -> _Label:
    """Return where the labels are. In WebDataset that may be a key of a JSON field, named as in `json.label`."""
    is_webdataset = WEBDATASET_KEY in features
    candidates = {
        name: feature for name, feature in features.items() if _is_scalar(feature) and name.lower() != "split"
    }
    # A column of lists counts only if it is named.
    if wanted is not None and _is_scalar(_item_type(features.get(wanted))):
        candidates[wanted] = features[wanted]
    in_json = {}
    if is_webdataset:
        for column, feature in features.items():
            for key in _json_keys(feature):
                candidates[f"{column}.{key}"] = feature[key]
                in_json[f"{column}.{key}"] = _Label(column, key)

    name = _find_column(candidates, wanted, "--label-column", datasets.ClassLabel, LABEL_NAMES, location)
    if name is None and is_webdataset:
        dotted = (name for usual in LABEL_NAMES for name in candidates if name.lower().endswith(f".{usual}"))
        name = next(dotted, None)
    return in_json.get(name or "", _Label(name))


def _json_keys(feature: Any) -> list[str]:
    """Return the keys of the scalars in a column of JSON objects. Any other column has none."""
    if not isinstance(feature, dict):
        return []
    return [key for key, inner in feature.items() if isinstance(inner, datasets.Value)]


def _find_column(
    features: Features, wanted: str | None, flag: str, feature_type: type, usual_names: Sequence[str], location: str
) -> str | None:
    """Return the column `wanted` by `flag`, or else the one of that type. A usual name settles several or none."""
    if wanted is not None:
        if wanted not in features:
            raise UserError(f"{flag} is {wanted!r}, which is no such column of {location}: {', '.join(features)}.")
        return wanted
    of_type = {name: feature for name, feature in features.items() if isinstance(feature, feature_type)}
    column = _first_named(of_type or features, usual_names)
    if column is not None:
        return column
    if len(of_type) > 1:
        raise UserError(f"{location} has several columns of that kind. Choose one with {flag}: {', '.join(of_type)}.")
    return next(iter(of_type), None)


def _first_named(features: Features, names: Sequence[str]) -> str | None:
    """Return the column that has the earliest of `names`, in any letter case."""
    return next((column for name in names for column in features if column.lower() == name), None)
