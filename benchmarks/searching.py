"""The time of a search, and the time and memory of finding duplicates, at two sizes each.

python benchmarks/searching.py --videos 10000 100000 --duplicate-videos 1000 10000 --duplicate-images 10000 100000

python benchmarks/searching.py --videos --duplicate-videos --duplicate-images --minutes 12 120

The features are random, and are written into a temporary folder: 2 kB for each frame. A planted copy has a cosine of
0.7 with its source's frames, and 0.95 with its source image. The videos have no files, so none is decoded to confirm a
copy. The images that are copies have files of 256 pixels.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

from ssl_models.core.settings.command_line import parse_flags
from ssl_models.training.command.running import run_command
from ssl_models.video.features.shards import ShardWriter, Stored, StoredVideo
from ssl_models.video.features.store import StoreRecord
from ssl_models.video.search.calibration import calibrate
from ssl_models.video.search.hits import search
from ssl_models.video.search.opening import open_collection
from ssl_models.video.search.queries import Query

_WIDTH = 1024
_QUERIES = 10
_ONE_IN = 20
"""One item in so many is a copy of the one before it."""
_LONG_VIDEOS = 5


@dataclass(frozen=True, kw_only=True)
class Searching:
    videos: tuple[int, ...] = (10_000, 100_000)
    duplicate_videos: tuple[int, ...] = (1000, 10_000)
    duplicate_images: tuple[int, ...] = (10_000, 100_000)
    minutes: tuple[int, ...] = ()
    """Five videos of this length are searched with one of them, and for duplicates."""
    frames: int = 20
    """The length of each stored video."""
    query_seconds: int = 60
    """The length of a query, of which 5 seconds are a copy."""
    image_width: int = 2048


def edited(rows: torch.Tensor, cosine: float) -> torch.Tensor:
    """Return unit rows with noise, so that they have about this cosine with what they were."""
    return cosine * rows.float() + (1 - cosine**2) ** 0.5 * F.normalize(torch.randn(rows.shape), dim=-1)


def write_store(folder: Path, count: int, frames: int) -> None:
    """Write a store in which every twentieth video is a copy of the one before it."""
    writer = ShardWriter(folder, 0)
    times = torch.arange(float(frames))
    # The product of two rows from small pools is as good as a new random row, and much cheaper.
    pools = F.normalize(torch.randn(2, 4096, _WIDTH), dim=2)
    rows = pools[0, :frames]
    for number in range(count):
        first, second = torch.randint(pools.shape[1], (2, frames))
        is_copy = number % _ONE_IN == 1
        rows = edited(rows, 0.7) if is_copy else _WIDTH**0.5 * pools[0, first] * pools[1, second]
        writer.add(Stored(StoredVideo(f"{number:06}.mp4", ""), rows, times))
    writer.flush()
    record = StoreRecord(weights="", backbone_digest="", image_size=0, pooling="imac", components=None, identity="made")
    record.write(folder)


def write_embeddings(folder: Path, count: int, width: int) -> None:
    """Write a folder as embed_images does, with image files for the copies and their sources."""
    rows = F.normalize(torch.randn(count, width))
    rows[1::_ONE_IN] = edited(rows[: count - 1 : _ONE_IN], 0.95)
    save_file({"embeddings": rows}, folder / "embeddings-00000.safetensors")
    names = [str(folder / f"{number:06}.jpg") for number in range(count)]
    for source, copy in zip(names[::_ONE_IN], names[1::_ONE_IN], strict=False):
        picture = Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy()).resize((256, 256))
        picture.save(source, quality=90)
        picture.save(copy, quality=60)
    (folder / "names.json").write_text(json.dumps({"names": names}))
    shards = [{"embeddings": "embeddings-00000.safetensors", "names": "names.json"}]
    (folder / "index.json").write_text(json.dumps({"format_version": 1, "weights": "", "data": "", "shards": shards}))


def make_query(source_frames: torch.Tensor, seconds: int) -> Query:
    """Return a query as a file gives it, with two views and three turns, that ends on 5 edited seconds of a source."""
    frames = F.normalize(torch.randn(seconds, _WIDTH))
    frames[-6:-1] = source_frames[4:9]
    views = edited(frames.repeat_interleave(2, 0).expand(2, -1, -1), 0.7)
    edges = np.arange(2 * seconds + 1) / 2
    turns = F.normalize(torch.randn(3, 1, seconds, _WIDTH), dim=-1)
    return Query(views, edges[:-1], edges, turned=tuple(Query(turn, edges[:-1:2], edges[::2]) for turn in turns))


def time_search(folder: Path, count: int, config: Searching) -> None:
    """Print the time of opening a store of `count` videos, at first and again, and of a query."""
    write_store(folder, count, config.frames)
    moments = [perf_counter()]
    for _opening in range(2):
        collection = open_collection(str(folder))
        threshold = calibrate(collection, 0.05).score
        _ = collection.sketches  # Loading them belongs to the opening, and not to the first query.
        moments.append(perf_counter())
    seconds = []
    processor_seconds = []
    found = 0
    for source in (_ONE_IN * torch.randint(count // _ONE_IN, (_QUERIES,)) + 2).tolist():
        query = make_query(collection.videos.frames(source), config.query_seconds)
        began = perf_counter()
        processor_began = process_time()
        best = search(collection, collection.prepared(query), threshold, 10).hits[0]
        seconds.append(perf_counter() - began)
        processor_seconds.append(process_time() - processor_began)
        if best.match and best.video == collection.videos.ids[source]:
            found += 1
    print(
        f"{count:,} videos: indexed and calibrated in {moments[1] - moments[0]:.1f} s, loaded in "
        f"{moments[2] - moments[1]:.1f} s, a query in {median(seconds):.3f} s (at most {max(seconds):.3f}; "
        f"{median(processor_seconds):.3f} of processor time); {found} of {_QUERIES} found their source."
    )


def time_duplicates(folder: Path, count: int, kind: str) -> None:
    """Print the time and memory of all of find_duplicates, in a folder that has no index yet."""
    file = folder / "groups.json"
    flags = ["--data", str(folder), "--json", str(file)]
    began = perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "ssl_models.scripts.find_duplicates", *flags], stdout=subprocess.DEVNULL
    )
    usage = os.wait4(process.pid, 0)[2]
    groups = json.loads(file.read_text())
    right = sum([int(Path(name).stem) % _ONE_IN for name in sorted(group["items"])] == [0, 1] for group in groups)
    print(
        f"Duplicates among {count:,} {kind}: {perf_counter() - began:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} of "
        f"processor time) and {usage.ru_maxrss / 1e6:.2f} GB; "
        f"{right:,} of {(count + _ONE_IN - 2) // _ONE_IN:,} pairs found, and {len(groups) - right:,} other groups."
    )


def time_long_videos(folder: Path, minutes: int) -> None:
    """Print the time of finding duplicates among a few long videos, and of searching with one of them."""
    write_store(folder, _LONG_VIDEOS, 60 * minutes)
    time_duplicates(folder, _LONG_VIDEOS, f"videos of {minutes} minutes")
    collection = open_collection(str(folder))
    began = perf_counter()
    processor_began = process_time()
    best = search(collection, collection.as_query(1), 0.4, 10, skipped=1).hits[0]
    print(
        f"A search with one of them: {perf_counter() - began:.2f} s ({process_time() - processor_began:.2f} of "
        f"processor time); it found {best.video} in {len(best.spans)} span(s), the best from {best.video_span}."
    )


def main(config: Searching) -> None:
    torch.manual_seed(0)
    for minutes in config.minutes:
        with tempfile.TemporaryDirectory() as name:
            time_long_videos(Path(name), minutes)
    # A child's peak memory counts what this process held when it began, so the largest store comes last.
    for count in config.duplicate_videos:
        with tempfile.TemporaryDirectory() as name:
            write_store(Path(name), count, config.frames)
            time_duplicates(Path(name), count, "videos")
    for count in config.duplicate_images:
        with tempfile.TemporaryDirectory() as name:
            write_embeddings(Path(name), count, config.image_width)
            time_duplicates(Path(name), count, "images")
    for count in config.videos:
        with tempfile.TemporaryDirectory() as name:
            time_search(Path(name), count, config)


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Searching, sys.argv[1:], __doc__), resumable=False)
