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
from ssl_models.data.loading.training_data import open_and_divide, training_data

FILES, PATHS = 100_000, 1_000_000


def time_opening(location: Path) -> tuple[Images, dict[str, float]]:
    began = perf_counter()
    config = PretrainingDataConfig(data=str(location))
    data = training_data(open_and_divide(config, MonitorConfig()), config, value_map=None)
    indexed = perf_counter()
    data.fingerprints()
    return data.train, {"index_seconds": indexed - began, "fingerprint_seconds": perf_counter() - indexed}


def private_megabytes(images: Images) -> dict[str, float]:
    """The largest of two workers, near the start and the end of one epoch in shuffled order."""
    parts = np.array_split(np.random.default_rng(0).permutation(len(images)), 4000)
    reader, found = BatchReader(images, None, 8, replace=True), {}
    for number, _ in enumerate(load_batches(reader, [(part, part) for part in parts], 2, torch.device("cpu"))):
        if name := {40: "after_1_percent", 3960: "after_99_percent"}.get(number):
            found[name] = max(worker.memory_full_info().uss for worker in psutil.Process().children()) / 1e6
    return found


def main(scratch: Path) -> None:
    names = [f"images/class_{index % 1000:04}/a_photograph_{index:08}.pgm" for index in range(FILES)]
    for number, name in enumerate(names):
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_bytes(b"P5 4 1 255 " + number.to_bytes(4))  # Of one size, and no two alike.
    (scratch / "list.txt").write_text("\n".join(names * (PATHS // FILES)))
    _, folder = time_opening(scratch / "images")
    images, listed = time_opening(scratch / "list.txt")
    rows = (f"{name},{name.split('/')[1]},,{number // 10}\n" for number, name in enumerate(names * (PATHS // FILES)))
    (scratch / "index.csv").write_text("path,label,split,group\n" + "".join(rows))
    _, indexed = time_opening(scratch / "index.csv")
    result = {
        "folder_of_100000": folder,
        "list_of_1000000": listed,
        "index_of_1000000": indexed,
        "worker_private_mb": private_megabytes(images),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
