"""Random frame features to time TCA on, as an HDF5 file of the authors' kind."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ssl_models.core.settings.fields import build
from ssl_models.methods.tca.config import TcaConfig

_GROUP_SIZE = 16
"""Pairs lie within groups of so many videos, so that most videos are unrelated."""


def files_and_config(settings: dict[str, Any], steps: int, scratch: Path) -> tuple[list[str], TcaConfig]:
    """Write features and pairs into `scratch`, and return the feature file and the settings of a run on them.

    The pairs outnumber the run's samples, so that no epoch ends while the clock runs.
    """
    random = np.random.default_rng(0)
    count = settings["stored_videos"]
    file = scratch / "features.hdf5"
    lengths = random.lognormal(np.log(60), 0.7, count).round().clip(2, 1000).astype(int)
    with h5py.File(file, "w") as stored:
        for number, length in enumerate(lengths):
            stored[f"v{number}"] = random.standard_normal((length, settings["frame_width"]), np.float32) / 32

    pairs = []
    for anchor in random.integers(count, size=4 * steps * settings["batch_size"]):
        group_start = anchor // _GROUP_SIZE * _GROUP_SIZE
        positive = min(group_start + random.integers(_GROUP_SIZE), count - 1)
        pairs.append(f"v{anchor},v{positive}\n")
    (scratch / "pairs.csv").write_text("".join(pairs))

    paths = {"data": str(file), "pairs": str(scratch / "pairs.csv"), "output_dir": str(scratch / "run")}
    no_evaluation = {"eval_every_steps": 0, "eval_samples": 2, "keep_every_epochs": 0, "holdout_share": 0}
    published = {"loss": "circle_reference", "temperature": 0.07, "key_momentum": 0.999, "learning_rate": 1e-5}
    length = {"max_steps": steps, "max_batch_per_device": settings["batch_size"]}
    return [str(file)], build(TcaConfig, {**settings, **paths, **no_evaluation, **published, **length})
