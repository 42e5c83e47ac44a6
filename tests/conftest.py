import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support.files import write_images
from support.methods import METHODS
from support.processes import Forked, Launched

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def pytest_collection_modifyitems(items):
    """The longest first, so that parallel workers end together."""
    items.sort(key=lambda item: "inductor" not in item.name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes on a CPU: add --slow")
    repeats = item.get_closest_marker("slow_repeat") and item.callspec.params["train"] != METHODS[0]
    if repeats and not item.config.getoption("--slow"):
        pytest.skip("a long test of shared code, which has run on the first method: add --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_data") and not os.environ.get("SSL_MODELS_TEST_DATA"):
        pytest.skip("needs real images: set SSL_MODELS_TEST_DATA (see docs/development.md)")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """No test reads the user's accelerate config, fills their caches, uses the network or requeues their job."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HOME", "XDG_CACHE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.delenv("HF_HUB_CACHE", raising=False)
        for name in [name for name in os.environ if name.startswith(("SLURM_", "ACCELERATE_"))]:
            patch.delenv(name)
        yield


@pytest.fixture
def real_data():
    return Path(os.environ["SSL_MODELS_TEST_DATA"])


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """64 images in two classes."""
    return write_images(tmp_path_factory.mktemp("images"), 64)


class Trainer:
    """One method's script at its tiny size: 12 steps of 8 images, each logged. Later flags win."""

    def __init__(self, method, data):
        self.method, self.data = method, data

    def flags(self, output, extra=""):
        usual = (
            "--batch-size 8 --max-steps 12 --log-every-steps 1 --num-workers 0 --warmup-epochs 0.5 --eval-samples 16"
        )
        return [*f"{self.method.tiny} {usual}".split(), "--data", self.data, "--output-dir", output, *extra.split()]

    def start(self, output, extra="", **options):
        return Forked(self.method.script, self.flags(output, extra), **options)

    def __call__(self, output, extra="", **options):
        return self.start(output, extra, **options).wait()

    def launch(self, output, extra="", **options):
        return Launched(self.method.script, self.flags(output, extra), **options)


@pytest.fixture(scope="session", params=METHODS, ids=lambda method: method.script)
def train(request, images):
    return Trainer(request.param, images)


@pytest.fixture(scope="session")
def unbroken(train, tmp_path_factory):
    """The folder of a run with the usual flags, which kept a checkpoint of every step. Do not change it."""
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, "--save-every-steps 1 --keep-last 99").succeeded()
    return folder


@pytest.fixture(scope="session")
def twins_run(images, tmp_path_factory):
    """The folder of a short Barlow Twins run, to score and use. Do not change it."""
    folder = tmp_path_factory.mktemp("twins")
    method = next(method for method in METHODS if method.script == "pretrain_barlow_twins")
    Trainer(method, images)(folder).succeeded()
    return folder


@pytest.fixture(scope="session")
def resnet_run(images, tmp_path_factory):
    """The folder of a short CLoVE run of a stock ResNet-18. Do not change it."""
    folder = tmp_path_factory.mktemp("resnet")
    flags = "--backbone resnet18 --image-size 64 --output-stride 32 --max-steps 4 --eval-samples 4 --knn-bank-size 4"
    Trainer(METHODS[0], images)(folder, f"{flags} --base-learning-rate 30").succeeded()
    return folder
