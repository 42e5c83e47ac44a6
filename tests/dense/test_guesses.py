"""The trivial scores beside a network's, and what they mean for its verdict."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.dense import TASKS, open_splits, write_dense

from ssl_models.core.preprocessing import Preprocessing
from ssl_models.dense.scores.guesses import fit_guesses
from ssl_models.dense.scores.monitor import DenseMonitor
from ssl_models.dense.scores.regression import fit_least_squares, fit_logistic
from ssl_models.dense.tasks import parse_tasks

PHOTOS = Preprocessing(image_size=32)


def as_image(pixels):
    return torch.tensor(pixels, dtype=torch.float32).T[None, :, None]


@pytest.mark.parametrize("values", [[7], [2, 9], [0, 3, 5]])
def test_the_logistic_regression_finds_classes_that_follow_from_the_channels(values):
    inputs = np.random.default_rng(0).normal(size=(2000, 3))
    classes = np.take(values, inputs[:, : len(values)].argmax(1))
    present, regression = fit_logistic(inputs, classes)
    predicted = np.take(present, regression(as_image(inputs)).argmax(1).flatten())
    assert (predicted == classes).mean() > 0.98


def test_least_squares_gives_the_line_and_without_inputs_the_mean():
    inputs = np.array([[0.0], [1], [2]])
    targets = 3 * inputs + 1
    np.testing.assert_allclose(np.append(*fit_least_squares(inputs, targets)), [3, 1])
    np.testing.assert_allclose(np.append(*fit_least_squares(0 * inputs, targets)), [0, 4])


def test_the_guesses_see_the_inputs_that_a_network_sees(tmp_path):
    """The labels follow from the colours: the class is the strongest one, and the depth 0.5 plus green over 100."""
    guesses = fit_guesses(open_splits(write_dense(tmp_path, 10), TASKS)[""], PHOTOS, 64)
    colours = np.array([[150, 100, 100], [100, 150, 100], [100, 100, 150]])
    inputs = as_image((colours / 255 - PHOTOS.mean) / PHOTOS.std)
    assert guesses["regression"]["rooms"](inputs).argmax(1).flatten().tolist() == [0, 1, 2]
    assert guesses["regression"]["depth"](inputs).flatten().tolist() == pytest.approx([1.5, 2, 1.5], abs=0.1)
    assert [len(fit.bias) for fit in guesses["constant"].values()] == [3, 1, 3, 1]
    assert not any(np.any(fit.weight) for fit in guesses["constant"].values())


@pytest.mark.parametrize(
    ("name", "first", "last", "guesses", "words"),
    [
        ("water_mIoU", 30, 86, (30, 85.7), "learning."),
        ("water_mIoU", 30, 80, (30, 85.7), "stalled. No better than a per-pixel regression: water mIoU."),
        ("water_mIoU", 10, 30.3, (30, 85.7), "stalled. No better than a constant guess: water mIoU."),
        ("water_mIoU", 90, 80, (30, 85.7), "worse."),
        ("water_mIoU", 85.7, 60, (30, 85.7), "worse."),
        ("water_mIoU", 30, 20, (30, 85.7), "stalled. No better than a constant guess: water mIoU."),
        ("depth_RMSE", 9, 2, (4, 3), "learning."),
        ("depth_RMSE", 9, 3.5, (4, 3), "stalled. No better than a per-pixel regression: depth RMSE."),
        ("depth_RMSE", 9, 3.99, (4, 4), "stalled. No better than a constant guess: depth RMSE."),
    ],
)
def test_a_network_that_does_not_beat_both_guesses_is_not_learning(name, first, last, guesses, words):
    monitor = SimpleNamespace(_tasks=parse_tasks(["water:classes=2", "depth"]))
    names = [name.replace("_", f"_{guess}_") for guess in ("constant", "regression")]
    others = {f"{name}_error": 0.1, "overall": 1, **dict(zip(names, guesses, strict=True))}
    verdict = DenseMonitor.judge(monitor, {name: first, **others}, {name: last, **others})
    assert verdict.sentence.startswith(f"Verdict: {words}")
