"""The rule by which golden cases rebuild their weights from names and shapes."""

import zlib

import numpy as np
import torch


def noise(key, shape):
    return np.random.default_rng(zlib.crc32(key.encode())).standard_normal(tuple(shape))


def golden_weight(key, shape):
    z = noise(key, shape)
    if key.endswith("running_var"):
        z = 1 + 0.1 * abs(z)
    elif len(shape) == 1:
        z = key.endswith("weight") + 0.1 * z
    else:
        z = z / np.sqrt(np.prod(shape[1:]))
    return torch.from_numpy(z).float()
