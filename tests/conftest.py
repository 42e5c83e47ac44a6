import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from stub_gpu.build import why_unsupported
from support import recorded_jobs
from support.dense import write_dense
from support.files import write_images
from support.gpu import call_on_stub, has_gpu
from support.methods import FIRST_IS_QUICK, METHODS, Trainer, unseen_beside
from support.videos import clips, write_store

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, and the launchers that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--require-stub", action="store_true", help="fail, and do not skip, where the stub GPU cannot run")


def method_of(item):
    found = getattr(getattr(item, "callspec", None), "params", {}).get("train")
    return found if found in METHODS else None


def applies(item):
    excluded = item.get_closest_marker("not_for")
    if excluded and method_of(item).name in excluded.args:
        return False
    if item.get_closest_marker("pretraining"):
        return method_of(item).pretrains
    return not item.get_closest_marker("on_images") or method_of(item).takes_images


def can_run(item):
    """What fails this is deselected, so that a skip always means that something is missing on this machine."""
    gpu = item.get_closest_marker("gpu")
    if gpu and "real" in gpu.kwargs and not has_gpu():
        return False
    return item.config.getoption("--slow") or not item.get_closest_marker("slow")


def pytest_collection_modifyitems(config, items):
    """The longest come first, so that parallel workers end together."""
    items[:] = filter(applies, items)
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = sorted(filter(can_run, items), key=lambda item: "inductor" not in item.name)


def pytest_runtest_setup(item):
    gpu = None if has_gpu() else item.get_closest_marker("gpu")
    if (gpu or item.get_closest_marker("stub")) and (reason := why_unsupported()):
        (pytest.fail if item.config.getoption("--require-stub") else pytest.skip)(reason)
    if item.get_closest_marker("real_data") and not os.environ.get("SSL_MODELS_TEST_DATA"):
        pytest.skip("needs real images: set SSL_MODELS_TEST_DATA (see docs/contributing.md)")


def pytest_pyfunc_call(pyfuncitem):
    """A test that makes CUDA tensors itself moves to a process with the stub. It takes parameters, but no fixtures."""
    gpu = None if has_gpu() else pyfuncitem.get_closest_marker("gpu")
    if gpu and gpu.kwargs.get("in_process"):
        parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
        call_on_stub(pyfuncitem.function, **parameters).succeeded()
        return True
    return None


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


@pytest.fixture
def recorded(tmp_path):
    """A copy of the folders that ae64c93 wrote, beside the data that they were made from."""
    folder = shutil.copytree(recorded_jobs.RECORDED, tmp_path / "recorded")
    recorded_jobs.write_data(folder)
    return folder


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """64 images in two classes."""
    folder = write_images(tmp_path_factory.mktemp("images"), 64)
    write_images(unseen_beside(folder), 20, first_seed=1000)
    return folder


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """64 images with labels for four tasks."""
    folder = write_dense(tmp_path_factory.mktemp("dense"), 64)
    write_dense(unseen_beside(folder), 20, first_seed=1000)
    return folder


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """The features of 64 videos, in 16 groups."""
    return write_store(tmp_path_factory.mktemp("store"), clips(64))


@pytest.fixture(scope="session", params=FIRST_IS_QUICK)
def train(request):
    method = request.param
    return Trainer(method, request.getfixturevalue(method.data_fixture))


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


@pytest.fixture(scope="session")
def train_dense(dense):
    """The multi-decoder's `Trainer`."""
    return Trainer(next(method for method in METHODS if method.variant == "multi_decoder"), dense)


@pytest.fixture(scope="session")
def dense_run(train_dense, tmp_path_factory):
    """The folder of a multi-decoder that has learned a little, with 4 other images to score on. Do not change it."""
    folder, held = tmp_path_factory.mktemp("dense_run"), write_dense(tmp_path_factory.mktemp("held"), 4, first_seed=100)
    train_dense(folder, f"--eval-data {held} --max-steps 24 --learning-rate 0.02 --eval-every-epochs 1").succeeded()
    return folder


@pytest.fixture(scope="session")
def train_tca(store):
    return Trainer(next(method for method in METHODS if method.variant == "transformer"), store)


@pytest.fixture(scope="session")
def tca_run(train_tca, tmp_path_factory):
    """The folder of a short TCA run. Do not change it."""
    folder = tmp_path_factory.mktemp("tca_run")
    train_tca(folder, "--learning-rate 3e-3 --eval-samples 64").succeeded()
    return folder
