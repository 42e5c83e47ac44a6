"""Whether the embeddings in a folder are those of this job, whose images may have moved since they were written."""

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.data.images import Images
from ssl_models.evaluation.embedding.shards import EmbeddingShard, read_identity, read_tensor, shard_files
from ssl_models.evaluation.embedding.stale_rows import StaleRows

_CONTAINER = re.compile(r".*(/|:|, row )")
"""The start of a name, up to the end of its folder, archive or table."""


def check_same_job(
    folder: Path,
    shards: Sequence[EmbeddingShard],
    images: Images,
    stale_rows: StaleRows,
    network_digest: Callable[[str], str],
) -> bool:
    """Refuse a folder with the files of another job, and return whether the images have moved.

    Args:
        folder: May hold the shards of an earlier job.
        shards: Those that this job would write.
        images: This job's images.
        stale_rows: Compares shards with those images.
        network_digest: Returns a stored digest if that stands for this job's network, and else another one.
    """

    @cache
    def is_this_network(stored_digest: str) -> bool:
        return network_digest(stored_digest) == stored_digest

    unclaimed = {file: read_identity(file) for file in shard_files(folder)}
    has_moved = False
    for shard in shards:
        for file in shard.files():
            stored = unclaimed.pop(file)
            if stored["shard_size"] != shard.size or not is_this_network(stored["network"]):
                raise another_job_error(folder)
            if stored["names"] != shard.identity["names"]:
                has_moved |= _check_renamed_images(shard, file, images)
    if unclaimed:
        raise another_job_error(folder)

    if has_moved:
        for shard in shards:
            # A shard with checksums has no fingerprints, and is compared row by row later.
            fingerprints = shard.fingerprints()
            if fingerprints is not None and not stale_rows.matches_fingerprints(shard.file, fingerprints):
                raise another_job_error(folder)
    return has_moved


def another_job_error(folder: Path) -> UserError:
    """Return the error for a folder that this job must not write into."""
    return UserError(f"{folder} holds embeddings of other images, weights or settings. Give another --output-dir.")


def _check_renamed_images(shard: EmbeddingShard, file: Path, images: Images) -> bool:
    """Check a shard's `file` that was written when the images had other names, and refuse that of other images.

    Return whether they have moved since the shard's list of names was last written.
    """
    stored_indices = read_tensor(file, "indices").numpy()
    if not np.isin(stored_indices, shard.indices).all():
        raise another_job_error(file.parent)
    if not shard.names_file.is_file():
        return True
    listing = json.loads(shard.names_file.read_bytes())
    old_names = listing["names"] + listing["unreadable"]
    new_names = [images.name(index) for index in shard.indices.tolist()]
    if _relative_names(old_names) != _relative_names(new_names):
        raise another_job_error(file.parent)
    return sorted(old_names) != sorted(new_names)


def _relative_names(names: Sequence[str]) -> list[str]:
    """Return the names sorted, and without the folder, archive or table that all share."""
    container = _CONTAINER.match(os.path.commonprefix(names))  # noqa: RUF071
    start = container.end() if container else 0
    return sorted(name[start:] for name in names)
