"""Folders of embeddings of format 1, whose shards hold no checksum for each image."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_PART_OF_A_FILE = re.compile(r"(.*)(?:, tile \d+_\d+$|, row \d+$| \([^()]*\)$|:[^:]*$)", re.DOTALL)
"""Matches the name of an image within a file, such as "a.tif, tile 0_1", "a.parquet, row 3" or "a.zip:b.jpg".

Its group is the name of what holds the image.
"""


def upgrade_identity(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return what a shard's metadata says of the job that wrote it, in today's form.

    Format 1 cropped the centre, and found a mapping of values from the images where the weights had none. In place of
    checksums it has "fingerprints": those of all the job's images and, but for the oldest, of the shard's.
    """
    identity, shard_size = json.loads(metadata["identity"])
    if int(metadata["format_version"]) > 1:
        return {**identity, "shard_size": shard_size, "fingerprints": None}
    return {
        "network": identity["network"],
        "names": identity["names"],
        "crop": "centre",
        "is_mapped_from_data": True,
        "shard_size": shard_size,
        "fingerprints": {"job": identity["data"], "shard": metadata.get("content")},
    }


def may_have_changed(name: str, shard: Path) -> bool:
    """Return whether the file, archive or table that holds an image is missing, or was touched after the shard.

    A fingerprint of format 1 covers the bytes of only 64 images, so for the others the time is all there is to go by.
    """
    while True:
        with suppress(OSError):
            status = os.stat(name)
            last_touched = max(status.st_mtime_ns, status.st_ctime_ns)
            return os.path.isdir(name) or last_touched >= shard.stat().st_mtime_ns
        container = _PART_OF_A_FILE.fullmatch(name)
        if container is None:
            return True
        name = container[1]
