"""What every training script does, end to end."""

import json
import re
import shutil
import zipfile

import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from support.files import assert_same_run, metrics, stored_state, write_images
from support.processes import Forked, run_python
from torch.testing import assert_close

import ssl_models


def delivered_step(run):
    """A tiny run may end worse by chance, and then delivers earlier weights."""
    return json.loads((run / "summary.json").read_text())["weights_step"]


def test_the_run_folder(train, unbroken):
    first = json.loads((unbroken / "metrics.jsonl").read_text().splitlines()[0])
    assert (first["step"], first["samples"]) == (0, 64)
    assert 0 < first["trainable_parameters"] <= first["parameters"]
    assert list(metrics(unbroken, "loss")) == list(range(1, 13))
    assert list(metrics(unbroken, f"eval/{train.method.scores[0]}")) == [0, 12]
    assert json.loads((unbroken / "environment.json").read_text())["libraries"]["torch"] in torch.__version__
    assert "ssl_models/training/run.py" in zipfile.ZipFile(unbroken / "source.zip").namelist()
    assert {file.suffix for file in unbroken.glob("checkpoints/*/*")} == {".safetensors", ".json"}
    log = (unbroken / "train.log").read_text()
    assert re.search(r"Data: 64 .*step 12/12, epoch 1.5, loss.*s/s.*waiting for data.*Verdict", log, re.S)
    assert not re.search("WARNING (?!Verdict|The backbone has learned)", log)  # The tiny classifier holds none out.


@pytest.mark.slow
@pytest.mark.pretraining
def test_the_printed_snippet_loads_the_delivered_backbone(unbroken):
    snippet = re.search(r"^import ssl_models.*?\n\n", (unbroken / "train.log").read_text(), re.S | re.M)[0]
    run_python(f"{snippet}assert features.ndim == 2 and not backbone.training")
    source = "checkpoints/step-12" if delivered_step(unbroken) == 12 else "checkpoints/best-scored.safetensors"
    assert_close(*(ssl_models.load(unbroken / part).state_dict() for part in ("backbone", source)))


@pytest.mark.pretraining
def test_the_model_card_says_how_the_weights_were_made(train, unbroken):
    card = (unbroken / "backbone" / "README.md").read_text()
    assert ModelCard(card).data.library_name == "timm"
    rank = metrics(unbroken, "eval/effective_rank")
    step = delivered_step(unbroken)
    wanted = [f'name: "{train.data.name}"', "images: 64", "batch_size: 8", f"| {rank[0]:.4g} | {rank[step]:.4g} |"]
    wanted += ["after 12 steps. The method: " if step else ". The method: ", "0.485, 0.456, 0.406"]
    assert all(text in card for text in wanted), card


@pytest.mark.on_images
@pytest.mark.not_for("pgt", "tit", because="an encoder with prompts or adapters leaves no backbone/ to share")
def test_what_gets_shared_names_no_folder(train, unbroken, tmp_path):
    train(tmp_path, f"--weights {unbroken} --eval-data {train.data} --max-steps 1").succeeded()
    assert not any(str(unbroken.parent).encode() in file.read_bytes() for file in (tmp_path / "backbone").iterdir())


def test_a_runs_config_repeats_it(train, unbroken, tmp_path):
    Forked(train.method.script, ["--config", unbroken / "config.yaml", "--output-dir", tmp_path]).wait().succeeded()
    assert_same_run(tmp_path, unbroken)


@pytest.mark.on_images
def test_evaluation_changes_no_weight_and_its_batch_size_no_score(train, unbroken, tmp_path):
    train(tmp_path, "--eval-every-steps 4 --eval-batch-size 3").succeeded()
    assert_close(stored_state(tmp_path), stored_state(unbroken), rtol=0, atol=0)
    assert list(metrics(tmp_path, "eval/images")) == [0, 4, 8, 12]
    for key in (f"eval/{name}" for name in train.method.scores if not name.endswith("match")):
        assert metrics(tmp_path, key)[12] == pytest.approx(metrics(unbroken, key)[12], rel=1e-4)


def test_another_seed_gives_another_run(train, unbroken, tmp_path):
    train(tmp_path, "--seed 1 --max-steps 1").succeeded()
    assert metrics(tmp_path, "loss")[1] != metrics(unbroken, "loss")[1]


@pytest.mark.pretraining
def test_33_unlabelled_images_at_batch_16(train, tmp_path):
    data = write_images(tmp_path / "data", 33, classes=())
    output = train(tmp_path / "run", f"--data {data} --batch-size 16 --max-steps 5").succeeded().output
    assert metrics(tmp_path / "run", "epoch")[4] == 2
    assert re.search(r"Trained: [\w ]*matching [^%]+%, effective rank", output)


@pytest.mark.pretraining
def test_copies_of_one_flat_image_collapse(train, tmp_path):
    for index in range(64):
        Image.new("RGB", (40, 40), "teal").save(tmp_path / f"{index}.png")
    train(tmp_path / "run", f"--data {tmp_path} --max-steps 3").ended_as("collapsed")


@pytest.mark.pretraining
def test_a_handful_of_broken_files_never_stops_a_run_but_more_do(train, tmp_path):
    data = shutil.copytree(train.data, tmp_path / "data")
    for index in range(10):
        (data / "cat" / f"empty{index}.jpg").touch()
    train(tmp_path / "ten", f"--data {data} --max-steps 2").succeeded()
    (data / "cat" / "one more\x1b[2J.jpg").touch()
    refusal = train(tmp_path / "eleven", f"--data {data}").refused("11 of 75", "--max-broken-share")
    assert "one more\\x1b[2J.jpg" in refusal.output
    train(tmp_path / "eleven", f"--data {data} --max-steps 2 --max-broken-share 0.2").succeeded()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data {tmp}/fotos", ["fotos", "does not exist", "Did you mean photos"]),
        ("--data {tmp}/photos", ["photos", "images"]),
        ("--data {tmp}/broken --batch-size 2", ["be read", "check_data"]),
        ("--backbone resnet81", ["--backbone", "resnet18"]),
        ("--config imagenut", ["--config", "recipes"]),
        ("--batch-size 65", ["--batch-size", "64 images"]),
        ("--weights {tmp}/photos", ["does not exist"]),
        ("--output-dir {tmp}/file", ["which is a file"]),
    ],
)
@pytest.mark.on_images
def test_mistakes_get_a_remedy_and_no_traceback(train, tmp_path, flags, words):
    (tmp_path / "photos").mkdir()
    for file in [tmp_path / "file", *train.method.write_data(tmp_path / "broken", 3).rglob("*.jpg")]:
        file.write_bytes(b"")
    train(tmp_path / "run", flags.format(tmp=tmp_path)).refused(*words)


@pytest.mark.slow
def test_without_a_config_the_script_says_what_it_chose(train, tmp_path):
    launched = train.launch(tmp_path, "--max-steps 5", environment={"OMP_NUM_THREADS": None})
    output = launched.wait().succeeded().output
    assert "no accelerate config was given" in output
    assert not re.search(r"\wWarning", output)  # A library's. A tiny run's own verdict is chance.
