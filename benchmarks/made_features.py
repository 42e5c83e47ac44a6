"""Random frame features to time TCA on, as an HDF5 file of the authors' kind."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ssl_models.core.settings.fields import build
from ssl_models.methods.tca.config import TcaConfig


def files_and_config(settings: dict[str, Any], steps: int, scratch: Path) -> tuple[list[str], TcaConfig]:
    """The pairs outnumber the run's samples, so that no epoch ends while the clock runs."""
    random, count, file = np.random.default_rng(0), settings["stored_videos"], scratch / "features.hdf5"
    lengths = random.lognormal(np.log(60), 0.7, count).round().clip(2, 1000).astype(int)
    with h5py.File(file, "w") as stored:
        for number, length in enumerate(lengths):
            stored[f"v{number}"] = random.standard_normal((length, settings["frame_width"]), np.float32) / 32
    # Within groups of 16, so that most videos are unrelated.
    anchors = random.integers(count, size=4 * steps * settings["batch_size"])
    pairs = (f"v{a},v{min(a // 16 * 16 + random.integers(16), count - 1)}\n" for a in anchors)
    (scratch / "pairs.csv").write_text("".join(pairs))
    run = {"data": str(file), "pairs": str(scratch / "pairs.csv"), "output_dir": str(scratch / "run")}
    quiet = {"eval_every_steps": 0, "eval_samples": 2, "keep_every_epochs": 0, "holdout_share": 0}
    published = {"loss": "circle_reference", "temperature": 0.07, "key_momentum": 0.999, "learning_rate": 1e-5}
    length = {"max_steps": steps, "max_batch_per_device": settings["batch_size"]}
    return [str(file)], build(TcaConfig, {**settings, **run, **quiet, **published, **length})
