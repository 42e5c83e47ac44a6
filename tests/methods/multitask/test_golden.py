"""Values computed with the program of PGT's and TIT's authors."""

import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from support.golden import golden_weight, noise
from support.processes import ROOT, Forked
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.swins import SHORT_NAMES
from ssl_models.core.settings.command_line import parse_config
from ssl_models.dense.data.cropping import Crop, CropSpan
from ssl_models.dense.data.dense_images import DenseImages, Sample
from ssl_models.dense.data.derived_labels import laplacian_edges
from ssl_models.dense.data.reader import DenseReader
from ssl_models.dense.data.views import DenseViews
from ssl_models.dense.scores.metrics import MAIN_METRIC, delta_m, task_scores, task_sums
from ssl_models.dense.tasks import BENCHMARKS
from ssl_models.methods.multitask.config import RECIPES, DenseOptimizerConfig, MultiTaskConfig
from ssl_models.methods.multitask.importing import READERS
from ssl_models.methods.multitask.loss import count_pixels, task_loss
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.network_settings import network_spec
from ssl_models.methods.multitask.schedules import learning_rates
from ssl_models.training.plan import Plan
from ssl_models.weights.importing import recognise

FOLDER = ROOT / "tests/golden"
GOLDEN, TENSORS = json.loads((FOLDER / "multitask.json").read_text()), load_file(FOLDER / "multitask.safetensors")
TASKS = [(dataset, name) for dataset, benchmark in BENCHMARKS.items() for name in benchmark.tasks]


def expand(pattern):
    pieces = re.split(r"\{(.*?)\}", pattern)
    return ["".join(parts) for parts in product(*(x.split(",") if at % 2 else [x] for at, x in enumerate(pieces)))]


def checkpoint(groups, fill=golden_weight):
    tensors = {}
    for group in groups:
        for kind, make in (("filled", fill), ("fixed", lambda _, shape: torch.zeros(shape))):
            entries = GOLDEN["key_groups"][group][kind].items()
            tensors |= {key: make(key, shape) for pattern, shape in entries for key in expand(pattern)}
    return tensors


def imported(tensors):
    return recognise(tensors, READERS, Path("checkpoint.pth"))[1]


def unknown_as_nan(label):
    return label.masked_fill(label == 255, torch.nan)


def tolerance(section):
    return {name: section[name] for name in ("atol", "rtol")}


