"""No command replaces a user's file, or reads our own output as data."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import release
from support.files import assert_same_run, picture, read_embeddings, write_images
from support.processes import ROOT, Forked
from support.scripts import parse
from support.videos import scenes, write_video

from ssl_models.core.errors import UserError
from ssl_models.core.outputs import check_folder, check_report, claim_folder
from ssl_models.core.records import kinds_in
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.sources.opening import every_image, open_source
from ssl_models.training.command.running import run_job
from ssl_models.video.features.store import open_store

STORED = release.STORED
KINDS = ["a run", "embeddings", "a feature store", "predictions", "an export", "imported weights"]
HARMLESS = [".gitkeep", "slurm-17.out", "logs/job.err", "train.sh.o123", "nohup.out", "log.txt", ".git/config"]
USERS = ["config.yaml", "source.zip", "index.json", "store.json", "predictions.json", "export.json", "summary.json"]
USERS += ["environment.json", "best/notes.md", "backbone.safetensors", "checkpoints/step-1/state.json", "logs/a.jpg"]


def run(script, flags, **options):
    return Forked(script, flags.split(), **options).wait()


def content(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def found(location):
    images = every_image(open_source(str(location), DataConfig()))
    return sorted(Path(images.name(index)).name for index in range(len(images)))


@given(st.sampled_from(KINDS), st.sets(st.sampled_from(HARMLESS)), st.sets(st.sampled_from(USERS), max_size=2))
def test_a_folder_is_taken_exactly_if_it_holds_nothing_of_the_users(kind, harmless, users):
    with tempfile.TemporaryDirectory() as scratch:
        for name in harmless | users:
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_text('{"format_version": 1, "mine": true}')
        before = content(Path(scratch))
        if users:
            with pytest.raises(UserError, match="already holds"):
                claim_folder(Path(scratch), kind)
        else:
            claim_folder(Path(scratch), kind).close()
        assert content(Path(scratch)) == before | ({} if users else {".lock": b""})


def test_released_folders_are_their_own_commands_and_no_others():
    for name, kind in {
        "clove": "a run",
        "pgt": "a run",
        "store": "a feature store",
        "embeddings": "embeddings",
    }.items():
        assert kinds_in(STORED / name) == {kind}
        with pytest.raises(UserError, match=f"already holds {kind}"):
            check_folder(STORED / name, "predictions")


@pytest.mark.parametrize(
    ("script", "flags", "own"),
    [
        ("pretrain_clove", "--config {out}/config.yaml --data {out}/source.zip", "source.zip"),
        ("embed_images", "--weights {stored}/clove/backbone --data {stored}/images", "dense.png"),
        ("extract_video_features", "--data {stored}/video.mp4 --like {stored}/store", "backbone.safetensors"),
        ("predict_multitask", "--weights {stored}/pgt/checkpoints/step-2 --data {stored}/images", "notes.md"),
        ("export_weights", "--weights {stored}/clove/backbone --format timm --no-check", "notes.md"),
        ("import_checkpoint", "{out}/a.pth", "a.pth"),
    ],
)
def test_every_command_refuses_a_users_folder_before_it_writes(tmp_path, script, flags, own):
    Path(shutil.make_archive(tmp_path / "made", "zip", STORED / "images")).rename(tmp_path / own)
    shutil.copy(STORED / "clove/config.yaml", tmp_path)  # A copy of a run's settings does not make it a run.
    before = content(tmp_path)
    run(script, f"{flags.format(out=tmp_path, stored=STORED)} --output-dir {tmp_path}").refused("already holds")
    assert content(tmp_path) == before


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/a/b", "hf://datasets/me/x", "simplecache::s3://b/r"])
def test_a_url_is_no_place_to_write(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for place in (Path(url), Path(url).absolute()):
        with pytest.raises(UserError, match=f"--output-dir is {url}, but only local"):
            claim_folder(place, "a run")
    with pytest.raises(UserError, match=r"--html is .* only local"):
        check_report(f"{url}.html", "--html")
    assert not list(tmp_path.iterdir())
    for local in ("run:1/a", "runs/12:30:/a", tmp_path.parent / "s3:/a"):
        check_folder(Path(local), "a run")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("pretrain_clove", "--output-dir"),
        ("export_weights", "--weights absent --format timm --output-dir"),
        ("check_data", "--data absent --contact-sheet"),
        ("find_duplicates", "--data absent --html"),
    ],
)
def test_a_command_refuses_a_url_before_it_reads_anything(script, flags):
    config = parse(ROOT / f"scripts/{script}.py", f"{flags} s3://bucket/x.png".split())
    with pytest.raises(UserError, match=f"{flags.split()[-1]} is s3://bucket/x.png"):
        run_job(pytest.fail, config)


@pytest.mark.slow
@pytest.mark.pretraining
def test_a_run_resumes_in_a_folder_whose_name_is_not_utf8(train, unbroken, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    assert train(folder, signal=[2, signal.SIGTERM]).status == 143
    assert "Resuming at step 2" in train(folder).succeeded().output
    assert len(list(folder.glob("tensorboard/events.*"))) == 2
    for _ in range(2):
        run("embed_images", f"--weights {folder} --data {train.data} --output-dir {folder}-embedded").succeeded()
    assert_same_run(folder.rename(tmp_path / "plain"), unbroken)


def test_a_report_replaces_only_a_report(tmp_path):
    (listed := tmp_path / "list.txt").write_text(text := f"{next(STORED.glob('images/*/*'))}\n")
    run("check_data", f"--data {listed} --json {listed}").refused("no report of ssl_models")
    assert listed.read_text() == text
    run("check_data", f"--data {listed} --json {tmp_path}/new/report.json").succeeded()
    for file in (tmp_path / "new/report.json", STORED / "hits.json"):
        check_report(file)
    for place, cause in {listed / "a.json": "no folder", STORED / "clove/summary.json": "no report"}.items():
        with pytest.raises(UserError, match=cause):
            check_report(place)


@pytest.mark.parametrize("script", ["evaluate_backbone", "evaluate_multitask", "evaluate_retrieval", "search_videos"])
def test_a_folder_as_json_is_refused_before_any_work(script, tmp_path):
    flags = f"--weights absent/x.pt --data {tmp_path}/absent --json {tmp_path} {'--query x' * ('search' in script)}"
    run(script, flags).refused("--json", "a folder")


def test_predictions_of_other_images_are_neither_replaced_nor_read(tmp_path):
    first, second = (write_images(tmp_path / name, 2, (), seed) for name, seed in (("first", 0), ("second", 9)))
    picture(0).save(first / f"{'x' * 251}.bmp")
    out, flags = first / "out", f"--weights {STORED}/pgt/checkpoints/step-2 --output-dir {first}/out --data"
    run("predict_multitask", f"{flags} {first}").succeeded()
    before = content(out)
    assert len(list(out.glob("depth/*.npy"))) == 3
    run("predict_multitask", f"{flags} {second}").refused("first/000.jpg", "second/000.jpg")
    with claim_folder(out, "predictions"):
        run("predict_multitask", f"{flags} {first}").refused("in use")
    assert content(out) == before

    wanted = ["000.jpg", "001.jpg", f"{'x' * 251}.bmp"]
    assert found(first) == found(f"{first}/**/*") == wanted
    assert [name.rpartition(":")[2] for name in found(shutil.make_archive(tmp_path / "all", "zip", first))] == wanted
    shutil.make_archive(tmp_path / "tars/a", "tar", second)
    shutil.copytree(out, tmp_path / "tars/out")
    assert found(tmp_path / "tars") == ["a.tar:000.jpg", "a.tar:001.jpg"]


def test_a_run_among_tars_adds_no_archive(twins_run, tmp_path):
    shutil.copytree(twins_run, tmp_path / "runs/twins")
    for name in ("a", "b"):
        shutil.make_archive(tmp_path / name, "tar", STORED / "images" / name)
    picture(0).save(tmp_path / "runs/twins/mine.png")
    with pytest.raises(UserError, match=r"1 image file\(s\), such as runs/twins/mine.png, and far more in .* a.tar"):
        found(tmp_path)
    (tmp_path / "runs/twins/mine.png").unlink()
    assert open_source(str(tmp_path), DataConfig()).splits[""]().classes == ["a", "b"]


def test_embeddings_follow_their_data_and_retry_what_failed(tmp_path):
    data = write_images(tmp_path / "photos", 6)
    flags = f"--weights {STORED}/clove/backbone --shard-size 4 --show-neighbours 2"
    run("embed_images", f"{flags} --data {data} --output-dir {tmp_path}/whole").succeeded()
    (data / "cat/002.jpg").rename(tmp_path / "away")
    (data / "cat/002.jpg").symlink_to(tmp_path / "unmounted")
    run("embed_images", f"{flags} --data {data} --output-dir {data}/out").succeeded()
    assert len(read_embeddings(data / "out")[0]) == 5

    (tmp_path / "away").rename(tmp_path / "unmounted")
    moved = data.rename(tmp_path / "moved")
    again = f"{flags} --data {moved} --output-dir {moved}/out"
    assert "already holds 5 of the 6" in run("embed_images", again).succeeded().output
    names, rows = read_embeddings(moved / "out")
    assert names == sorted(map(str, moved.rglob("*.jpg")))
    assert json.loads((moved / "out/index.json").read_text())["unreadable"] == []
    torch.testing.assert_close(rows, read_embeddings(tmp_path / "whole")[1])
    picture(77).save(moved / "dog/001.jpg")
    assert "and 1 of files that have changed" in run("embed_images", again).succeeded().output


def test_a_video_is_stored_once_however_it_is_reached(tmp_path):
    for number in range(2):
        write_video(tmp_path / f"videos/a/{number}.mp4", scenes(10 * number, 1))
    (tmp_path / "videos/link.mp4").symlink_to("a/0.mp4")
    (tmp_path / "linked").symlink_to("videos")
    shutil.copytree(tmp_path / "videos/a", tmp_path / "copy")
    (tmp_path / "copy/1.mp4").rename(tmp_path / "copy/renamed.mp4")
    write_video(tmp_path / "copy/new.mp4", scenes(50, 1))
    for name in ("videos", "linked", "copy"):
        flags = f"--data {tmp_path / name} --output-dir {tmp_path}/store --like {STORED}/store"
        run("extract_video_features", flags).succeeded()
    assert open_store(tmp_path / "store").ids == ["a/0.mp4", "a/1.mp4", "copy/new.mp4"]
