"""version_1/ holds what releases of that format wrote, with its absolute paths made relative. Never write it anew.

Each run had four steps; its folder is as a stop after the second would have left it, but for the later log lines.
"""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.files import metrics, read_embeddings
from support.processes import Forked
from support.videos import scenes, write_video
from torch.testing import assert_close

import ssl_models

STORED = Path(__file__).parent / "version_1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def resume(stored, method):
    data = ["--data", stored / "images", *["--eval-data", stored / "images"] * (method == "barlow_twins")]
    flags = ["--config", stored / method / "config.yaml", *data, "--output-dir", stored / method]
    return Forked(f"pretrain_{method}", flags).wait()


@pytest.mark.parametrize("method", ["clove", "barlow_twins"])
def test_a_checkpoint_and_its_config_resume_to_the_same_losses(stored, method):
    assert "Resuming at step 2" in resume(stored, method).succeeded().output
    assert metrics(stored / method, "loss") == pytest.approx(metrics(STORED / method, "loss"), rel=1e-3)
    if method == "clove":
        found = ssl_models.load(stored / "clove/checkpoints/step-4").state_dict()
        assert_close(found, load_file(STORED / "clove/backbone/model.safetensors"), rtol=1e-3, atol=1e-4)


def test_a_finished_run_stays_finished(stored):
    shutil.copy(stored / "clove/backbone/model.safetensors", stored / "clove")
    assert "already finished" in resume(stored, "clove").succeeded().output


def test_weights_give_the_stored_embeddings():
    names, rows = read_embeddings(STORED / "embeddings")
    ours = ssl_models.load(STORED / "clove/backbone")
    images = torch.stack([ours.preprocess(STORED / name) for name in names])
    assert rows.norm() > 0
    for backbone in (ours, timm.create_model(f"local-dir:{STORED}/clove/backbone", pretrained=True).eval()):
        assert (backbone(images) - rows).norm() < 1e-4 * rows.norm()
    best, at_that_step = (ssl_models.load(STORED / "barlow_twins" / part) for part in ("best", "checkpoints/step-2"))
    assert torch.equal(best(images), at_that_step(images))


def make_newer(file):
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        save_file({name: x.clone() for name, x in load_file(file).items()}, file, metadata | {"format_version": "99"})
    elif file.suffix == ".json":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    else:
        file.write_text(file.read_text().replace("format_version: 1", "format_version: 99"))


@pytest.mark.parametrize("name", ["config.yaml", "summary.json", "checkpoints/step-2/state.json"])
def test_a_newer_run_is_refused(stored, name):
    make_newer(stored / "clove" / name)
    resume(stored, "clove").refused("format version 99", "Upgrade ssl_models")


@pytest.mark.parametrize("name", ["clove/backbone/model.safetensors", "embeddings/embeddings-00000.safetensors"])
def test_newer_weights_and_embeddings_are_refused(stored, name):
    make_newer(stored / name)
    flags = ["--weights", stored / "clove/backbone", "--data", stored / "images", "--output-dir", stored / "embeddings"]
    Forked("embed_images", flags).wait().refused("format version 99", "Upgrade ssl_models")


@pytest.mark.parametrize(("script", "data"), [("multitask", "labelled"), ("tca", "store")])
def test_the_later_methods_resume_to_the_same_losses_and_scores(stored, script, data):
    flags = ["--config", stored / script / "config.yaml", "--data", stored / data, "--output-dir", stored / script]
    assert "Resuming at step 2" in Forked(f"train_{script}", flags).wait().succeeded().output
    for key in ("loss", "eval/overall"):
        assert metrics(stored / script, key) == pytest.approx(metrics(STORED / script, key), rel=1e-3)


def test_a_store_and_its_index_answer_a_query_and_take_new_videos(stored):
    flags = ["--data", stored / "store", "--query", stored / "video.mp4", "--json", stored / "found.json"]
    black = [x.point(lambda _: 0) for x in scenes(0, 1)]
    assert (
        "no match"
        in Forked("search_videos", [*flags[:2], "--query", write_video(stored / "a.mp4", black)]).wait().output
    )
    Forked("search_videos", flags).wait().succeeded()
    assert json.loads((stored / "found.json").read_text())[0]["match"]
    assert "Embedding" not in Forked("search_videos", [*flags, "--similarity", "chamfer"]).wait().succeeded().output
    found, wanted = (json.loads((stored / name).read_text()) for name in ("found.json", "hits.json"))
    assert {x["video"]: x["score"] for x in found} == pytest.approx({x["video"]: x["score"] for x in wanted}, abs=0.02)
    new = write_video(stored / "more" / "new.mp4", scenes(900, 1))
    shutil.copy(stored / "video.mp4", new.parent)  # The store has this one already.
    added = Forked("extract_video_features", ["--data", new.parent, "--output-dir", stored / "store"]).wait()
    assert "holds 5 video(s)" in added.succeeded().output
    make_newer(stored / "store" / "shard-000000.safetensors")
    Forked("search_videos", flags).wait().refused("format version 99", "Upgrade ssl_models")
