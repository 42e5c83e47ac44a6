"""Weights, model cards and exports get shared, so none of their bytes name a folder of this machine."""

import json
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import recorded_jobs
from support.processes import ROOT, Forked
from support.weights import PIXELS, export, used

import ssl_models
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.weights.delivery import export_run
from ssl_models.weights.exports.export import Trained, open_trained
from ssl_models.weights.exports.writing import FORMATS, write_export
from ssl_models.weights.files import ModelMetadata, read_metadata, read_weights
from ssl_models.weights.paths import without_folders

PRIVATE = "PrivateFolder"
SPEC = BackboneSpec(name="test_resnet")

names = st.text("ab é,=:.'\"~-", max_size=5).map(lambda text: f"{PRIVATE}{text}")
paths = st.builds(
    lambda start, folders: start + "/".join([*folders, "classes.csv"]),
    st.sampled_from(["/", "//", "~/", f"~{PRIVATE}/", "file:///", "C:/"]),
    st.lists(names, min_size=1, max_size=3),
)
texts = paths | paths.map("masks:kind=classes,table={},dice=1".format) | paths.map("local-dir:{}".format)
values = st.recursive(
    texts, lambda inner: st.lists(inner, max_size=2) | st.fixed_dictionaries({"x": inner}), max_leaves=3
)


def files_that_hold(text, files):
    assert files
    return [file for file in files if str(text).encode() in file.read_bytes()]


def files_below(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def shared_files(run):
    """A run's own records, such as config.yaml, keep the paths that a resume needs."""
    return [file for file in files_below(run) if file.suffix == ".safetensors" or file.parent.name == "backbone"]


@cache
def shared_backbone():
    return used(SPEC)


@given(values)
def test_no_folder_is_left_in_any_value(value):
    assert PRIVATE not in json.dumps(without_folders(value))


@settings(max_examples=8)
@given(setting=values, origin=paths)
def test_no_description_brings_a_folder_into_weights_cards_or_exports(setting, origin):
    metadata = ModelMetadata(
        method="CLoVE",
        backbone=SPEC,
        prefix="backbone.",
        preprocessing=PIXELS,
        settings={"any": setting},
        network={"any": setting},
        data={"name": origin},
        origins=[{"role": "teacher", "name": origin, "library": "timm", "licence": "mit"}],
    )
    backbone = shared_backbone()
    with tempfile.TemporaryDirectory(PRIVATE) as scratch:
        folder = Path(scratch)
        export_run(folder, backbone.state_dict(prefix="backbone."), metadata)
        trained = Trained(backbone, metadata.for_backbone_alone())
        write_export(trained, "timm", folder / "export", check=False, python=None)
        assert not files_that_hold(PRIVATE, files_below(folder))
        assert read_weights(folder / "model.safetensors")[1].data == {"name": "classes.csv"}


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("masks:table=/home/a,b=c/classes.csv,dice=1", "masks:table=classes.csv,dice=1"),
        (r"C:\Users\alice\start", "start"),
        ("facebook/dinov2-small", "facebook/dinov2-small"),
        ("https://example.org/a/b", "https://example.org/a/b"),
        ("depth:scale=1/256", "depth:scale=1/256"),
        ("MIT / Apache", "MIT / Apache"),
        ({"legend": [[0, "/m/01g317"]]}, {"legend": [[0, "/m/01g317"]]}),
    ],
)
def test_only_the_folders_of_a_path_are_cut(text, stored):
    assert without_folders(text) == stored


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_an_export_of_weights_that_hold_paths_has_none(tmp_path, name):
    export(tmp_path / "run", BackboneSpec(name="resnet18"))
    file = tmp_path / "run" / "model.safetensors"
    metadata = read_metadata(file)
    stored = json.loads(metadata["ssl_models"])
    stored["settings"] = {"weights": f"{tmp_path}/start", "tasks": [f"masks:table={tmp_path}/classes.csv"]}
    tensors = {name: tensor.clone() for name, tensor in read_weights(file)[0].items()}
    save_file(tensors, file, metadata | {"ssl_models": json.dumps(stored)})
    write_export(open_trained(str(file), None, None), name, tmp_path / "out", check=False, python=None)
    for folder in (tmp_path, ROOT, sys.prefix, "site-packages"):
        assert not files_that_hold(folder, files_below(tmp_path / "out"))


@pytest.mark.parametrize("run", ["finished", "legend/checkpoints/step-2", "distill/checkpoints/step-2"])
def test_an_export_of_recorded_weights_has_none_of_their_paths(tmp_path, run):
    weights = recorded_jobs.RECORDED / run / "model.safetensors"
    assert files_that_hold(recorded_jobs.HERE, [weights])
    write_export(open_trained(str(weights), None, None), "timm", tmp_path, check=False, python=None)
    assert not files_that_hold(recorded_jobs.HERE, files_below(tmp_path))


@pytest.mark.slow
def test_a_dense_run_names_neither_its_table_nor_its_start_and_resumes_without_that_start(train_dense, tmp_path):
    home = tmp_path / PRIVATE
    export(home / "start", SPEC)
    (home / "classes.csv").write_text("id,name\n0,red\n1,green\n2,blue\n")
    flags = f"--weights ~/start --tasks rooms:table={home}/classes.csv --holdout-share 0.25 --max-steps 4"
    flags += " --save-every-steps 2 --keep-last 9 --eval-every-steps 2"
    run = tmp_path / "run"
    train_dense(run, flags, environment={"HOME": str(home)}).succeeded()
    assert {"best", "backbone", "step-2"} <= {file.parent.name for file in shared_files(run)}
    assert not files_that_hold(tmp_path, shared_files(run))

    shutil.rmtree(home / "start")
    shutil.rmtree(run / "checkpoints" / "step-4")
    (run / "summary.json").unlink()
    assert "Resuming at step 2" in train_dense(run, flags, environment={"HOME": str(home)}).succeeded().output

    shutil.rmtree(home)
    assert ssl_models.load(run).spec.tasks[0].legend.names == ["red", "green", "blue"]
    Forked("evaluate_multitask", ["--weights", run, "--data", train_dense.data]).wait().succeeded()
    whole = ["--weights", run, "--format", "onnx", "--whole-network", "--output-dir", tmp_path / "onnx"]
    Forked("export_weights", whole).wait().succeeded()
    for folder in (tmp_path, ROOT, sys.prefix):
        assert not files_that_hold(folder, files_below(tmp_path / "onnx"))


@pytest.mark.slow
def test_a_student_names_neither_its_teachers_folder_nor_its_starts(images, tmp_path):
    for name in ("teacher", "start"):
        export(tmp_path / name, SPEC)
    flags = f"--teacher {tmp_path}/teacher --weights {tmp_path}/start --data {images} --output-dir {tmp_path}/run"
    flags += " --image-size 32 --batch-size 4 --max-steps 2 --eval-samples 4 --num-workers 0 --cache-teacher"
    Forked("distill", flags.split()).wait().succeeded()
    for folder in (tmp_path, images):
        assert not files_that_hold(folder, shared_files(tmp_path / "run"))
