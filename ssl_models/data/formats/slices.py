"""One slice of a volume as a small file of its own, so that it is decoded like any other image.

The file is `SIGNATURE`, a line of JSON with the `VolumeFacts`, and a .npy array of the slice between its neighbours.
"""

import io
import json
from typing import NamedTuple

import numpy as np

SIGNATURE = b"\x93SLICE"


class VolumeFacts(NamedTuple):
    """What a slice needs to know of its whole volume."""

    modality: str
    """DICOM's code, such as CT or MR, or "" if it is unknown."""
    low: float
    high: float
    """With `low`, the range of the volume's values, but for a few extreme ones."""
    checksum: str
    """That of the volume's file. So two slices are copies only if their volumes are, however empty both may be."""


def write_slice(stack: np.ndarray, facts: VolumeFacts) -> bytes:
    """Return the file for (3, H, W) values: the slice before, the slice itself, and the one after."""
    file = io.BytesIO()
    file.write(SIGNATURE + json.dumps(facts).encode() + b"\n")
    np.save(file, np.ascontiguousarray(stack), allow_pickle=False)
    return file.getvalue()


def split_slice(content: bytes) -> tuple[bytes, VolumeFacts]:
    """Return the .npy file and the facts that `write_slice` has joined."""
    line, _, array_file = content.removeprefix(SIGNATURE).partition(b"\n")
    return array_file, VolumeFacts(*json.loads(line))
