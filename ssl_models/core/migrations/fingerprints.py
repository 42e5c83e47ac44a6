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

_SAMPLED_IMAGES = 64


def earlier_fingerprint(
    labels: Rows, sizes: Rows, values: Mapping[str, Any] | None, read: Callable[[int], bytes | None]
) -> str:
    """Return the fingerprint that format 1 stored for a set of images.

    Args:
        labels: (N,) each image's class.
        sizes: (N,) each image's size in bytes.
        values: The fields of the images' `ValueMap`, if they have one.
        read: Returns the bytes of the image at an index, or None if it is broken.
    """
    digest = hashlib.sha256(labels.tobytes() + sizes.tobytes())
    if values is not None and values["kind"] != AS_A_VIEWER.kind:
        value_fields = [values[name] for name in VALUE_MAP_FIELDS]
        digest.update(json.dumps([*value_fields, ""]).encode())
    evenly_spaced = np.linspace(0, len(labels) - 1, min(len(labels), _SAMPLED_IMAGES))
    for index in evenly_spaced.round().astype(int).tolist():
        content = read(index)
        digest.update(b"broken" if content is None else content)
    return digest.hexdigest()


def earlier_dense_fingerprint(of_images: str, of_tasks: Iterable[tuple[Rows, str]]) -> str:
    """Return the fingerprint that format 1 stored for images with dense labels.

    Args:
        of_images: The `earlier_fingerprint` of the images.
        of_tasks: For each task, the places of its label files and the `earlier_fingerprint` of those files.
    """
    digest = hashlib.sha256(of_images.encode())
    for label_places, label_fingerprint in of_tasks:
        digest.update(label_places.tobytes() + label_fingerprint.encode())
    return digest.hexdigest()
