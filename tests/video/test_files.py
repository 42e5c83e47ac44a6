"""What a player shows, we read. And videos are found by their names."""

import pickle

import av
import numpy as np
import pytest
from PIL import Image
from support import release
from support.files import picture
from support.processes import Forked
from support.videos import clips, scenes, write_video

from ssl_models.core.errors import UserError
from ssl_models.video.extraction import reader
from ssl_models.video.extraction.decoding import Damage, decode_frames, duration, frames_at
from ssl_models.video.features.names import Names
from ssl_models.video.features.shards import StoredVideo
from ssl_models.video.features.store import open_store
from ssl_models.video.features.videos import BrokenVideo, VideosInMemory
from ssl_models.video.relations.related import by_folders
from ssl_models.video.relations.sources import open_relations


def encode(file, images, codec="libx264", prepare=lambda stream: None, rate=4):
    with av.open(str(file), "w", options={"movflags": "faststart"} if file.suffix == ".mp4" else {}) as container:
        stream = container.add_stream(codec, rate, options={"g": "4", "bf": "0"})
        coder = stream.codec_context
        (coder.width, coder.height), coder.pix_fmt = images[0].size, "yuv420p"
        prepare(stream)
        for image in [*map(av.VideoFrame.from_image, images), None]:
            container.mux(stream.encode(image))
    return file


def test_the_sound_frames_of_a_damaged_video_are_stored_with_a_warning(tmp_path):
    content = encode(tmp_path / "whole.mp4", scenes(0, 5)).read_bytes()
    with av.open(tmp_path / "whole.mp4") as file:
        packets = [(packet.pos, packet.size) for packet in file.demux(video=0) if packet.size]
    (start, size), (last, last_size) = packets[11], packets[-1]
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos/lost.mp4").write_bytes(content[:start] + bytes(size) + content[start + size :])
    (tmp_path / "videos/cut.mp4").write_bytes(content[: last + last_size // 2])
    assert [len(list(decode_frames(str(file)))) for file in tmp_path.glob("videos/*")] == [19, 19]
    flags = f"--data {tmp_path}/videos --output-dir {tmp_path}/store --like {release.STORED}/store"
    output = Forked("extract_video_features", flags.split()).wait().succeeded().output
    assert output.count("is damaged: 1 of its frames") == len(open_store(tmp_path / "store")) == 2


def test_theoras_empty_packets_repeat_a_frame():
    """Made by `ffmpeg -f lavfi -i color=red:32x32:4:3 -c:v libtheora`."""
    frames = list(decode_frames(str(release.STORED.with_name("made") / "still.ogv"), damage := Damage()))
    assert ([frame.time for frame in frames], str(damage)) == ([x / 4 for x in range(9)], "")


@pytest.mark.parametrize(("suffix", "codec"), [("mxf", "mpeg2video"), ("vob", "mpeg2video"), ("y4m", "rawvideo")])
def test_more_containers(tmp_path, suffix, codec):
    assert len(list(decode_frames(str(encode(tmp_path / f"a.{suffix}", scenes(0, 2), codec, rate=25))))) == 8


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", [{}, {"hflip": True}, {"vflip": True}], ids=str)
def test_the_whole_display_matrix_is_applied(tmp_path, degrees, flip):
    """ffmpeg turns anticlockwise, and then mirrors."""
    image = picture(0, 64, 48)
    file = encode(tmp_path / "a.mp4", [image] * 2, prepare=lambda stream: stream.set_display_rotation(degrees, **flip))
    wanted = np.rot90(np.asarray(image), degrees // 90)[
        :: -1 if "vflip" in flip else 1, :: -1 if "hflip" in flip else 1
    ]
    assert np.abs(next(decode_frames(str(file))).pixels().permute(1, 2, 0).numpy().astype(int) - wanted).mean() < 10


def counting(file, codec, first=0):
    """30 seconds with a keyframe every 8. A frame's grey level is its number."""
    with av.open(str(file), "w") as container:
        options = {"g": "40", "bf": "2", "sc_threshold": "0" if codec == "libx264" else "1000000000", "qmax": "4"}
        stream = container.add_stream(codec, 5, options=options, width=32, height=32)
        for level in range(first, first + 150):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 32), (level,) * 3))))
        container.mux(stream.encode())
    return file


