"""Videos of different lengths without padding, so that no layer works on frames that are not there."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packed(NamedTuple):
    """B videos of up to T frames, N in all, with the indices that convert to and from a padded batch."""

    frames: Tensor
    """(N, C): the frames of one video after another."""
    slots: Tensor
    """(B, T): each video's rows of `frames`. Beyond its end they repeat."""
    valid: Tensor
    """(B, T): false beyond a video's end."""
    places: Tensor
    """(N,): each frame's position in a flattened (B, T)."""

    def spread(self, rows: Tensor) -> Tensor:
        """Turn (N, D) rows into a (B, T, D) batch, with zeros as padding."""
        return rows[self.slots].where(self.valid[..., None], 0)

    def gather(self, padded: Tensor) -> Tensor:
        """Turn a (B, T, D) batch into (N, D) rows, without the padding."""
        return padded.flatten(0, 1)[self.places]


def pack(frames: Tensor, lengths: Tensor, longest: int) -> Packed:
    """Pack (N, C) frames, whose (B,) `lengths` are each from 1 to `longest`. Nothing is read from the device."""
    device = frames.device
    times = torch.arange(longest, device=device)
    starts = lengths.cumsum(0) - lengths
    padding_before_video = torch.arange(len(lengths), device=device) * longest - starts
    padding_before_frame = padding_before_video.repeat_interleave(lengths, output_size=len(frames))
    places = padding_before_frame + torch.arange(len(frames), device=device)
    slots = starts[:, None] + times % lengths[:, None]
    return Packed(frames, slots, valid=times < lengths[:, None], places=places)


def pack_padded(frames: Tensor, lengths: Tensor) -> Packed:
    """Pack a padded (B, T, C) batch. A length above T counts as T."""
    longest = frames.shape[1]
    lengths = lengths.to(frames.device).clamp(max=longest)
    is_frame = torch.arange(longest, device=frames.device) < lengths[:, None]
    return pack(frames[is_frame], lengths, longest)
