"""version_1/ holds what releases of that format wrote, with its absolute paths made relative. Never write it anew.

Each run had four steps; its folder is as a stop after the second would have left it, but for the later log lines.
"""

import json
import shutil

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import recorded_jobs, release
from support.files import metrics, read_embeddings
from support.processes import ROOT, Forked
from support.videos import scenes, write_video
from torch.testing import assert_close

import ssl_models
from ssl_models.methods.tca.matching import check_features
from ssl_models.video.features.store import open_store

STORED = ROOT / "tests/version_1"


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
    assert metrics(stored / script, "loss") == pytest.approx(metrics(STORED / script, "loss"), rel=1e-3)
    assert max(metrics(stored / script, "eval/overall")) < 4  # They held nothing out, so they are scored no more.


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
    encoder = ["--weights", stored / "tca/checkpoints/step-2"]
    assert " 1.mp4" in Forked("search_videos", [*flags, *encoder]).wait().succeeded().output.splitlines()[-1]
    make_newer(stored / "store" / "shard-000000.safetensors")
    Forked("search_videos", flags).wait().refused("format version 99", "Upgrade ssl_models")


def test_the_store_of_ae64c93_answers_as_it_did_and_takes_new_videos(recorded):
    output = release.run(recorded, "search_videos", f"{recorded_jobs.SEARCH} --json found.json").output
    assert "Indexing" not in output
    found, wanted = (json.loads((recorded / name).read_text())[0] for name in ("found.json", "hits.json"))
    assert found == wanted | {"score": pytest.approx(wanted["score"], abs=1e-3), "spans": found["spans"]}
    before = open_store(recorded / "store")
    write_video(recorded / "videos/new.mp4", scenes(900, 3, rate=1), rate=1)
    assert "of which 1 are" in recorded_jobs.run_job(recorded, "store").output
    after = open_store(recorded / "store")
    assert (after.ids, after.identity) == ([*before.ids, "new.mp4"], before.identity)


@pytest.mark.slow
def test_a_new_store_with_the_features_of_an_earlier_one_serves_the_same_encoders(recorded):
    flags = f"--weights {recorded}/start_resnet --image-size 32 --pca {recorded}/store/whitening.safetensors"
    release.run(recorded, "extract_video_features", f"{flags} --data videos/00.mp4 --output-dir new")
    stores = [open_store(recorded / name) for name in ("store", "new")]
    assert stores[0].identity != stores[1].identity
    for trained_on, searched in (stores, stores[::-1]):
        check_features("An encoder", trained_on.width, trained_on.identity, searched)
    with pytest.raises(ssl_models.UserError, match="another backbone"):
        check_features("An encoder", stores[0].width, "0123456789abcdef", stores[0])