@pytest.mark.parametrize("name", GOLDEN["forward"])
def test_forward(name):
    case = GOLDEN["forward"][name]
    network = imported(checkpoint(case["key_groups"])).model.eval()
    assert set(network.tasks) == set(case["tasks"])
    images, probes = torch.from_numpy(noise(case["input_key"], case["input_shape"])).float(), {}
    task, tasks = case["probe_task"], list(case["outputs"])
    decoder = network.decoders["all" if case["arch"] == "tc" else task]
    network.backbone.register_forward_hook(lambda _, __, maps: probes.update({f"stage{i}": maps[i] for i in range(4)}))
    decoder.register_forward_hook(lambda _, __, x: probes.update(decoder=x))
    with torch.no_grad():
        outputs = network(images, tasks)
    for probe, key in case["probes"].items():
        x = probes[probe].split(len(images))[tasks.index(task) if case["arch"] == "tc" else 0].permute(0, 3, 1, 2)
        rows, columns = ([0, side // 2, side - 1] for side in x.shape[2:])
        assert_close(x[:, :16, rows][..., columns], TENSORS[key], **tolerance(case), msg=probe)
    for task, key in case["outputs"].items():
        assert_close(outputs[task][:, :, case["rows"]][..., case["cols"]], TENSORS[key], **tolerance(case))


@pytest.mark.parametrize("case", GOLDEN["parameter_counts"], ids=lambda case: str(case["counts"]["total"]))
def test_parameter_counts_from_the_authors_settings(case, tmp_path):
    settings = {name: case[name] for name in ("dataset", "arch", "backbone", "decoder", "head")}
    (tmp_path / "theirs.yml").write_text(yaml.safe_dump(settings))
    config = parse_config(MultiTaskConfig, ["--config", str(tmp_path / "theirs.yml"), "--data", "x"], RECIPES, "")
    backbone, tasks = SHORT_NAMES[config.encoder.backbone], BENCHMARKS[case["dataset"]].tasks
    spec, _ = network_spec(config, BackboneSpec(name=backbone), tuple(tasks.values()), tuple(case["image_size"]))
    with torch.device("meta"):
        network = MultiTaskNetwork(BackboneSpec(name=backbone), spec)
    parts = {"total": network, **dict(network.named_children())}
    assert {name: sum(x.numel() for x in part.parameters()) for name, part in parts.items()} == case["counts"]


@pytest.mark.parametrize("name", [name for name in GOLDEN["released_checkpoints"] if name != "note"])
def test_each_released_key_list_imports_strictly(name):
    case = GOLDEN["released_checkpoints"][name]
    tensors = checkpoint(case["key_groups"], lambda key, shape: torch.full(shape, len(key) / 100))
    assert len(tensors) == case["n_keys"]
    found = imported(tensors)
    assert found.model.spec.image_size == tuple(case["image_size"])
    assert found.model.spec.tasks == tuple(BENCHMARKS[name.partition(".")[2]].tasks.values())
    assert found.metadata.method == name[:3].upper()
    assert all(x.std(correction=0) < 1e-6 < x.mean() for x in found.model.state_dict().values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("backbone.layers.2.blocks.4.mlp.fc1.bias"), "mlp.fc1.bias is missing"),
        (lambda x: x.pop("backbone.all_prompt_embeddings.edge.3"), "edge.3 is missing"),
        (lambda x: x.update({"backbone.norm.weight": torch.ones(768)}), "no part of that network"),
        (lambda x: x.update({"heads.semseg.last_conv.weight": torch.ones(13, 24, 1, 1)}), "fit neither benchmark"),
    ],
)
def test_an_import_is_strict(change, message):
    groups = GOLDEN["released_checkpoints"]["pgt_swin_t.nyud"]["key_groups"]
    change(tensors := checkpoint(groups, lambda _, shape: torch.zeros(shape)))
    with pytest.raises(ssl_models.UserError, match=message):
        imported(tensors)


def test_the_import_script_and_load_give_the_golden_outputs(tmp_path):
    case = GOLDEN["forward"]["tit"]
    torch.save({"model": checkpoint(case["key_groups"]), "epoch": 499, "iter_count": 7}, tmp_path / "checkpoint.pth")
    output = Forked("import_checkpoint", [tmp_path / "checkpoint.pth", "--output-dir", tmp_path / "tit"]).wait()
    assert "TIT for semseg, normals, edge, depth, at 256x288" in output.succeeded().output
    with torch.no_grad():
        depth = ssl_models.load(tmp_path / "tit")(torch.from_numpy(noise("input", [1, 3, 256, 288])).float(), "depth")
    assert_close(
        depth["depth"][:, :, case["rows"]][..., case["cols"]], TENSORS["forward.tit.depth"][:1], **tolerance(case)
    )
    assert not (tmp_path / "tit" / "backbone").exists()


def loss_of(task, output, label):
    return task_loss(task, output, unknown_as_nan(label), count_pixels(unknown_as_nan(label)).float())


@pytest.mark.parametrize("dataset", BENCHMARKS)
def test_losses_and_their_gradients(dataset):
    cases, total = GOLDEN["losses"][dataset], 0
    for name, task in BENCHMARKS[dataset].tasks.items():
        output, label, gradient = (TENSORS[cases[name]["tensors"][x]].clone() for x in ("pred", "label", "grad"))
        loss = loss_of(task, output.requires_grad_(), label)
        assert_close(loss, torch.tensor(cases[name]["value"]), **tolerance(GOLDEN["losses"]))
        assert_close(torch.autograd.grad(loss, output)[0], gradient, **tolerance(GOLDEN["losses"]))
        total += task.weight * loss.item()
    assert total == pytest.approx(cases["total"], rel=1e-5)


