"""A module and a `datasets.Dataset` of the caller's own, in train, embed and evaluate."""

import os
import signal
from copy import deepcopy

import datasets
import pytest
import torch
from safetensors.torch import load_file
from support.files import assert_same_run, picture
from support.processes import call_apart
from torch import nn
from torch.testing import assert_close

import ssl_models
from ssl_models.training.run import Run

SHORT = {"image_size": 32, "batch_size": 8, "max_steps": 4, "num_workers": 0, "log_every_steps": 1}
SHORT |= {"cpu": True, "mixed_precision": "no"}


def network(*more):
    """It gives a map."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, padding=1), *more)


def table(count, first_seed=0):
    columns = {"image": [picture(first_seed + row, 32, 32) for row in range(count)], "label": [0, 1] * (count // 2)}
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def splits():
    return datasets.DatasetDict(train=table(32), test=table(8, 100))


def _train_stop_and_resume(folder):
    unbroken = network()
    settings = {**SHORT, "projector_width": 16, "local_crops": 0, "data": splits()}
    result = ssl_models.train("clove", backbone=unbroken, output_dir=folder / "unbroken", **settings)
    assert result.weights_step == 4
    assert not torch.equal(unbroken[0].weight, network()[0].weight)
    assert_close(load_file(folder / "unbroken" / "backbone" / "model.safetensors"), dict(unbroken.state_dict()))

    step = Run.optimizer_step

    def interrupting(run, **rates):
        if run.step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return step(run, **rates)

    Run.optimizer_step = interrupting
    resumed = network()
    with pytest.raises(KeyboardInterrupt):
        ssl_models.train("clove", backbone=resumed, output_dir=folder / "resumed", **settings)
    ssl_models.train("clove", backbone=resumed, output_dir=folder / "resumed", **settings)
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_module_is_trained_in_place_and_resumes(tmp_path):
    assert "Resuming at step 2" in call_apart(_train_stop_and_resume, tmp_path).succeeded().output
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    with pytest.raises(ssl_models.UserError, match="load_state_dict"):
        ssl_models.load(tmp_path / "resumed")


@pytest.mark.parametrize(
    ("method", "settings"),
    [("simclr", {"projector_width": 16}), ("distill", {"teacher": network(nn.ReLU())}), ("classifier", {})],
)
def test_trained_weights_in_a_module_are_adapted_and_it_keeps_its_own_layers(method, settings, tmp_path):
    module = network(nn.AdaptiveAvgPool2d(1), nn.Flatten()) if method == "simclr" else network()
    ssl_models.train(method, weights=module, data=splits(), output_dir=tmp_path, **SHORT, **settings)
    trained = load_file(tmp_path / "checkpoints" / "step-4" / "model.safetensors")
    assert not torch.equal(trained["backbone.own_module.0.weight"], network()[0].weight)
    assert_close(dict(module.state_dict()), load_file(tmp_path / "backbone" / "model.safetensors"))
    assert module[1].running_var.tolist() == [1] * 8
    assert module.training
    assert all(weight.requires_grad for weight in module.parameters())


def test_a_module_embeds_and_is_scored_as_it_is():
    module = network()
    data = table(8).shuffle(seed=0)
    names, embeddings = ssl_models.embed(module, data, image_size=32)
    preprocess = ssl_models.Preprocessing(image_size=32)
    pixels = torch.stack([row["image"] for row in data.with_format("torch")]) / 255
    images = (pixels - torch.tensor(preprocess.mean)[:, None, None]) / torch.tensor(preprocess.std)[:, None, None]
    assert names[1] == "dataset:data, row 1"
    assert_close(embeddings, deepcopy(module).eval()(images).mean((2, 3)).detach(), atol=1e-4, rtol=0)
    compared = ssl_models.evaluate([module, deepcopy(module)], table(32), eval_data=table(8, 100), image_size=32)
    assert [entry["images"] for entry in compared["networks"]] == [8, 8]


def test_an_iterable_dataset_is_streamed(tmp_path):
    settings = {"backbone": "test_resnet", "data": table(32).to_iterable_dataset(2), "output_dir": tmp_path, **SHORT}
    with pytest.raises(ssl_models.UserError, match="streaming=True"):
        ssl_models.train("simclr", **settings)
    assert ssl_models.train("simclr", streaming=True, **settings).scores["last"]["images"] == 32


class ByLevel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, images):
        return {"last": self.layers(images)}


def test_a_module_whose_output_is_no_tensor_gets_the_remedy(tmp_path):
    with pytest.raises(ssl_models.UserError, match=r"ByLevel returns a dict.*Wrap it in a module"):
        ssl_models.train("simclr", backbone=ByLevel(), data=splits(), output_dir=tmp_path, **SHORT)
