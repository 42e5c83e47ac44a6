"""A store stays right through removals, edits, growth, and several commands at once."""

import errno
import fcntl
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import pytest
import torch
from support import release
from support.processes import run_python
from support.videos import clips, extract, scenes, write_store, write_video

from ssl_models.core import storage
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import claim_folder
from ssl_models.video.extraction.planning import plan_jobs
from ssl_models.video.features import shards
from ssl_models.video.features.removal import remove_videos
from ssl_models.video.features.store import RAW_FOLDER, open_store
from ssl_models.video.search.opening import stored_query


def store_of_files(tmp_path, *names):
    """The files in videos/ are empty."""
    for name in names:
        (tmp_path / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "videos" / name).touch()
    features = dict(zip(names, clips(len(names)).values(), strict=True))
    return write_store(tmp_path / "store", features, folders={str(tmp_path / "videos"): ""})


def test_a_removal_and_a_query_take_only_an_exact_id_or_path(tmp_path, monkeypatch):
    store = store_of_files(tmp_path, "2.mp4", "2023/002.mp4", "a.mp4", "x/a.mp4")
    remove_videos(store, ["2.mp4"], False)
    for name in ("2.mp4", "002.mp4", "A.mp4", "a"):
        with pytest.raises(UserError, match="nothing was removed"):
            remove_videos(store, ["x/a.mp4", name], False)
        with pytest.raises(UserError, match="neither a file nor the id"):
            stored_query(name, open_store(store))
    monkeypatch.chdir(tmp_path / "videos/x")
    with pytest.raises(UserError, match=r"may be a\.mp4 or x/a\.mp4"):
        remove_videos(store, ["a.mp4"], False)
    remove_videos(store, ["../x/a.mp4"], False)
    assert open_store(store).ids == ["2023/002.mp4", "a.mp4"]


def test_the_videos_of_a_disk_that_is_not_mounted_stay(tmp_path):
    unmounted = ["empty/a.mp4", "gone/deep/a.mp4", "link.mp4", "linked/a.mp4"]
    store = store_of_files(tmp_path, "deleted.mp4", "there/a.mp4", "there/deleted.mp4", *unmounted)
    videos = tmp_path / "videos"
    for name in ("deleted.mp4", "there/deleted.mp4", "empty/a.mp4", "link.mp4"):
        (videos / name).unlink()
    for name in ("gone", "linked"):
        shutil.rmtree(videos / name)
    for name in ("link.mp4", "linked"):
        (videos / name).symlink_to(tmp_path / "disk" / name)
    remove_videos(store, [], missing=True)
    assert open_store(store).ids == [*unmounted, "there/a.mp4"]
    remove_videos(store, [], missing=False, missing_folders=True)
    assert open_store(store).ids == ["there/a.mp4"]


@pytest.mark.parametrize("call", [0, 1])
@pytest.mark.parametrize("doomed", [slice(0, 1), slice(40, None)], ids=["a video", "a shard"])
def test_a_reader_beside_a_removal_sees_one_state(tmp_path, monkeypatch, call, doomed):
    def remove_first(file):
        calls.append(file)
        if len(calls) == call + 1:
            remove_videos(tmp_path, list(features)[doomed], False)
        return read_weights(file)

    features = clips(50)
    write_store(tmp_path, features)
    calls = []
    read_weights = shards.read_weights
    monkeypatch.setattr(shards, "read_weights", remove_first)
    videos = open_store(tmp_path)
    assert set(videos.ids) == set(features) - set(list(features)[doomed])
    assert all(torch.equal(videos.frames(index), features[name]) for index, name in enumerate(videos.ids))


