"""evaluate_multitask and predict_multitask."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support.dense import save, write_dense, write_pascal
from support.files import metrics, picture
from support.gpu import on_gpu
from support.processes import Forked
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ssl_models

SCORES = ("rooms_mIoU", "depth_RMSE", "normals_mErr", "edges_loss")


def evaluate(tmp_path, flags, **options):
    file = tmp_path / "scores.json"
    Forked("evaluate_multitask", [*flags.split(), "--json", file], **options).wait().succeeded()
    return json.loads(file.read_text())


def predict(flags, **options):
    return Forked("predict_multitask", flags.split(), **options).wait()


def test_a_run_alone_gives_its_own_last_scores(dense_run, tmp_path):
    scores = evaluate(tmp_path, f"--weights {dense_run}")
    assert {name: scores[name] for name in SCORES} == pytest.approx(
        {x: metrics(dense_run, f"eval/{x}")[24] for x in SCORES}
    )
    assert scores["images"] == 4
    assert 0 < scores["edges_odsF"] < 100
    assert np.mean([row["IoU"] for row in scores["rooms_classes"].values()]) == pytest.approx(scores["rooms_mIoU"])


@pytest.mark.distributed
def test_no_batch_size_or_process_count_changes_a_score(dense_run, tmp_path):
    data = write_dense(tmp_path / "data", 21, first_seed=200)
    write_dense(data, 3, first_seed=200, size=(70, 30))
    shutil.rmtree(data / "normals")
    one = evaluate(tmp_path, f"--weights {dense_run / 'best'} --data {data} --batch-size 1")
    two = evaluate(tmp_path, f"--weights {dense_run / 'best'} --eval-data {data} --batch-size 8", processes=2)
    assert one["images"] == 21
    assert "normals_mErr" not in one
    for name in ("images", "rooms_mIoU", "depth_RMSE", "edges_loss", "edges_odsF"):
        assert one[name] == pytest.approx(two[name], rel=1e-4)


def test_delta_m_against_a_run_and_a_file(train_dense, dense_run, tmp_path):
    train_dense(tmp_path / "depth", "--tasks depth:scale=0.001 --max-steps 2").succeeded()
    (tmp_path / "paper.JSON").write_text(json.dumps({"rooms_miou": 50}), "utf-8-sig")
    flags = f"--weights {dense_run} --no-odsf --single-task {tmp_path / 'depth'} {tmp_path / 'paper.JSON'}"
    scores = evaluate(tmp_path, flags)
    alone = evaluate(tmp_path, f"--weights {tmp_path / 'depth'} --data {scores['data']}")["depth_RMSE"]
    gain = 50 * (scores["rooms_mIoU"] / 50 - scores["depth_RMSE"] / alone)
    assert scores["partial_delta_m"] == pytest.approx(gain)  # Two of its four tasks have no baseline.
    assert "delta_m" not in scores
    assert "delta_m" in evaluate(tmp_path, f"--weights {tmp_path / 'depth'} --single-task {dense_run}")
    Forked("evaluate_multitask", [*flags.split(), dense_run]).wait().refused("both give rooms_mIoU")


def test_pascal_context_from_training_to_saved_predictions(tmp_path):
    folder, flags = (
        write_pascal(tmp_path),
        "--no-pretrained --backbone swin_micro --image-size 64 --batch-size 2 --max-steps 2",
    )
    training = ["--config", "pascal_pgt", "--data", tmp_path, "--output-dir", tmp_path / "run", *flags.split()]
    Forked("train_multitask", training).wait().succeeded()
    scores = evaluate(tmp_path, f"--weights {tmp_path / 'run'} --data {folder} --output-dir {tmp_path / 'out'}")
    assert {"semseg_mIoU", "human_parts_mIoU", "normals_mErr", "edge_odsF", "sal_maxF", "sal_mIoU"} < set(scores)
    for task in ("semseg", "human_parts", "normals", "edge/img", "sal"):
        assert Image.open(tmp_path / "out" / task / "2008_000005.png").size == (48, 40)


def test_predictions_are_the_networks_outputs_at_each_images_size(dense_run, tmp_path):
    sizes = {"a/x.png": (45, 37), "b/x.jpg": (300, 200), "dot.png": (1, 1)}
    for name, size in sizes.items():
        save(tmp_path / "in" / name, picture(0, *size))
    (tmp_path / "in" / "empty.jpg").touch()
    flags = f"--weights {dense_run} --data {tmp_path / 'in'} --output-dir {tmp_path / 'in' / 'out'}"
    for processes in (1, 2):
        output = predict(flags, processes=processes).succeeded().output
        assert "Predicted 3 image(s)" in output
        assert output.count("empty.jpg") == 1
    out = tmp_path / "in" / "out"
    for name, size in sizes.items():
        stem = name.partition(".")[0]
        assert {Image.open(out / task / f"{stem}.png").size for task in ("rooms", "normals", "edges/img")} == {size}
        assert np.load(out / "depth" / f"{stem}.npy").shape == size[::-1]
        assert max(Image.open(out / "overlays" / "rooms" / f"{stem}.jpg").size) >= 640
        assert Image.open(out / "side-by-side" / f"{stem}.jpg").width == 5 * min(size[0], 73)

    with torch.inference_mode():
        network = ssl_models.load(dense_run)
        raw = {name: x[0] for name, x in network(network.preprocess(tmp_path / "in" / "a" / "x.png")[None]).items()}
    classes = Image.open(out / "rooms" / "a" / "x.png")
    assert (classes.mode, classes.getpalette()[3:6]) == ("P", [128, 0, 0])
    assert np.array_equal(classes, raw["rooms"].argmax(0))
    np.testing.assert_allclose(np.load(out / "depth" / "a" / "x.npy"), raw["depth"][0], atol=1e-5)
    normals = 127.5 * (torch.nn.functional.normalize(raw["normals"], dim=0) + 1).permute(1, 2, 0)
    for task, wanted in (("normals", normals), ("edges/img", 255 * raw["edges"][0].sigmoid())):
        assert np.mean(np.asarray(Image.open(out / task / "a" / "x.png")) == wanted.floor().numpy()) > 0.99


def test_predictions_never_overwrite_labels(dense_run, twins_run, tmp_path):
    data = write_dense(tmp_path / "data", 2)
    predict(f"--weights {dense_run} --data {data} --output-dir {data}").refused("already holds")
    predict(f"--weights {twins_run} --data {data}").refused("predicts nothing")
    predict(
        f"--weights {dense_run} --data {data} --output-dir {tmp_path / 'out'} --tasks depth --no-pictures"
    ).succeeded()
    written = sorted(str(file.relative_to(tmp_path / "out")) for file in (tmp_path / "out").rglob("*.*"))
    assert written == [".lock", "depth/cat/000.npy", "depth/dog/001.npy", "predictions.json"]


@pytest.mark.slow
def test_class_names_reach_scores_tensorboard_predictions_and_onnx(train_dense, tmp_path):
    data, run, out = write_dense(tmp_path / "data", 6), tmp_path / "run", tmp_path / "out"
    (data / "class_dict.csv").write_text("name,r,g,b\nbrick,200,0,0\nlawn,0,200,0\nsea,0,0,200\n")
    train_dense(
        run, f"--data {data} --tasks rooms:kind=classes depth:scale=0.001 --max-steps 2 --batch-size 2"
    ).succeeded()
    assert "eval/rooms_IoU/lawn" in EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]
    network = ssl_models.load(run)
    data = write_dense(tmp_path / "unseen", 6, first_seed=100)
    with torch.no_grad():
        predicted = network(network.preprocess(data / "images/cat/000.jpg")[None])["rooms"][0].argmax(0)
    save(data / "rooms/cat/000.png", np.uint8((predicted.numpy() + 1) % 3))
    scores = evaluate(tmp_path, f"--weights {run} --eval-data {data} --output-dir {out} --worst 2")
    assert [row["name"] for row in scores["rooms_classes"].values()] == ["brick", "lawn", "sea"]
    assert Image.open(out / "rooms/cat/000.png").getpalette()[3:6] == [0, 200, 0]
    photo = np.asarray(Image.open(data / "images/cat/000.jpg").resize((320, 391)), float)
    assert np.abs(np.asarray(Image.open(out / "worst/rooms.jpg").crop((0, 24, 320, 415))) - photo).mean() < 6

    flags = f"--weights {run} --format onnx --whole-network --output-dir {tmp_path / 'onnx'}"
    assert "Checked in onnxruntime" in Forked("export_weights", flags.split()).wait().succeeded().output
    session = check_onnx(tmp_path / "onnx", network)
    tasks = json.loads(session.get_modelmeta().custom_metadata_map["tasks"])
    assert tasks["rooms"]["classes"][1] == {"name": "lawn", "value": 1, "colour": [0, 200, 0]}


def check_onnx(folder, network, shapes=((1, 20, 31), (3, 64, 96), (1, 250, 130))):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert [output.name for output in session.get_outputs()] == list(network.tasks)
    for count, *size in shapes:
        images = torch.randn(count, 3, *size)
        with torch.no_grad():
            for theirs, ours in zip(
                session.run(None, {"images": images.numpy()}), network(images).values(), strict=True
            ):
                np.testing.assert_allclose(theirs, ours, atol=1e-4, rtol=1e-4)
    return session


@pytest.mark.slow
@pytest.mark.parametrize("size", ["", "--image-size 40 70"], ids=["any size", "one size"])
@pytest.mark.parametrize("architecture", ["multi_decoder", "pgt", "tit"])
def test_each_architecture_on_a_swin_goes_to_onnx(train_dense, tmp_path, architecture, size):
    flags = f"--backbone swin_micro --output-stride None --architecture {architecture} --image-size 64 --max-steps 2"
    train_dense(tmp_path / "run", f"{flags} --learning-rate 0.03").succeeded()
    flags = f"--weights {tmp_path / 'run'} --format onnx --whole-network --output-dir {tmp_path / 'onnx'} {size}"
    output = Forked("export_weights", flags.split()).wait().succeeded().output
    assert ("40x70 pixels only" in output) == bool(size)
    check_onnx(tmp_path / "onnx", ssl_models.load(tmp_path / "run"), *[[(1, 40, 70), (3, 40, 70)]] * bool(size))


@pytest.mark.gpu
def test_a_gpu_scores_and_predicts_as_a_cpu_does(dense_run, tmp_path):
    wanted = evaluate(tmp_path, f"--weights {dense_run}")
    flags = ["--weights", dense_run, "--json", tmp_path / "gpu.json"]
    on_gpu("evaluate_multitask", flags).succeeded()
    found = json.loads((tmp_path / "gpu.json").read_text())
    assert [found[name] for name in SCORES] == pytest.approx([wanted[name] for name in SCORES], rel=1e-3)
    flags = f"--weights {dense_run} --data {wanted['data']} --output-dir {tmp_path}"
    on_gpu("predict_multitask", f"{flags}/gpu".split()).succeeded()
    predict(f"{flags}/cpu").succeeded()
    depths = [[np.load(file) for file in sorted((tmp_path / name).rglob("*.npy"))] for name in ("gpu", "cpu")]
    assert len(depths[0]) == 4
    for found, expected in zip(*depths, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
