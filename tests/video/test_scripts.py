"""From video files to a ranked answer, and what is particular to train_tca."""

import json
import pickle
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from support.files import assert_same_run, metrics, picture, stored_state
from support.gpu import on_gpu
from support.processes import Forked, run_python, wait_until
from support.videos import clips, scenes, write_hdf5, write_store, write_video
from torch.testing import assert_close

import ssl_models
from ssl_models.training.updates.adasum import adasum
from ssl_models.video.extraction.decoding import decode_frames
from ssl_models.video.features.store import open_store
from ssl_models.video.features.videos import BrokenVideo

NAMES = ["a.1.mp4", "a.2.mp4", "x/same.avi", "y/same.AVI", "y/long.mkv"]


def run(script, flags, **options):
    return Forked(script, flags.split(), **options).wait()


def written(tmp_path, script, flags, **options):
    run(script, f"{flags} --json {tmp_path / 'out.json'}", **options).succeeded()
    return json.loads((tmp_path / "out.json").read_text())


def contents(folder):
    store = open_store(folder)
    return {name: store.frames(index).float() for index, name in enumerate(store.ids)}


@pytest.fixture(scope="module")
def collection(resnet_run, tmp_path_factory):
    """A folder with videos/ and their store/. Do not change it."""
    folder = tmp_path_factory.mktemp("collection")
    for number, name in enumerate(NAMES):
        write_video(folder / "videos" / name, scenes(100 * number, 20 if "long" in name else 4))
    (folder / "videos" / "empty.mp4").touch()
    (folder / "videos" / "list.mp4").write_text(f"ffconcat version 1.0\nfile {NAMES[0]}\n")
    flags = f"--data {folder / 'videos'} --output-dir {folder / 'store'} --weights {resnet_run} --image-size 32"
    output = run("extract_video_features", f"{flags} --pca-components 64 --copies 1").succeeded().output
    assert [output.count(name) for name in ("empty.mp4", "list.mp4")] == [1, 1]
    return folder


def test_a_store_holds_each_video_by_its_path_and_says_how_it_was_made(collection):
    store, record = open_store(collection / "store"), json.loads((collection / "store" / "store.json").read_text())
    assert [store.ids[index] for index in store.without_copies()] == sorted(NAMES)
    assert (len(store), store.frames(0).dtype, store.times(0).tolist()) == (
        10,
        torch.half,
        [0, 0.75, 1.75, 2.75, 3.75, 3.75],
    )
    assert (record["format_version"], record["pooling"], record["components"], len(record["unreadable"])) == (
        2,
        "imac",
        64,
        2,
    )
    assert_close(store.frames(0).float().norm(dim=1), torch.ones(6), rtol=0, atol=1e-2)


@pytest.mark.distributed
def test_processes_workers_and_batches_change_no_feature(collection, tmp_path):
    flags = f"--data {collection / 'videos'} --output-dir {tmp_path} --like {collection / 'store'} --copies 1"
    run("extract_video_features", f"{flags} --num-workers 2 --batch-size 3", processes=2).succeeded()
    assert_close(contents(tmp_path), contents(collection / "store"), rtol=0, atol=1e-2)


def test_only_new_and_changed_videos_are_extracted_and_another_folder_takes_no_id(collection, tmp_path):
    videos, store = shutil.copytree(collection / "videos", tmp_path / "videos"), tmp_path / "store"
    (videos / "empty.mp4").unlink(), (videos / "list.mp4").unlink()
    flags = f"--output-dir {store} --like {collection / 'store'} --data"
    run("extract_video_features", f"{flags} {videos}").succeeded()
    before, videos = contents(store), videos.rename(tmp_path / "moved")
    write_video(videos / "new.mp4", scenes(900, 1)[:1])
    assert "of which 1 are" in run("extract_video_features", f"{flags} {videos}").succeeded().output
    write_video(videos / "a.1.mp4", scenes(700, 2))
    assert "of which 1 are" in run("extract_video_features", f"{flags} {videos}").succeeded().output
    run("extract_video_features", f"{flags} {write_video(tmp_path / 'more' / 'a.2.mp4', scenes(800, 1))}").succeeded()
    after = contents(store)
    assert [len(after.pop(name)) for name in ("new.mp4", "a.1.mp4", "more/a.2.mp4")] == [2, 4, 3]
    assert_close(after, {name: before[name] for name in NAMES[1:]}, rtol=0, atol=0)
    run("extract_video_features", f"--output-dir {store} --data {videos} --pooling l3_irmac").refused(
        "--pooling", "mixed"
    )


