"""What `--data` may name for video retrieval."""

from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.methods.tca.config import DEMO_CLIPS
from ssl_models.video.features.store import open_store
from ssl_models.video.features.videos import Videos, VideosInMemory

_GROUPS, _CLIPS, _SHOTS = 400, 4, 3


def open_videos(location: str, flag: str = "--data") -> Videos:
    path = Path(location).expanduser().absolute()
    if location == DEMO_CLIPS:
        return demo_clips()
    if path.is_dir():
        return open_store(path)
    if path.is_file():
        from ssl_models.video.features.hdf5 import Hdf5Videos

        return Hdf5Videos(path)
    siblings = [sibling.name for sibling in islice(path.parent.glob("*"), 1000)]
    raise UserError(
        f"{flag} is {location}, which does not exist.{did_you_mean(path.name, siblings)} "
        "Give a feature store's folder or an HDF5 file."
    )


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
