"""The time of one search, once a store is loaded, for stores of two sizes.

python benchmarks/searching.py --videos 10000 100000

The features are random, and are written into a temporary folder: 2 kB for each frame.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
import torch.nn.functional as F

from ssl_models.config.command_line import parse_flags
from ssl_models.methods.tca.encoders import create_encoder
from ssl_models.methods.tca.features.store import Entry, ShardedVideos, ShardWriter, Stored, shard_files
from ssl_models.methods.tca.retrieval.embedding import Embedder
from ssl_models.methods.tca.retrieval.index import Index
from ssl_models.methods.tca.spec import USUAL, EncoderSpec
from ssl_models.training.command import run_command

_WIDTH, _QUERIES = 1024, 5


@dataclass(frozen=True, kw_only=True)
class Searching:
    videos: tuple[int, ...] = (10_000, 100_000)
    frames: int = 20
    """Of each stored video."""
    query_frames: int = 60
    encoder: bool = False
    """Search with an untrained transformer. Embedding the store with it takes long on a CPU."""


def measure(count: int, config: Searching, folder: Path) -> None:
    writer, times = ShardWriter(folder, 0), torch.arange(float(max(config.frames, config.query_frames)))
    pool = F.normalize(torch.randn(50_000, _WIDTH)).half()
    for number in range(count):
        frames = pool[torch.randint(len(pool), (config.frames,))]
        writer.add(Stored(Entry(f"{number}.mp4", ""), frames, times[: config.frames]))
    writer.flush()
    spec = EncoderSpec(encoder="transformer", frame_width=_WIDTH, **USUAL["transformer"])
    embedder, moments = (
        Embedder(create_encoder(spec) if config.encoder else None, torch.device("cpu")),
        [perf_counter()],
    )
    for _ in range(2):
        index = Index(videos := ShardedVideos(str(folder), shard_files(folder)), embedder)
        moments.append(perf_counter())
    seconds, found = [], 0
    for source in torch.randint(count, (_QUERIES,)).tolist():
        query = videos.frames(source)[torch.arange(config.query_frames) * config.frames // config.query_frames]
        began = perf_counter()
        found += index.search(query, times, 10, 500, "chamfer")[0].video == videos.ids[source]
        seconds.append(perf_counter() - began)
    print(
        f"{count:,} videos: embedded in {moments[1] - moments[0]:.1f} s, loaded in {moments[2] - moments[1]:.2f} s, "
        f"a query in {median(seconds):.3f} s (at most {max(seconds):.3f}); {found} of {_QUERIES} found their source."
    )


def main(config: Searching) -> None:
    torch.manual_seed(0)
    for count in config.videos:
        with tempfile.TemporaryDirectory() as folder:
            measure(count, config, Path(folder))


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Searching, sys.argv[1:], __doc__), resumable=False)