def test_a_stopped_extraction_keeps_what_it_has_finished(collection, tmp_path):
    write_video(tmp_path / "videos" / "first.mp4", scenes(0, 40))
    for number in range(40):
        shutil.copy(collection / "videos" / "y" / "long.mkv", tmp_path / "videos" / f"{number}.mkv")
    flags = f"--data {tmp_path / 'videos'} --output-dir {tmp_path / 'store'} --like {collection / 'store'}"
    stopped = Forked("extract_video_features", flags.split(), save_often=True)
    wait_until(lambda: list(tmp_path.glob("store/unwhitened/shard-*")))
    stopped.processes[0].terminate()
    assert stopped.wait().status == 143
    output = run("extract_video_features", flags).succeeded().output
    assert 0 < int(re.search(r"of which (\d+)", output)[1]) < 41
    assert len(contents(tmp_path / "store")) == 41
    assert not (tmp_path / "store" / "unwhitened").exists()


def test_a_turned_video_is_upright_and_a_varying_rate_is_followed(tmp_path):
    image = picture(0, 64, 48)
    turned = write_video(tmp_path / "a.mp4", [image.transpose(Image.Transpose.ROTATE_90)] * 2, rotation=-90)
    found = next(decode_frames(str(turned))).pixels().permute(1, 2, 0).numpy()
    assert np.abs(found.astype(int) - np.asarray(image)).mean() < 5
    times = [*np.arange(0, 2, 0.05), *np.arange(2, 6, 0.5)]
    kept = [x.time for x in decode_frames(str(write_video(tmp_path / "b.mp4", [image] * 48, times=times))) if x.is_kept]
    assert np.abs(np.subtract(kept, range(6))).max() < 0.3
    (tmp_path / "c.mp4").write_bytes(turned.read_bytes()[:300])
    with pytest.raises(BrokenVideo):
        list(decode_frames(str(tmp_path / "c.mp4")))


@pytest.mark.real_data
def test_awkward_videos_go_through(real_data):
    files = [
        file for file in sorted((real_data / "awkward").iterdir()) if file.suffix in (".MOV", ".mp4", ".webm", ".avi")
    ]
    frames = {file.name: list(decode_frames(str(file))) for file in files}
    assert [len(own) for own in frames.values()] == [24, 74, 4, 7, 36]
    assert frames["phone_rotated90_hevc10bit.MOV"][0].pixels().shape == (3, 1280, 720)


def test_a_part_finds_its_source_and_its_place_with_and_without_an_encoder(collection, tmp_path):
    store = shutil.copytree(collection / "store", tmp_path / "store")
    query = write_video(tmp_path / "query.avi", [ImageOps.posterize(x, 6) for x in scenes(408, 6)])
    tiny = "--max-steps 2 --heads 2 --feedforward-width 8 --learning-rate 1e-6"
    assert (
        "pairs by copies"
        in run("train_tca", f"--data {store} --output-dir {tmp_path / 'run'} {tiny}").succeeded().output
    )
    for weights in ("", f"--weights {tmp_path / 'run'}"):
        hits = written(tmp_path, "search_videos", f"--data {store} --query {query} {weights}")
        assert sorted(hit["video"] for hit in hits) == sorted(NAMES)
        assert hits[0]["video"] == "y/long.mkv"
        assert hits[0]["score"] > hits[1]["score"] >= hits[2]["score"]
        assert hits[0]["video_span"] == pytest.approx([8.75, 13.75], abs=1)
    again = run("search_videos", f"--data {store} --query y/long.mkv --top 2 {weights}").succeeded().output
    assert "Embedding" not in again
    assert again.count("long.mkv") == 1  # As the query, and not as a hit.
    run("search_videos", f"--data {store} --query {tmp_path / 'a.1.mp4'}").refused("neither a file nor")