@pytest.mark.parametrize("case", GOLDEN["losses"]["degenerate"], ids=lambda case: case["label"] + case["tasks"][0])
def test_degenerate_labels_give_zero_with_a_gradient(case):
    known = BENCHMARKS["nyud"].tasks | BENCHMARKS["pascalcontext"].tasks
    for task, value in product(map(known.get, case["tasks"]), [255] if "255" in case["label"] else [0, 1]):
        output = torch.randn(2, task.outputs, 4, 4, requires_grad=True)
        loss = loss_of(task, output, torch.full((2, task.label_channels, 4, 4), float(value)))
        assert loss == case["required"]
        assert not torch.autograd.grad(loss, output)[0].any()


@pytest.mark.parametrize(("dataset", "name"), TASKS)
def test_metrics(dataset, name):
    task, case = BENCHMARKS[dataset].tasks[name], GOLDEN["metrics"][dataset][name]
    batches = [[TENSORS[case["tensors"][f"{kind}{at}"]].clone() for kind in ("pred", "label")] for at in (0, 1)]
    sums = sum(task_sums(task, output, unknown_as_nan(label)) for output, label in batches)
    wanted = {name: value for name, value in case["scores"].items() if name != "reference_loss"}
    assert task_scores(task, sums) == pytest.approx(wanted, rel=1e-5)
    assert torch.equal(batches[0][0], TENSORS[case["tensors"]["pred0"]])


def test_delta_m():
    case, tasks = GOLDEN["delta_m"], BENCHMARKS["nyud"].tasks
    both = (
        {f"{name}_{MAIN_METRIC[tasks[name].kind]}": x for name, x in case[side].items()}
        for side in ("multi_task", "single_task")
    )
    assert delta_m(*both) == pytest.approx(case["percent"], abs=case["atol"])


@pytest.mark.parametrize("case", GOLDEN["schedules"]["cases"], ids=lambda case: case["tensors"]["lr"])
def test_schedules(case):
    wanted, each = TENSORS[case["tensors"]["lr"]], 3 if case["scheduler"] == "cosine" else 1
    config = DenseOptimizerConfig(
        schedule=case["scheduler"], learning_rate=case["lr"], warmup_epochs=case.get("warmup_epochs", 0)
    )
    plan = Plan(batch_size=8, accumulation_steps=1, processes=1, steps_per_epoch=3, total_steps=each * len(wanted))
    rates = map(learning_rates(config, plan), range(plan.total_steps))
    found = torch.tensor([x["learning_rate"] for x in rates], dtype=torch.float64)
    assert_close(found, wanted.repeat_interleave(each), **tolerance(GOLDEN["schedules"]))


def test_pascal_edge_label():
    found = laplacian_edges(TENSORS["edge_label.label_map"].numpy()) / 255
    assert np.array_equal(found, TENSORS["edge_label.edge"].numpy())


@pytest.mark.parametrize("case", GOLDEN["transforms"]["cases"], ids=lambda case: str(case["scale"]))
def test_transforms(case):
    known = BENCHMARKS["nyud"].tasks | BENCHMARKS["pascalcontext"].tasks
    inputs = {name: TENSORS[key] for name, key in GOLDEN["transforms"]["tensors"].items()}
    image, tasks = Image.fromarray(inputs.pop("image").to(torch.uint8).numpy()), [known[name] for name in inputs]
    labels = [
        x.masked_fill((x == 0).all(2, keepdim=True) if name in ("normals", "depth") else x == 255, torch.nan)
        for name, x in inputs.items()
    ]
    spans = [
        CropSpan(source, int(source * case["scale"]), offset, min(size, int(source * case["scale"])))
        for source, offset, size in zip((image.height, image.width), case["crop_top_left"], case["size"], strict=True)
    ]
    reader = DenseReader(DenseImages(None, np.zeros(0), np.zeros(0), [], dict.fromkeys(tasks)), None, 64, None)
    reader.add_crop(Sample(image, torch.cat(labels, 2).numpy()), Crop(*spans, case["scale"], case["flip"]))
    view = DenseViews(tasks, ssl_models.Preprocessing(image_size=16), tuple(case["size"]))(reader.finish([0], [0], {}))
    for name, found in {"image": view.images, **view.labels}.items():
        assert_close(found[0].nan_to_num(255), TENSORS[case["outputs"][name]], **tolerance(GOLDEN["transforms"]))