def levels_at(file, times):
    return [float(frame.float().mean()) for frame in frames_at(str(file), times)]


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((x, "libx264") for x in ("mp4", "ts", "mkv", "flv", "h264")),
        ("mpg", "mpeg2video"),
        ("ts", "mpeg2video"),
        ("avi", "mpeg4"),
    ],
)
def test_a_seek_gives_the_frame_that_is_asked_for(tmp_path, suffix, codec):
    file = counting(tmp_path / f"a.{suffix}", codec)
    frames = [(frame.time, float(frame.pixels().float().mean())) for frame in decode_frames(str(file))]
    for numbers in ([0, 5, 15], [149, 0, 70, 70], [79], [80], [135]):
        assert levels_at(file, [frames[x][0] for x in numbers]) == [frames[x][1] for x in numbers]
        assert [frames[x][1] for x in numbers] == pytest.approx(numbers, abs=3)


def test_a_seek_in_joined_recordings(tmp_path):
    parts = [counting(tmp_path / f"{first}.ts", "libx264", first).read_bytes() for first in (0, 100)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert levels_at(tmp_path / "joined.ts", [20, 50]) == pytest.approx([100, 200], abs=3)
    assert duration(str(tmp_path / "joined.ts")) == pytest.approx(60, abs=1)


@pytest.mark.parametrize(
    ("matrix", "stored", "shown"),
    [
        (3, (126, 128, 128), (128, 128, 128)),
        (10, (126, 128, 128), (128, 128, 128)),
        (14, (126, 128, 128), (128, 128, 128)),
        (8, (126, 110, 163), (188, 108, 108)),
    ],
    ids=["reserved", "BT.2020 CL", "ICtCp", "YCgCo"],
)
def test_a_colour_matrix_that_the_scaler_refuses_is_read(tmp_path, matrix, stored, shown):
    planes = np.repeat(np.uint8(stored), [32 * 32, 16 * 16, 16 * 16]).reshape(48, 32)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("libx264", 4, width=32, height=32)
        stream.codec_context.colorspace = matrix
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")), *stream.encode()])
    (frame,) = decode_frames(str(tmp_path / "a.mkv"))
    assert frame.pixels()[:, 9, 9].tolist() == pytest.approx(shown, abs=4)
    assert frame.thumbnail(4).mean() == pytest.approx(128, abs=4)


def test_no_error_in_one_video_keeps_the_next_from_being_read(tmp_path, monkeypatch):
    def decode(file, damage):
        return 1 / 0 if file.endswith("odd.mp4") else decode_frames(file, damage)

    monkeypatch.setattr(reader, "decode_frames", decode)
    jobs = [
        reader.Job(str(write_video(tmp_path / x, scenes(0, 1))), [StoredVideo(x, "")]) for x in ("odd.mp4", "a.mp4")
    ]
    (batch,) = reader.FrameReader(jobs, 32, 8)
    assert (list(batch.broken), {name for name, _ in batch.owners}) == ([jobs[0].file], {"a.mp4"})


def test_tags_that_are_not_utf8(tmp_path):
    file = encode(tmp_path / "a.avi", scenes(0, 1), "mpeg4", lambda stream: stream.metadata.update(title="cafe"))
    assert b"cafe" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(list(decode_frames(str(file)))) == 4


def test_a_refusal_names_its_cause(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / "still.jpg")
    write_video(tmp_path / "large.mp4", scenes(0, 1))
    monkeypatch.setattr("ssl_models.video.extraction.decoding._LONGEST_SIDE", 32)
    for name, cause in {"still.jpg": "still image", "large.mp4": "64x48 pixels", "gone.mp4": "^No such file"}.items():
        with pytest.raises(BrokenVideo, match=cause):
            next(decode_frames(str(tmp_path / name)))


def named(*names):
    return VideosInMemory("made", dict(zip(names, clips(len(names)).values(), strict=True)))


def test_vcdb_as_it_is_downloaded(tmp_path):
    videos = named(
        "background_dataset/1/c.mp4", "background_dataset/1/d.mp4", "core/x/a.flv", "core/x/b.flv", "core/y/a.flv"
    )
    assert by_folders(videos).groups == [[2, 3]]
    (tmp_path / "a.pickle").write_bytes(pickle.dumps({"video_pairs": [{"videos": ["a", "b"]}], "negs": ["c"]}))
    assert open_relations(str(tmp_path / "a.pickle"), videos).groups == [[2, 3]]
    (tmp_path / "a.pickle").write_bytes(pickle.dumps({"annotation": {}, "queries": set(), "database": set()}))
    with pytest.raises(UserError, match=r"no pairs to train on.*--eval-pairs"):
        open_relations(str(tmp_path / "a.pickle"), videos)


def test_a_name_is_found_without_a_look_at_its_namesakes():
    names = Names([f"{number}/video.mp4" for number in range(50)])
    assert [names.find(x) for x in ("7/VIDEO", "D:\\all\\8\\video.mp4", "9/video.avi")] == [7, 8, None]
    assert len(names._by_parts[0][("7", "video")]) == 1
    with pytest.raises(UserError, match="whole path"):
        names.find("video.mp4")
