"""Weights get shared, so what is stored with them names no folder of the machine that made them."""

import re
from collections.abc import Mapping
from typing import Any

_FOLDERS = re.compile(
    r"""
    (?<![^=:,\s])  # A path begins a text, or a part of it, as in "segmentation:table=/data/classes.csv,dice=1".
    (?<!http:) (?<!https:)
    (?: / | file:/ | ~[^/]*/ | [A-Za-z]:[/\\] | \\\\ )
    (?!\s)
    (?: .*[/\\](?=[^/\\]) )?  # Names of folders may hold any character, so this runs on to the last separator.
    """,
    re.VERBOSE | re.DOTALL,
)
_CLASS_NAMES = "legend"
"""Names below this key are kept as they are. Those of Open Images, such as "/m/01g317", look like paths."""


def without_folders(value: Any) -> Any:
    """Return a copy of a JSON value in which each path is cut down to its last name, unless it is relative."""
    if isinstance(value, str):
        return _FOLDERS.sub("", value, count=1)
    if isinstance(value, Mapping):
        return {key: item if key == _CLASS_NAMES else without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(item) for item in value]
    return value
