"""Values computed with the program of TCA's authors."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.golden import golden_weight
from support.processes import ROOT, Forked
from torch.testing import assert_close

import ssl_models
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.methods.tca.config import TcaOptimizerConfig
from ssl_models.methods.tca.encoders import create_encoder
from ssl_models.methods.tca.importing import READERS, with_our_names
from ssl_models.methods.tca.loss import ContrastiveLoss
from ssl_models.methods.tca.model import Tca
from ssl_models.methods.tca.spec import EncoderSpec
from ssl_models.training.optimization.optimizers import build_optimizer
from ssl_models.training.optimization.schedules import epoch_cosine
from ssl_models.training.plan import Plan
from ssl_models.video.extraction.decoding import FrameSampler
from ssl_models.video.extraction.frame_features import pool
from ssl_models.video.extraction.whitening import fit, read_whitening
from ssl_models.video.features.packing import pack_padded
from ssl_models.video.features.videos import VideosInMemory
from ssl_models.video.retrieval import similarity
from ssl_models.video.retrieval.embedding import EmbeddedVideos, VideoEmbedder
from ssl_models.video.retrieval.protocols import open_protocol
from ssl_models.video.retrieval.scoring import score
from ssl_models.weights.files import with_prefix
from ssl_models.weights.importing import recognise

FOLDER = ROOT / "tests/golden"
CASES, TENSORS = json.loads((FOLDER / "tca.json").read_text())["cases"], load_file(FOLDER / "tca.safetensors")


def opened(name):
    case = CASES[name]
    tolerance = {kind: case["tolerance"][kind] for kind in ("rtol", "atol")}
    return case["settings"], with_prefix(TENSORS, f"{name}."), tolerance


def weights(name):
    return {key: golden_weight(key, shape) for key, shape in CASES[name]["weights"].items() if isinstance(shape, list)}


def loss_of(settings):
    return ContrastiveLoss(
        name=f"circle_{settings['form']}", **{x: settings[x] for x in ("temperature", "margin", "gamma")}
    )


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("circle")])
def test_circle_loss(name):
    settings, tensors, tolerance = opened(name)
    cosines = tensors["cosines"].double().requires_grad_()
    loss = loss_of(settings)(cosines, torch.arange(6) == 0)
    assert_close([loss, *torch.autograd.grad(loss, cosines)], [tensors["loss"], tensors["grad"]], **tolerance)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "encoder" in case["settings"]])
def test_each_encoder_is_imported_by_its_keys_and_gives_the_authors_outputs(name):
    settings, tensors, tolerance = opened(name)
    encoder = recognise(weights(name), READERS, Path("model.pth"))[1].model["encoder"].eval()
    if settings.get("normalize_input") is False:
        object.__setattr__(encoder.spec, "normalize_input", False)
    frames = tensors["x"].mT
    assert_close(encoder(frames, tensors["lengths"]), tensors["video"], **tolerance)
    wanted = tensors["frames"] if "frames" in tensors else tensors["residuals"].flatten(0, 1)
    assert_close(torch.cat(encoder.encode_frames(frames, tensors["lengths"])), wanted, **tolerance)


def test_the_import_script_and_load(tmp_path):
    _, tensors, tolerance = opened("tca_wide_mlp")
    torch.save(weights("tca_wide_mlp"), tmp_path / "model_100.pth")
    Forked("import_checkpoint", [tmp_path / "model_100.pth", "--output-dir", tmp_path / "out"]).wait().succeeded()
    assert_close(ssl_models.load(tmp_path / "out")(tensors["x"].mT, tensors["lengths"]), tensors["video"], **tolerance)


@pytest.mark.parametrize("name", ["moco", "moco_reference"])
def test_two_training_steps(name):
    settings, tensors, tolerance = opened(name)
    spec = EncoderSpec(encoder="transformer", frame_width=16, layers=1, heads=8, feedforward_width=2048)
    model, yes = Tca(create_encoder(spec), loss_of(settings), 12, settings["moco_m"]), torch.tensor(True)
    for encoder, prefix in ((model.encoder, "encoder_q."), (model.key_encoder, "encoder_k.")):
        encoder.load_state_dict(with_our_names(with_prefix(weights(name), prefix)))
    model.bank.copy_(tensors["queue_0"].T)
    optimizer = build_optimizer(model, TcaOptimizerConfig(weight_decay=settings["weight_decay"]))
    optimizer.param_groups[0]["lr"] = settings["lr"]
    for step in (1, 2):  # After one step of six keys, the pointer is at 6.
        anchors, positives, negatives = (
            pack_padded(tensors[f"{frames}_{step}"].flatten(0, -3).mT, tensors[f"{lengths}_lengths_{step}"].flatten())
            for frames, lengths in (("anchor",) * 2, ("positive",) * 2, ("negatives", "negative"))
        )
        model.follow(yes)
        logits = model.cosines(model.encoder.videos(anchors), model.encode_keys(positives)) / settings["temperature"]
        loss = model(anchors, positives, torch.zeros(3), torch.arange(3) == 0)["loss"]
        loss.backward()
        gradient = tensors[f"grad_norm1_{step}"]
        assert_close(
            model.encoder.layers[0].norm1.weight.grad, gradient, rtol=0, atol=1e-3 * gradient.abs().max().item()
        )
        optimizer.step()
        optimizer.zero_grad()
        model.remember(model.encode_keys(negatives)[None], torch.ones(1, 6), step, yes)
        assert_close(
            [logits, loss, model.bank.T], [tensors[f"{x}_{step}"] for x in ("logits", "loss", "queue")], **tolerance
        )


@pytest.mark.parametrize("pooling", ["imac", "l3_irmac"])
def test_pooling(pooling):
    _, tensors, tolerance = opened("pooling")
    assert_close(pool([tensors[f"map_{stage}"] for stage in (1, 2, 3, 4)], pooling), tensors[pooling], **tolerance)


@pytest.mark.parametrize("name", ["pca", "pca_few_rows"])
def test_whitening(name, tmp_path):
    settings, tensors, tolerance = opened(name)
    fitted = fit(tensors["fit"].split(4), settings["components"])
    found = [fitted.variances, fitted.mean[:, None], fitted(tensors["x"]) @ fitted(tensors["x"]).T]
    assert_close(found, [tensors[x] for x in ("lams", "mu", "gram")], **tolerance)
    np.savez(tmp_path / "pca.npz", **{x: tensors[x] for x in ("U", "lams", "mu")}, Utmu=tensors["U"].T @ tensors["mu"])
    assert_close(read_whitening(tmp_path / "pca.npz")(tensors["x"]), tensors["y"], **tolerance)


@pytest.mark.parametrize("block", [2, 3, 2048])
@pytest.mark.parametrize("kind", ["cosine", "chamfer", "symmetric_chamfer"])
def test_similarities(kind, block, monkeypatch):
    monkeypatch.setattr(similarity, "BLOCK", block)
    settings, tensors, tolerance = opened("similarity")
    sides = (
        EmbeddedVideos(None, tensors[f"{x}_videos"], tensors[f"{x}_frames"], torch.tensor(settings[f"{x}_lengths"]))
        for x in ("query", "database")
    )
    assert_close(similarity.similarities(*sides, kind), tensors[kind], **tolerance)


@pytest.mark.parametrize("case", CASES["frame_indices"]["expected"], ids=lambda case: str(case["fps"]))
@pytest.mark.parametrize("is_timed", [True, False])
def test_the_frames_that_are_kept(case, is_timed):
    """Times are in milliseconds, as in many files. The repeat of the last frame is tested with extraction."""
    keeper, numbers = FrameSampler(case["fps"]), range(case["decoded_frames"])
    assert [x for x in numbers if keeper(round(x / case["fps"], 3) if is_timed else None)[1]] == case["kept"][:-1]


def test_schedule():
    _, tensors, tolerance = opened("schedule")
    plan = Plan(batch_size=2, accumulation_steps=1, processes=1, steps_per_epoch=2, total_steps=202)
    rates = [x["learning_rate"] for x in map(epoch_cosine(TcaOptimizerConfig(learning_rate=1e-5), plan), range(202))]
    assert_close(torch.tensor(rates, dtype=torch.float64), tensors["lr"].repeat_interleave(2), **tolerance)


def as_sets(value):
    if isinstance(value, dict):
        return {int(key) if key.isdecimal() else key: as_sets(x) for key, x in value.items()}
    return set(value) if isinstance(value, list) and all(isinstance(x, int | str) for x in value) else value


class GivenScores(VideoEmbedder):
    """Its queries' vectors and its database's have the golden scores as their products."""

    def batches(self, videos, indices, broken):
        names = [videos.ids[index] for index in indices]
        is_query, case, scores = set(names) <= set(self.encoder["rows"]), self.encoder, self.encoder["scores"]
        if is_query:
            vectors = torch.eye(len(scores) + 1)[[case["rows"].index(name) for name in names]]
        else:
            vectors = scores.T[[case["columns"].index(name) for name in names]].float() / 100
            vectors = torch.cat([vectors, (1 - vectors.square().sum(1, keepdim=True)).sqrt()], 1)
        yield EmbeddedVideos(indices, vectors, vectors, torch.ones(len(names)))


@pytest.mark.parametrize("name", ["fivr", "cc_web_video", "evve", "vcdb"])
def test_each_benchmarks_map_from_its_pickle(name, tmp_path):
    case, kept = CASES[name], ("queries", "video_pairs")
    annotation = {key: x if key in kept else as_sets(x) for key, x in case["annotation"].items()}
    for key in {"ground_truth", "excluded"} & set(annotation):
        annotation[key] = list(map(as_sets, annotation[key]))
    (tmp_path / "a.pickle").write_bytes(pickle.dumps(annotation, protocol=2))
    videos = VideosInMemory("made", dict.fromkeys(case["rows"] + case["columns"], torch.ones(1, 1)))
    protocol = open_protocol(str(tmp_path / "a.pickle"), videos, "--pairs")
    scores = score(protocol, GivenScores({**case, "scores": TENSORS[f"{name}.scores"]}, None), "cosine", BrokenFiles(0))
    assert scores["absent"] == len(case["missing"])
    for key, wanted in case["expected"].items():
        if key != "mAP_reference":
            assert scores["mAP" if key in ("overall", "mAP") else f"{key}_mAP"] == pytest.approx(100 * wanted, abs=1e-7)