@pytest.mark.distributed
def test_a_nan_video_and_an_absent_one_are_named_and_any_processes_agree(tca_run, tmp_path):
    features = clips(21, first_seed=1)
    features["g00/v001.mp4"][0, 0] = torch.nan
    rows = [f"{name},{name[:3]}\n" for name in [*features, "g00/gone.mp4"]]
    (tmp_path / "groups.csv").write_text("".join(rows))
    flags = f"--data {write_hdf5(tmp_path / 'f.h5', features)} --pairs {tmp_path / 'groups.csv'} --weights {tca_run}"
    one = written(tmp_path, "evaluate_retrieval", f"{flags} --similarity symmetric_chamfer")
    assert one == written(tmp_path, "evaluate_retrieval", f"{flags} --similarity symmetric_chamfer", processes=2)
    assert (one["videos"], one["queries"], one["absent"]) == (20, 19, 1)


def test_evaluation_refuses_other_features(tca_run, tmp_path):
    other = write_store(tmp_path / "other", clips(8), identity="other")
    run("evaluate_retrieval", f"--data {other} --weights {tca_run}").refused("another backbone or whitening", "--like")


@pytest.mark.slow
def test_the_printed_snippet_loads_the_encoder_alone(tca_run):
    snippet = re.search(r"^import ssl_models.*?\n\n", (tca_run / "train.log").read_text(), re.S | re.M)[0]
    run_python(
        f"{snippet}import sys\nassert vectors.shape == (2, 16) and not {{'accelerate', 'av'}} & set(sys.modules)"
    )
    assert {name.partition(".")[0] for name in load_file(tca_run / "model.safetensors")} == {"encoder"}
    assert_close(*(ssl_models.load(tca_run / x).state_dict() for x in ("", "checkpoints/step-12")))
    assert list(metrics(tca_run, "epoch_loss")) == [5, 10, 12]


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    assert "Verdict: learning" in run("train_tca", f"--output-dir {tmp_path} --epochs 10").succeeded().output


@pytest.mark.distributed
def test_the_papers_recipe_on_hdf5_and_vcdbs_pickle_with_a_nan_frame(tmp_path):
    features = {name[4:8]: frames for name, frames in clips(24).items()}
    features["v001"][0, 0] = features["v020"][0, 0] = torch.nan
    pairs = [{"videos": [f"v{x:03}", f"v{x + 1:03}"], "overlap": [1, 1]} for x in range(0, 16, 2)]
    annotation = {"video_pairs": pairs, "index": list(features), "negs": [*list(features)[16:], "gone"]}
    (tmp_path / "vcdb.pickle").write_bytes(pickle.dumps(annotation))
    flags = (
        f"--config vcdb_paper --data {write_hdf5(tmp_path / 'vcdb.hdf5', features)} --pairs {tmp_path / 'vcdb.pickle'}"
    )
    flags += f" --output-dir {tmp_path / 'run'} --batch-size 4 --negatives 4 --epochs 2 --bank-size 10"
    flags += " --no-features-on-device"
    output = run("train_tca", flags, processes=2).succeeded().output
    assert [output.count(name) for name in ("v001 in", "v020 in", "such as gone")] == [1, 1, 1]
    assert metrics(tmp_path / "run", "skipped_steps") == {}
    assert stored_state(tmp_path / "run")["bank_families"].min() >= 8


