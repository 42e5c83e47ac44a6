"""Small videos, and frame features."""

from fractions import Fraction

import numpy as np
import torch

from ssl_models.methods.tca.features.store import Entry, ShardWriter, Stored, StoreRecord
from support.files import picture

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


def write_store(folder, features, identity="made"):
    writer = ShardWriter(folder, 0)
    for number, (name, frames) in enumerate(features.items(), 1):
        writer.add(Stored(Entry(name, ""), frames, torch.arange(len(frames))))
        if number % 40 == 0:
            writer.flush()
    writer.flush()
    record = StoreRecord(
        weights="", backbone_digest="", image_size=0, pooling="imac", components=None, identity=identity
    )
    record.write(folder)
    return folder


def write_hdf5(file, features):
    import h5py

    with h5py.File(file, "w") as stored:
        for name, frames in features.items():
            stored[name] = frames.float().numpy()
    return file


def write_video(file, images, rate=4, times=None, rotation=0):
    import av

    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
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
