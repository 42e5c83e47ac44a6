"""Opening what `--data` may name for video retrieval: a store, an HDF5 file or the built-in demo."""

from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.video.features.store import open_store
from ssl_models.video.features.videos import Videos, VideosInMemory

DEMO_CLIPS = "builtin:clips"

_DEMO_GROUPS = 400
_CLIPS_PER_GROUP = 4
_SHOTS_PER_GROUP = 3
_FIRST_FILLER_DIGIT = 7
_DEMO_NOISE = 0.02


def open_videos(location: str, flag: str = "--data") -> Videos:
    """Open the features at `location`. `flag` is the one that an error names."""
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
    """Return made clips whose frames are the pixels of handwritten digits.

    The clips of a group show two or three of its three shots, shuffled among filler frames that say nothing of the
    group. An encoder gains over the plain features by learning to ignore the filler.
    """
    from sklearn.datasets import load_digits

    digits = load_digits()
    random = np.random.default_rng(0)
    pixels = digits.data - digits.data.mean(0)
    pixels /= np.linalg.norm(pixels, axis=1, keepdims=True)
    is_filler = digits.target >= _FIRST_FILLER_DIGIT
    fillers = pixels[is_filler]
    all_shots = random.permutation(pixels[~is_filler])[: _DEMO_GROUPS * _SHOTS_PER_GROUP]

    clips = {}
    for group, shots in enumerate(all_shots.reshape(_DEMO_GROUPS, _SHOTS_PER_GROUP, -1)):
        for clip in range(_CLIPS_PER_GROUP):
            shown_shots = random.permutation(shots)[: random.integers(2, 4)]
            shown_fillers = random.choice(fillers, random.integers(2, 6))
            frames = random.permutation(np.array([*shown_shots, *shown_fillers]))
            frames = frames + random.normal(0, _DEMO_NOISE, frames.shape)
            clips[f"group-{group:03}/clip-{clip}"] = torch.from_numpy(frames).float()
    return VideosInMemory(DEMO_CLIPS, clips)
