"""Small videos, and frame features."""

import atexit
import shutil
import tempfile
from fractions import Fraction
from functools import cache
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from ssl_models.video.features.shards import ShardWriter, Stored, StoredVideo
from ssl_models.video.features.store import StoreRecord
from support.files import picture
from support.processes import ROOT, Forked

WIDTH = 16


def clips(count, first_seed=0):
    """In folders of four, which share some frames. They have 1 to 11 frames, with values that half precision holds."""
    found = {}
    for index in range(count):
        shared, own = (np.random.default_rng([first_seed, kind, x]) for kind, x in ((0, index // 4), (1, index)))
        frames = own.normal(size=(1 + index * 7 % 11, WIDTH))
        frames[::2] = frames[::2] + 0.6 * shared.normal(size=WIDTH)
        found[f"g{index // 4:02}/v{index:03}.mp4"] = torch.from_numpy(frames / 4).half()
    return found


def write_store(folder, features, identity="made", **recorded):
    writer = ShardWriter(folder, 0)
    for number, (name, frames) in enumerate(features.items(), 1):
        writer.add(Stored(StoredVideo(name, ""), frames, torch.arange(len(frames))))
        if number % 40 == 0:
            writer.flush()
    writer.flush()
    record = StoreRecord(
        weights="", backbone_digest="", image_size=0, pooling="imac", components=None, identity=identity, **recorded
    )
    record.write(folder)
    return folder


@cache
def unseen_store():
    """The features of 16 videos that no test trains on."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_store(folder, clips(16, first_seed=987))


def write_hdf5(file, features):
    import h5py

    with h5py.File(file, "w") as stored:
        for name, frames in features.items():
            stored[name] = frames.float().numpy()
    return file


def write_video(file, images, rate=4, times=None, rotation=0, title=None):
    import av

    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
        if title is not None:
            container.metadata["title"] = title
        stream = container.add_stream("mpeg4", Fraction(rate).limit_denominator(1001))
        stream.codec_context.width, stream.codec_context.height = images[0].size
        stream.codec_context.bit_rate = 2_000_000
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[number]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def scenes(first_seed, seconds, rate=4):
    """Another picture in each second."""
    return [picture(first_seed + frame // rate, 64, 48) for frame in range(seconds * rate)]


def fixed_camera(seed, seconds, rate=4):
    """Always the same view, in which a small bright thing wanders by the seed."""
    frames = []
    for left, top in np.random.default_rng(seed).integers(0, 40, (seconds * rate, 2)).tolist():
        frames.append(picture(7777, 64, 48))
        frames[-1].paste("white", (left, top, left + 8, top + 8))
    return frames


def shots(seed, count):
    """Features of so many unrelated frames."""
    return F.normalize(torch.randn(count, 256, generator=torch.Generator().manual_seed(seed)))


def edited(frames, seed=0, noise=0.5):
    return F.normalize(frames + noise * shots(10_000 + seed, len(frames)))


def extract(videos, store, *flags):
    """With the tiny backbone of a stored store, unless `store` has one."""
    like = [] if (store / "store.json").exists() else ["--like", ROOT / "tests/version_1/store"]
    return Forked(
        "extract_video_features", ["--data", videos, "--output-dir", store, "--num-workers", 0, *like, *flags]
    ).wait()


class Page(HTMLParser):
    """The text and the tags of a report."""

    def __init__(self, file):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        found = [own for tag, own in self.tags if tag in ("img", "script")]
        assert all(own.keys() == {"alt", "src"} and own["src"].startswith("data:image/jpeg") for own in found)
        return len(found)
