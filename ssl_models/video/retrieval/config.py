"""The choices of retrieval that flags name. This module imports no torch, so that `--help` is quick."""

from typing import Literal

Similarity = Literal["cosine", "chamfer", "symmetric_chamfer"]
"""How two videos are compared: by their vectors, or by their frames, from the query or in both directions."""
