import pytest
from support.classes import TUNING, write_tinted
from support.processes import Forked


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Splits of 60 and 24 images, in three classes that any features tell apart."""
    folder = tmp_path_factory.mktemp("colours")
    write_tinted(folder / "train", 20)
    write_tinted(folder / "test", 8, first_seed=1000)
    return folder


@pytest.fixture(scope="session")
def classify(twins_run, colours):
    """Runs train_classifier.py from a tiny trained backbone. Later flags win."""

    def run(output, extra="", **options):
        flags = ["--weights", twins_run, "--data", colours, "--output-dir", output, "--num-workers", 0]
        return Forked("train_classifier", [*flags, *extra.split()], **options).wait()

    return run


@pytest.fixture(scope="session")
def classifier_run(classify, tmp_path_factory):
    """The folder of a run of three epochs, which kept a checkpoint of every step. Do not change it."""
    folder = tmp_path_factory.mktemp("classifier")
    classify(folder, TUNING + " --save-every-steps 1 --keep-last 99").succeeded()
    return folder
