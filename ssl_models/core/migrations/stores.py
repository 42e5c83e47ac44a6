"""Feature stores of format 1, and the encoders that were trained on them."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from ssl_models.core.migrations.digests import earlier_digest


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a `store.json` in today's form."""
    if record["format_version"] > 1:
        return record
    return {**record, "keeps_whitening": False}


def upgrade_entries(rows: list[list[Any]], version: int) -> list[list[Any]]:
    """Return a shard's list of videos in today's form. Format 1 kept neither the checksum nor the date of a file."""
    if version > 1:
        return rows
    return [[*row, None, None] for row in rows]


def earlier_identity(
    tensors: Iterable[bytes],
    backbone: Mapping[str, Any],
    preprocessing: Mapping[str, Any],
    pooling: str,
    whitening: str | None,
) -> str:
    """Return the identity that format 1 gave to the features of this backbone, pooling and digest of a whitening."""
    parts = (earlier_digest(tensors, backbone, preprocessing), pooling, whitening)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def earlier_index_name(
    identity: str | None, encoder: Mapping[str, Any] | None, tensors: Iterable[bytes], location: bytes
) -> str:
    """Return the name of the folder in which format 1 kept an index.

    Args:
        identity: The identity of the store's features.
        encoder: The encoder's architecture, as JSON holds it, or None for an index of the plain features.
        tensors: The bytes of the encoder's tensors.
        location: The store's path, or no bytes for an index that lies inside its store.
    """
    encoder_text = None if encoder is None else json.dumps(encoder, sort_keys=True)
    digest = hashlib.sha256(f"({identity!r}, {encoder_text})".encode())
    for content in (*tensors, location):
        digest.update(content)
    return digest.hexdigest()[:16]