@pytest.mark.parametrize("encoder", ["netvlad", "lstm", "gru"])
def test_the_other_encoders_train_in_bf16(store, tmp_path, encoder):
    flags = (
        f"--data {store} --output-dir {tmp_path} --encoder {encoder} --output-width 16 --max-steps 2 --optimizer sgd"
    )
    run("train_tca", flags, environment={"ACCELERATE_MIXED_PRECISION": "bf16"}).succeeded()
    assert ssl_models.load(tmp_path)(torch.ones(1, 1, 16), [1]).norm().item() == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.distributed
def test_adasum_merges_each_processs_own_adam_step_and_resumes(train_tca, tmp_path):
    whole, parts, flags = (
        tmp_path / "whole",
        tmp_path / "parts",
        "--adasum --max-steps 4 --save-every-steps 1 --keep-last 9",
    )
    train_tca(whole, flags, processes=2, float64=True, poison=[3]).succeeded()
    train_tca(parts, flags, processes=2, float64=True, signal=[2, signal.SIGTERM])
    train_tca(parts, flags, processes=2, float64=True, poison=[3]).succeeded()
    assert_same_run(parts, whole)
    assert_close(stored_state(whole, 3), stored_state(whole, 2), rtol=0, atol=0)
    before, after, name = stored_state(whole, 1), stored_state(whole, 2), "encoder.layers.0.linear1.weight"
    first, second = (after[f"each/optimizer/{name}/{kind}"].flatten(1) for kind in ("exp_avg", "exp_avg_sq"))
    own_steps = -metrics(whole, "learning_rate")[2] * first / (1 - 0.9**2) / ((second / (1 - 0.999**2)).sqrt() + 1e-8)
    assert not torch.allclose(*own_steps)
    assert_close((after[name] - before[name]).flatten(), adasum(own_steps), rtol=0, atol=1e-12)


def test_a_run_may_move_between_forms_of_its_features_but_not_to_other_ones(train_tca, tmp_path):
    train_tca(tmp_path / "run", signal=[2, signal.SIGTERM])
    train_tca(tmp_path / "run", f"--data {write_store(tmp_path / 'other', clips(64, 1))}").refused("data set of --data")
    train_tca(tmp_path / "run", f"--data {write_hdf5(tmp_path / 'same.h5', clips(64))}").succeeded()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data {tmp}/stroe", ["does not exist"]),
        ("--data {tmp}", ["no feature store", "extract_video_features"]),
        ("--data {tmp}/text.h5", ["no whole HDF5"]),
        ("--pairs copies", ["--copies 2"]),
        ("--heads 3", ["--heads is 3", "16"]),
        ("--clusters 3", ["--encoder netvlad or nextvlad"]),
        ("--learning-rate 1e12 --max-steps 40", ["finite", "--learning-rate"]),
    ],
)
def test_mistakes_get_a_remedy_and_no_traceback(train_tca, tmp_path, flags, words):
    (tmp_path / "text.h5").write_text("no")
    train_tca(tmp_path / "run", flags.format(tmp=tmp_path)).refused(*words)


@pytest.mark.gpu
def test_a_gpu_extracts_scores_and_searches_as_a_cpu_does(collection, tca_run, store, tmp_path):
    def launched(script, flags):
        on_gpu(script, flags.split()).succeeded()

    launched(
        "extract_video_features", f"--data {collection}/videos --output-dir {tmp_path}/s --like {collection}/store"
    )
    assert_close(contents(tmp_path / "s"), {x: contents(collection / "store")[x] for x in NAMES}, rtol=0, atol=2e-2)
    launched("search_videos", f"--data {tmp_path}/s --query {collection}/videos/a.2.mp4 --json {tmp_path}/hits")
    assert json.loads((tmp_path / "hits").read_text())[0]["video"] == "a.2.mp4"
    flags = f"--data {store} --weights {tca_run} --similarity symmetric_chamfer"
    launched("evaluate_retrieval", f"{flags} --json {tmp_path}/scores")
    wanted = written(tmp_path, "evaluate_retrieval", flags)["mAP"]
    assert json.loads((tmp_path / "scores").read_text())["mAP"] == pytest.approx(wanted, abs=0.1)
