"""Values computed with the programs of Zbontar et al. and of Younis and Bertè."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.golden import golden_weight
from support.processes import ROOT, in_processes
from torch import nn
from torch.testing import assert_close

import ssl_models
from ssl_models.backbones.building import create_backbone
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.core.distributed import all_sum
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.loading.batches import BatchPacker
from ssl_models.data.splits.identities import IdentityPairs
from ssl_models.data.views.centre_view import CentreView
from ssl_models.evaluation.retrieval import Labelled, score_retrieval
from ssl_models.methods.barlow_twins.config import BarlowTwinsModelConfig, TwinsConfig, TwinsOptimizerConfig
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.methods.barlow_twins.views import TwinViews
from ssl_models.nn.batch_norm import share_batch_norm
from ssl_models.training.optimization.optimizers import build_optimizer
from ssl_models.training.optimization.schedules import cosine_from_zero
from ssl_models.training.plan import Plan

CASES = json.loads((ROOT / "tests/golden" / "barlow_twins.json").read_text())
TENSORS = load_file(ROOT / "tests/golden" / "barlow_twins.safetensors")
ON_ONE_AND_TWO = pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.distributed)])


def check(found, case, name, rows=slice(None)):
    wanted = TENSORS[f"{case}.{name}"]
    assert_close(found.double(), (wanted[rows] if wanted.ndim else wanted).double(), **CASES[case]["tolerance"])


def own_rows(count, rank, processes):
    return slice(rank * count // processes, (rank + 1) * count // processes)


def shared(model, processes):
    if processes > 1:
        share_batch_norm(model, processes)
    return model


def check_loss(rank, processes, case, padding):
    """Columns of zeros make the embedding wider than the batch, and each adds exactly 1 to the loss."""
    rows = own_rows(16, rank, processes)
    config = BarlowTwinsModelConfig(
        projector_widths=(12 + padding,), off_diagonal_weight=CASES[case]["settings"]["lambd"]
    )
    model = shared(BarlowTwins(nn.Identity(), 1, config), processes)
    model.projector = nn.ZeroPad1d((0, padding))
    twins = [TENSORS[f"{case}.{name}"][rows].clone().requires_grad_() for name in ("z1", "z2")]
    loss = model(torch.cat(twins))["loss"]
    loss.backward()
    check(loss - padding, case, "loss")
    for name, twin in zip(("grad_z1", "grad_z2"), twins, strict=True):
        check(twin.grad / processes, case, name, rows)  # As DDP's average does.
    check(model.bn.running_mean[:12], case, "running_mean")
    check(model.bn.running_var[:12], case, "running_var")

    alone = ssl_models.barlow_twins_loss(*map(model.projector, twins), config.off_diagonal_weight)["loss"]
    check(alone - padding, case, "loss")
    check(torch.autograd.grad(alone, twins[0])[0] / processes, case, "grad_z1", rows)


@ON_ONE_AND_TWO
@pytest.mark.parametrize("padding", [0, 8], ids=["direct", "gram"])
@pytest.mark.parametrize("case", ["loss", "loss_large_lambda"])
def test_loss_gradients_and_statistics(case, padding, processes):
    in_processes(processes, check_loss, case, padding)


def check_projector(rank, processes, case):
    settings, rows = CASES[case]["settings"], own_rows(8, rank, processes)
    z = np.random.default_rng(settings["input_seed"]).standard_normal(settings["input_shape"])
    twins = [torch.from_numpy(x).float()[rows] for x in (z[0], z[0] + 0.5 * z[1])]
    config = BarlowTwinsModelConfig(projector_widths=(16, 24, 12), off_diagonal_weight=settings["lambd"])
    model = shared(BarlowTwins(nn.Flatten(), twins[0][0].numel(), config), processes)
    shift = case == "projector_face"  # That program's projector starts with a layer that flattens.
    for name, tensor in model.projector.state_dict().items():
        layer, kind = name.split(".")
        if tensor.is_floating_point():
            tensor.copy_(golden_weight(f"projector.{int(layer) + shift}.{kind}", tensor.shape))
    check(model.eval().projector(twins[0].flatten(1)), case, "embedding", rows)
    loss = model.train()(torch.cat(twins))["loss"]
    loss.backward()
    check(loss, case, "loss")
    check(all_sum(model.projector[1].weight.grad) / processes, case, "grad")


@ON_ONE_AND_TWO
@pytest.mark.parametrize("case", ["projector_face", "projector_original"])
def test_projector(case, processes):
    in_processes(processes, check_projector, case)


def test_the_vggface2_form():
    settings = CASES["vggface2_backbone"]["settings"]
    backbone = create_backbone(BackboneSpec(name="vggface2_resnet50")).eval()
    for name, tensor in backbone.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(golden_weight(f"backbone.{name}", tensor.shape))
    image = torch.from_numpy(np.random.default_rng(settings["input_seed"]).standard_normal(settings["input_shape"]))
    check(backbone(image.float())[0, ::7], "vggface2_backbone", "features")
    assert backbone(torch.zeros(1, 3, 224, 224)).shape == (1, 2048)


@pytest.mark.parametrize("case", ["lars", "lars_large_decay", "lars_no_decay"])
def test_lars(case):
    settings = CASES[case]["settings"]
    names = ("conv", "matrix", "zero_matrix", "zero_grad_first", "vector")
    model = nn.ParameterDict({name: TENSORS[f"{case}.{name}_start"].clone() for name in names})
    config = TwinsOptimizerConfig(
        weight_decay=settings["weight_decay"], momentum=settings["momentum"], lars_trust=settings["eta"]
    )
    optimizer = build_optimizer(model, config)
    for step in range(3):
        rates = {"learning_rate": settings["lr_weights"][step], "bias_learning_rate": settings["lr_biases"][step]}
        for group in optimizer.param_groups:
            group["lr"] = rates[group["rate"]]
        for name in names:
            model[name].grad = TENSORS[f"{case}.{name}_grads"][step].clone()
        optimizer.step()
        for name in names:
            check(model[name].data, case, f"{name}_after", step)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("case", ["schedule", "schedule_short_run"])
def test_schedule(case, processes):
    settings = CASES[case]["settings"]
    sizes = {name: settings[name] for name in ("batch_size", "steps_per_epoch")}
    plan = Plan(
        **sizes, accumulation_steps=1, processes=processes, total_steps=settings["epochs"] * sizes["steps_per_epoch"]
    )
    config = TwinsOptimizerConfig(
        base_learning_rate=settings["learning_rate_weights"],
        bias_learning_rate=settings["learning_rate_biases"],
        warmup_epochs=settings["warmup_epochs"],
        cuts_long_warmup=False,  # The authors' program lets a warm-up fill a short run.
    )
    rates = map(cosine_from_zero(config, plan), range(plan.total_steps))
    check(torch.tensor([[x["learning_rate"], x["bias_learning_rate"]] for x in rates], dtype=torch.float64), case, "lr")


@pytest.mark.parametrize(("theirs", "ours"), [("standard", "one_per_identity"), ("new_sampler", "disjoint")])
def test_pairs_per_epoch(theirs, ours):
    images = CASES["pairs_per_epoch"]["settings"]["images"]
    labels = np.repeat(np.arange(len(images)), list(images.values()))
    counts = Counter(labels[IdentityPairs(labels, ours).draw(seed=0, epoch=0)[:, 0]].tolist())
    assert {name: counts[at] for at, name in enumerate(images)} == CASES["pairs_per_epoch"]["expected"][theirs]


def test_face_preprocessing_in_training_and_in_evaluation():
    packer, pixels = BatchPacker(32), Preprocessing.named("masked_faces", 16)
    for _ in range(2):
        packer.add(Image.fromarray(TENSORS["face_transform.image"].permute(1, 2, 0).numpy()))
    batch = packer.finish([1, 2])
    twins = TwinViews(TwinsConfig(pairs="disjoint", image_size=16, augment=False), pixels).twins(batch)
    for view in (*twins, *CentreView(pixels)(batch)):
        check(view, "face_transform", "output")


def test_nearest_neighbour_identification():
    gallery = Labelled(TENSORS["knn.gallery"], TENSORS["knn.gallery_labels"])

    def top1(labels, metric):
        return score_retrieval(Labelled(TENSORS["knn.probes"], TENSORS[labels]), gallery, metric)["identity_top1"]

    assert top1("knn.predictions", "euclidean") == 100 > top1("knn.predictions", "cosine")
    assert top1("knn.probe_labels", "euclidean") == 100 * CASES["knn"]["expected"]["accuracy"]