@pytest.mark.parametrize("has_locks", [True, False])
def test_writers_of_one_file_do_not_share_a_temporary_one(tmp_path, monkeypatch, has_locks):
    def write_another_first(source, target):
        monkeypatch.setattr(storage, "rename_durably", rename)
        storage.write_atomically(target, b"the other's")
        rename(source, target)

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    rename = storage.rename_durably
    monkeypatch.setattr(storage, "rename_durably", write_another_first)
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    storage.write_atomically(tmp_path / "a", b"ours")
    assert (os.listdir(tmp_path), (tmp_path / "a").read_bytes()) == (["a"], b"ours")
    contents = [bytes([number]) * 1000 * number for number in range(1, 40)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda content: storage.write_atomically(tmp_path / "a", content), contents))
    assert os.listdir(tmp_path) == ["a"]
    assert (tmp_path / "a").read_bytes() in contents


def test_what_a_killed_writer_has_left_is_taken_over(tmp_path):
    with storage._temporary_file(tmp_path / "a") as left:
        left.write(b"half of something long")
    storage.write_atomically(tmp_path / "a", b"whole")
    assert (os.listdir(tmp_path), (tmp_path / "a").read_bytes()) == (["a"], b"whole")


@pytest.mark.slow
def test_a_stopped_extraction_must_be_finished_and_a_running_one_hinders_no_reader(tmp_path):
    write_store(tmp_path, clips(4))
    (tmp_path / RAW_FOLDER).mkdir()
    shutil.copy(tmp_path / "shard-000000.safetensors", tmp_path / RAW_FOLDER)
    with pytest.raises(UserError, match=r"was stopped.*again to finish it"):
        open_store(tmp_path)
    with claim_folder(tmp_path, "a feature store"):
        program = (
            f"from {open_store.__module__} import Path, open_store; print(len(open_store(Path({str(tmp_path)!r}))))"
        )
        assert run_python(program).strip() == "4"


def test_a_store_outgrows_its_whitening_only_on_purpose(tmp_path):
    store = shutil.copytree(release.STORED / "store", tmp_path / "store")
    paths = [f"{number}.mp4" for number in range(37)]
    for path in paths:
        (tmp_path / path).write_text(path)
    assert len(plan_jobs(store, tmp_path, paths[:36], 0, keep_whitening=False)) == 36
    with pytest.raises(UserError, match=r"only 4 video.*new --output-dir.*--keep-whitening"):
        plan_jobs(store, tmp_path, paths, 0, keep_whitening=False)
    assert [len(plan_jobs(store, tmp_path, paths, 0, keep_whitening=given)) for given in (True, False)] == [37, 37]


def test_an_edit_that_keeps_the_size_and_both_ends_is_seen_and_a_new_date_is_none(tmp_path):
    def write(frames):
        with av.open(str(tmp_path / "a.y4m"), "w") as container:
            stream = container.add_stream("rawvideo", 4, width=64, height=48)
            for frame in map(av.VideoFrame.from_image, frames):
                container.mux(stream.encode(frame))

    def planned():
        return plan_jobs(tmp_path / "store", tmp_path, ["a.y4m"], 0, keep_whitening=False)

    write(scenes(0, 3))
    extract(tmp_path / "a.y4m", tmp_path / "store").succeeded()
    before = open_store(tmp_path / "store").stamps
    write(scenes(0, 3))
    assert not planned()
    write(scenes(0, 1) + scenes(9, 1) + scenes(2, 1))
    ((_, (entry,)),) = planned()
    assert entry.stamp.startswith(before[0])
    assert entry.stamp != before[0]


@pytest.mark.slow
def test_neither_a_stores_backbone_nor_an_encoder_holds_a_path(resnet_run, tmp_path):
    for number in range(4):
        write_video(tmp_path / f"videos/{number}.mp4", scenes(10 * number, 2))
    flags = f"--data {tmp_path}/videos --weights {resnet_run} --image-size 32 --pca-components 16 --copies 1"
    release.run(tmp_path, "extract_video_features", f"{flags} --output-dir store")
    flags = f"--data {tmp_path}/store --max-steps 1"
    release.run(tmp_path, "train_tca", f"{flags} --output-dir first")
    release.run(tmp_path, "train_tca", f"{flags} --output-dir second --weights {tmp_path}/first")
    for file in tmp_path.rglob("*.safetensors"):
        assert json.dumps(str(tmp_path.parent))[1:-1].encode() not in file.read_bytes(), file
