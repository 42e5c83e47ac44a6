"""Videos of different lengths without padding, so that no layer works on frames that are not there."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packed(NamedTuple):
    frames: Tensor
    """(N, C): the frames of one video after another."""
    slots: Tensor
    """(B, T): each video's rows of `frames`, and any row beyond its end."""
    valid: Tensor
    """(B, T)."""
    places: Tensor
    """(N,): each frame's place in a flattened (B, T)."""

    def spread(self, rows: Tensor) -> Tensor:
        """(N, D) -> (B, T, D), with zeros as padding."""
        return rows[self.slots].where(self.valid[..., None], 0)

    def gather(self, padded: Tensor) -> Tensor:
        """(B, T, D) -> (N, D)."""
        return padded.flatten(0, 1)[self.places]


def pack(frames: Tensor, lengths: Tensor, longest: int) -> Packed:
    """`lengths`, each from 1 to `longest`, add up to N. Nothing is read from the device."""
    times, starts = torch.arange(longest, device=frames.device), lengths.cumsum(0) - lengths
    gaps = torch.arange(len(lengths), device=frames.device) * longest - starts
    places = gaps.repeat_interleave(lengths, output_size=len(frames)) + torch.arange(len(frames), device=frames.device)
    return Packed(frames, starts[:, None] + times % lengths[:, None], times < lengths[:, None], places)


def pack_padded(frames: Tensor, lengths: Tensor) -> Packed:
    """From (B, T, C). A length may exceed T."""
    lengths = lengths.to(frames.device).clamp(max=frames.shape[1])
    return pack(
        frames[torch.arange(frames.shape[1], device=frames.device) < lengths[:, None]], lengths, frames.shape[1]
    )
