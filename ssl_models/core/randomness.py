"""Random numbers without state: hashes of (seed, epoch, sample).

A sample's draws are therefore the same in any batch, worker, process or library version.
"""

from enum import IntEnum

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_LOW_32 = 0xFFFFFFFF
FIRST_OWN_DRAW = 2**20
"""The views take a key's draws from 0. Those from here on are for a method's own use."""


class Purpose(IntEnum):
    """Keeps the draws for different jobs independent. The values are part of what a checkpoint means."""

    ORDER = 1
    VIEWS = 2
    REPLACEMENT = 3
    SUBSET = 4
    DROPOUT = 5
    PAIRS = 6
    TASKS = 7
    NEGATIVES = 8


def hash_keys(*parts: ArrayLike) -> NDArray[np.int64]:
    """Non-negative 63-bit hashes of broadcastable integers, by SplitMix64's finaliser (Steele et al. 2014)."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ np.asarray(part).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state >> np.uint64(1)).astype(np.int64)


def permutation(count: int, *parts: int) -> NDArray[np.intp]:
    return np.argsort(hash_keys(*parts, np.arange(count)), kind="stable")


def uniform(keys: Tensor, first: int, count: int) -> Tensor:
    """Draws number `first` to `first + count - 1` of each key: (B,) -> (B, count) float32 in [0, 1)."""
    slots = torch.arange(first, first + count, device=keys.device)
    bits = _mix(_mix((keys[:, None] & _LOW_32) ^ _mix(slots + 1)) ^ (keys[:, None] >> 32))
    return (bits >> 8).float() / 2**24


def _mix(x: Tensor) -> Tensor:
    # A 32-bit hash whose multipliers are below 2**31, so no product overflows int64.
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32
    return x ^ (x >> 15)
