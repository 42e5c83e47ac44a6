"""The built-in demo: clips whose frames are scikit-learn's handwritten digits, with the pixels as features.

Related clips share some shots of the digits 0 to 6. Every clip also has shots of 7, 8 and 9, which mean nothing.
"""

import numpy as np
import torch

from ssl_models.methods.tca.config import DEMO_CLIPS
from ssl_models.methods.tca.features.videos import VideosInMemory

_GROUPS, _CLIPS, _SHOTS = 400, 4, 3


def demo_clips() -> VideosInMemory:
    from sklearn.datasets import load_digits

    digits, random = load_digits(), np.random.default_rng(0)
    pixels = digits.data - digits.data.mean(0)
    pixels /= np.linalg.norm(pixels, axis=1, keepdims=True)
    content, filler = random.permutation(pixels[digits.target < 7]), pixels[digits.target >= 7]
    clips = {}
    for group, shots in enumerate(content[: _GROUPS * _SHOTS].reshape(_GROUPS, _SHOTS, -1)):
        for clip in range(_CLIPS):
            own = [*random.permutation(shots)[: random.integers(2, 4)], *random.choice(filler, random.integers(2, 6))]
            frames = random.permutation(np.array(own)) + random.normal(0, 0.02, (len(own), pixels.shape[1]))
            clips[f"group-{group:03}/clip-{clip}"] = torch.from_numpy(frames).float()
    return VideosInMemory(DEMO_CLIPS, clips)
