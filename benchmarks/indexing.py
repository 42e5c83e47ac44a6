"""How long large data sets take to open, and whether a worker's memory grows over them.

python benchmarks/indexing.py
"""

import json
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil
import torch

from ssl_models.core.settings.pretraining import MonitorConfig, PretrainingDataConfig
from ssl_models.data.images import Images
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.loading.training_data import training_data
from ssl_models.data.splits.pretraining import open_and_divide

FILES = 100_000
PATHS = 1_000_000
_BATCHES = 4000
_READINGS = {40: "after_1_percent", 3960: "after_99_percent"}
"""The batches at which the workers' memory is read."""


def time_opening(location: Path) -> tuple[Images, dict[str, float]]:
    """Return the training images at `location`, and the seconds taken to index and to fingerprint them."""
    began = perf_counter()
    config = PretrainingDataConfig(data=str(location))
    data = training_data(open_and_divide(config, MonitorConfig()), config, value_map=None)
    indexed = perf_counter()
    data.fingerprints()
    return data.train, {"index_seconds": indexed - began, "fingerprint_seconds": perf_counter() - indexed}


def private_megabytes(images: Images) -> dict[str, float]:
    """Return the larger private memory of two workers, near the start and the end of one shuffled epoch."""
    parts = np.array_split(np.random.default_rng(0).permutation(len(images)), _BATCHES)
    megabytes = {}
    reader = BatchReader(images, None, 8, replace=True)
    for number, _ in enumerate(load_batches(reader, [(part, part) for part in parts], 2, torch.device("cpu"))):
        if number in _READINGS:
            workers = psutil.Process().children()
            megabytes[_READINGS[number]] = max(worker.memory_full_info().uss for worker in workers) / 1e6
    return megabytes


def main(scratch: Path) -> None:
    """Time a folder, and a list and an index that repeat its files, and print the result as JSON."""
    names = [f"images/class_{index % 1000:04}/a_photograph_{index:08}.pgm" for index in range(FILES)]
    for number, name in enumerate(names):
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_bytes(b"P5 4 1 255 " + number.to_bytes(4))  # Of one size, and no two alike.
    paths = names * (PATHS // FILES)
    (scratch / "list.txt").write_text("\n".join(paths))
    _, folder_seconds = time_opening(scratch / "images")
    images, list_seconds = time_opening(scratch / "list.txt")
    rows = (f"{name},{name.split('/')[1]},,{number // 10}\n" for number, name in enumerate(paths))
    (scratch / "index.csv").write_text("path,label,split,group\n" + "".join(rows))
    _, index_seconds = time_opening(scratch / "index.csv")
    result = {
        "folder_of_100000": folder_seconds,
        "list_of_1000000": list_seconds,
        "index_of_1000000": index_seconds,
        "worker_private_mb": private_megabytes(images),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
