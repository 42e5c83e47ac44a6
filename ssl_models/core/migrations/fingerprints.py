"""The fingerprint by which folders of format 1 know their images. It read the bytes of only 64 of them."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssl_models.core.migrations.digests import VALUE_MAP_FIELDS
from ssl_models.core.preprocessing import AS_A_VIEWER

Rows = NDArray[np.int64]


def earlier_fingerprint(
    labels: Rows, sizes: Rows, values: Mapping[str, Any] | None, read: Callable[[int], bytes | None]
) -> str:
    """`values` are the fields of the images' mapping. `read` gives an image's bytes, or None if it is broken."""
    digest = hashlib.sha256(labels.tobytes() + sizes.tobytes())
    if values is not None and values["kind"] != AS_A_VIEWER.kind:
        digest.update(json.dumps([*(values[name] for name in VALUE_MAP_FIELDS), ""]).encode())
    for index in np.linspace(0, len(labels) - 1, min(len(labels), 64)).round().astype(int).tolist():
        content = read(index)
        digest.update(b"broken" if content is None else content)
    return digest.hexdigest()


def earlier_dense_fingerprint(of_images: str, of_tasks: Iterable[tuple[Rows, str]]) -> str:
    """`of_tasks` has, for each task, the places of its label files and their earlier fingerprint."""
    digest = hashlib.sha256(of_images.encode())
    for places, of_files in of_tasks:
        digest.update(places.tobytes() + of_files.encode())
    return digest.hexdigest()
