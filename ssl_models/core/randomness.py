"""Random numbers without state: hashes of (seed, epoch, sample).

A sample's draws are therefore the same in any batch, worker, process or library version.
"""

from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

FIRST_METHOD_DRAW = 2**20
"""The views number a key's draws from 0. The numbers from here on are free for a method's own use."""

_LOW_32_BITS = 0xFFFFFFFF


class Purpose(IntEnum):
    """A part of a key that keeps the draws for different jobs independent. Stored runs rest on these values."""

    ORDER = 1
    VIEWS = 2
    REPLACEMENT = 3
    SUBSET = 4
    DROPOUT = 5
    PAIRS = 6
    TASKS = 7
    NEGATIVES = 8


def hash_keys(*parts: ArrayLike) -> NDArray[np.int64]:
    """Return non-negative 63-bit hashes of broadcastable integers, by SplitMix64's finaliser (Steele et al. 2014)."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ np.asarray(part).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).astype(np.int64)


def permutation(count: int, *parts: int) -> NDArray[np.intp]:
    """Return the numbers from 0 to `count - 1` in a random order that follows from `parts`, such as a seed."""
    return np.argsort(hash_keys(*parts, np.arange(count)), kind="stable")


def uniform(keys: Tensor, first: int, count: int) -> Tensor:
    """Return the draws numbered `first` to `first + count - 1` of each key.

    Args:
        keys: (B,) int64 results of `hash_keys`, on any device.
        first: The number of the first draw.
        count: The number of draws for each key.

    Returns:
        (B, count) float32 values in [0, 1).
    """
    draw_numbers = torch.arange(first, first + count, device=keys.device)
    low_halves = keys[:, None] & _LOW_32_BITS
    bits = _mix(low_halves ^ _mix(draw_numbers + 1))
    high_halves = keys[:, None] >> 32
    bits = _mix(bits ^ high_halves)
    # float32 holds 24 bits exactly, so no value rounds up to 1.
    return (bits >> 8).float() / 2**24


def _mix(bits: Tensor) -> Tensor:
    """Return a 32-bit hash of 32-bit integers. Its multipliers are below 2**31, so no product overflows int64."""
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _LOW_32_BITS
    return bits ^ (bits >> 15)
