"""A video is listed as a copy only if the one to keep holds all of it."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from support.files import picture
from support.processes import Forked
from support.videos import Page, edited, extract, fixed_camera, scenes, shots, write_store, write_video

from ssl_models.core.errors import UserError
from ssl_models.video.duplicates.containment import locate
from ssl_models.video.duplicates.footage import Footage
from ssl_models.video.duplicates.grouping import find_video_duplicates
from ssl_models.video.search.opening import open_collection

WHOLE = 0, np.inf


def groups_of(store, threshold=None):
    return [group.items for group in find_video_duplicates(open_collection(str(store)), threshold)[0].groups]


def offset_of(tmp_path, copy, keeper, **options):
    """Seconds, or None if `keeper` does not hold all of `copy`."""
    files = write_video(tmp_path / "copy.mp4", copy, **options), write_video(tmp_path / "keeper.mp4", keeper)
    placement = locate(*map(Footage, files), WHOLE)
    return placement and placement.offset


def captioned(frame):
    frame = frame.copy()
    ImageDraw.Draw(frame).text((2, 2), "Ann", "black")
    return frame


EDITS = {
    "resized": lambda x: x.resize((48, 36)),
    "turned": lambda x: x.transpose(Image.Transpose.ROTATE_90),
    "mirrored": ImageOps.mirror,
    "with bars": lambda x: ImageOps.expand(x, (0, 11, 0, 13)),
    "brighter": lambda x: x.point(lambda level: 0.9 * level + 20),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_excerpt_of_a_fixed_camera_is_found_at_its_place(tmp_path, edit):
    recording = fixed_camera(0, 6)
    assert offset_of(tmp_path, list(map(EDITS[edit], recording[8:20])), recording) == pytest.approx(2, abs=0.15)


def test_a_copy_may_have_another_frame_rate(tmp_path):
    assert offset_of(tmp_path, fixed_camera(0, 4)[::2], fixed_camera(0, 4), rate=2) == pytest.approx(0, abs=0.3)


DIFFERENT = {
    "another time": lambda frames: fixed_camera(1, 6),
    "a caption": lambda frames: list(map(captioned, frames)),
    "a brief event": lambda frames: [*frames[:10], *map(captioned, frames[10:14]), *frames[14:]],
    "two more seconds": lambda frames: frames[8:] + fixed_camera(1, 2),
    "no colour": lambda frames: [x.convert("L").convert("RGB") for x in frames],
    "nothing moves": lambda frames: [picture(7777, 64, 48)] * 8,
}


@pytest.mark.parametrize("difference", DIFFERENT)
def test_a_video_with_anything_of_its_own_is_no_copy(tmp_path, difference):
    assert offset_of(tmp_path, DIFFERENT[difference](fixed_camera(0, 6)), fixed_camera(0, 6)) is None


def with_tune(file, seed, rate):
    """The same pictures each time, with a note for each quarter of a second."""
    pitches = np.random.default_rng(seed).uniform(200, 3000, 12).repeat(rate // 4)
    samples = 0.3 * np.sin(2 * np.pi * pitches.cumsum() / rate)
    with av.open(str(file), "w") as container:
        video = container.add_stream("mpeg4", 4, width=64, height=48, bit_rate=2_000_000)
        audio = container.add_stream("aac", rate, layout="mono")
        for frame in [*map(av.VideoFrame.from_image, scenes(0, 3)), None]:
            container.mux(video.encode(frame))
        sound = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "fltp", "mono")
        sound.sample_rate = rate
        container.mux([*audio.encode(sound), *audio.encode()])
    return Footage(file)


def test_other_sound_is_not_lost(tmp_path):
    original = with_tune(tmp_path / "original.mp4", 0, 16_000)
    silent = Footage(write_video(tmp_path / "silent.mp4", scenes(0, 3)))
    assert locate(with_tune(tmp_path / "again.mp4", 0, 8000), original, WHOLE)
    assert locate(silent, original, WHOLE)
    assert not locate(with_tune(tmp_path / "dubbed.mp4", 1, 16_000), original, WHOLE)
    assert not locate(original, silent, WHOLE)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """videos/ and their store/. Do not change it."""
    folder = tmp_path_factory.mktemp("duplicates")
    videos = folder / "videos"
    for part in range(3):
        write_video(videos / f"camera-{part}.mp4", fixed_camera(part, 3))
    for number in range(40):
        write_video(videos / f"upload-{number:02}.mp4", scenes(10, 2), title=f"upload {number:02}")
    write_video(videos / "street at its best.mp4", scenes(20, 3))
    write_video(videos / "small.mp4", list(map(EDITS["resized"], scenes(20, 3))), title="padding " * 9000)
    write_video(videos / "turned.mp4", [EDITS["turned"](EDITS["resized"](x)) for x in scenes(20, 3)])
    extract(videos, folder / "store").succeeded()
    return folder


STREET = ["street at its best.mp4", "small.mp4", "turned.mp4"]
UPLOADS = [f"upload-{number:02}.mp4" for number in range(40)]


def test_copies_are_grouped_under_the_largest_picture_and_a_cameras_parts_are_not(home, tmp_path):
    flags = ["--data", home / "store", "--json", tmp_path / "a.json", "--html", tmp_path / "a.html"]
    Forked("find_duplicates", flags).wait().succeeded()
    assert json.loads((tmp_path / "a.json").read_text()) == [{"items": x, "keep": x[0]} for x in (UPLOADS, STREET)]
    assert str(home) not in Page(tmp_path / "a.html").text


def test_files_are_judged_as_they_are_now(home, tmp_path):
    store = shutil.copytree(home / "store", tmp_path / "store")
    (store / "store.json").write_text((store / "store.json").read_text().replace(str(home), str(tmp_path)))
    with pytest.raises(UserError, match="their new place"):
        groups_of(store)
    videos = shutil.copytree(home / "videos", tmp_path / "videos")
    write_video(videos / "small.mp4", scenes(30, 3))
    (videos / UPLOADS[0]).unlink()
    (videos / UPLOADS[1]).unlink()
    (videos / UPLOADS[1]).symlink_to(UPLOADS[2])
    assert groups_of(store) == [[*UPLOADS[2:], UPLOADS[1]], STREET[::2]]


def made(folder, videos):
    """A store without files."""
    return write_store(folder, videos | {f"other-{seed:03}": shots(1000 + seed, 10) for seed in range(20)})


def test_an_excerpt_joins_its_source_and_a_compilation_joins_nothing(tmp_path):
    videos = {name: shots(seed, 12) for seed, name in enumerate("abc")}
    videos |= {"part of a": edited(videos["a"][2:6]), "b and c": edited(torch.cat([videos["b"], videos["c"]]))}
    assert groups_of(made(tmp_path, videos)) == [["a", "part of a"]]


def test_without_files_what_changes_in_the_features_decides(tmp_path):
    videos = {f"camera-{seed}": F.normalize(shots(0, 1) + 0.3 * shots(1 + seed, 12)) for seed in range(3)}
    videos |= {"early": shots(9, 20)[:14], "late": shots(9, 20)[6:]}
    videos |= {f"copy-{seed:02}": edited(shots(8, 6), seed) for seed in range(60)}
    assert groups_of(made(tmp_path, videos)) == [[f"copy-{seed:02}" for seed in range(60)]]
