"""Whether a cropped, mirrored, re-timed and re-encoded part of each video finds its source first.

python benchmarks/finding_copies.py --data VIDEOS --store STORE

STORE holds the features of VIDEOS. Each query is the middle 60% of a video, at 1.25 times its speed, cropped to 80% of
each side away from the centre, mirrored, and encoded as MPEG-4 at a low rate.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import av
import torch
from PIL import ImageOps

from ssl_models.config.command_line import parse_flags
from ssl_models.methods.tca.extraction.extractor import Extractor
from ssl_models.methods.tca.features.store import open_store
from ssl_models.methods.tca.loading import open_encoder
from ssl_models.methods.tca.retrieval.embedding import Embedder
from ssl_models.methods.tca.retrieval.index import Index
from ssl_models.training.command import run_command


@dataclass(frozen=True, kw_only=True)
class FindingCopies:
    data: Path
    store: Path
    weights: str | None = None


def write_query(source: Path, target: Path) -> tuple[float, float]:
    """Returns the seconds of the source that it shows."""
    with av.open(source) as container:
        rate = float(container.streams.video[0].average_rate or 25)
        frames = [frame.to_image() for frame in container.decode(video=0)]
    first, last = round(0.2 * len(frames)), round(0.8 * len(frames))
    width, height = frames[0].size
    with av.open(target, "w") as container:
        stream = container.add_stream("mpeg4", round(1.25 * rate))
        stream.width, stream.height, stream.bit_rate = round(0.4 * width) * 2, round(0.4 * height) * 2, 150_000
        left, top = round(0.15 * width), round(0.05 * height)
        for frame in frames[first:last]:
            part = ImageOps.mirror(frame.crop((left, top, left + stream.width, top + stream.height)))
            container.mux(stream.encode(av.VideoFrame.from_image(part)))
        container.mux(stream.encode())
    return first / rate, last / rate


def main(config: FindingCopies) -> None:
    videos, extractor, device = open_store(config.store), Extractor.of_store(config.store), torch.device("cpu")
    encoder = None if config.weights is None else open_encoder(config.weights, videos.width, videos.identity)
    index, found = Index(videos, Embedder(encoder, device)), 0
    with tempfile.TemporaryDirectory() as folder:
        for name in (videos.ids[at] for at in videos.without_copies()):
            start, end = write_query(config.data / name, file := Path(folder, "query.avi"))
            query = extractor.extract(file, device)
            best, second = index.search(query.frames, query.times, 2, 500, "chamfer")
            found += best.video == name
            print(f"{name} {start:.1f}-{end:.1f}: {best.video} {best.video_span} {best.score:.2f} > {second.score:.2f}")
    print(f"{found} of {len(index)} found their source first.")


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(FindingCopies, sys.argv[1:], __doc__), resumable=False)
