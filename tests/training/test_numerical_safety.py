import json
import signal

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from support.files import checkpoint_steps, metrics, stored_state
from torch.testing import assert_close

from ssl_models.core.settings.training import RunConfig
from ssl_models.training.updates import updater

FP16 = {"ACCELERATE_MIXED_PRECISION": "fp16"}


def assert_all_finite(run):
    for file in run.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(file).values()), file


@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (1, ""),
        pytest.param(2, "", marks=pytest.mark.distributed),
        pytest.param(2, "--gradient-compression powersgd", marks=[pytest.mark.distributed, pytest.mark.slow]),
    ],
)
def test_a_nonfinite_step_changes_no_weight_statistic_or_teacher(train, tmp_path, processes, flags):
    flags += " --max-steps 4 --save-every-steps 1 --keep-last 9 --gradient-accumulation-steps 2"
    train(tmp_path, flags, processes=processes, poison=[3]).succeeded()
    assert_close(stored_state(tmp_path, 3), stored_state(tmp_path, 2), rtol=0, atol=0)
    with pytest.raises(AssertionError):
        assert_close(stored_state(tmp_path, 4), stored_state(tmp_path, 3))
    assert (metrics(tmp_path, "skipped_steps"), list(metrics(tmp_path, "loss"))) == ({3: 1}, [1, 2, 4])


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, value):
        return {"loss": self.weight * value}


def test_a_step_is_skipped_where_the_optimizer_ignores_found_inf(monkeypatch):
    assert not updater.skips_on_device(torch.device("mps"))
    monkeypatch.setattr(updater, "skips_on_device", lambda _: False)
    model = Scaling()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "rate": "learning_rate", "rate_share": 1}])
    optimizer.register_step_pre_hook(lambda own, *_: delattr(own, "found_inf"))
    stepping = updater.Updater(Accelerator(cpu=True), model, optimizer, RunConfig(), 1)
    for value, weight in ((torch.nan, 1), (0.25, 0.75)):
        stepping.backward(value)
        stepping.step({"learning_rate": 1})
        assert model.weight == weight


def test_many_in_a_row_stop_the_run_and_name_the_step(train, tmp_path):
    train(tmp_path, "--max-nonfinite-steps 3", poison=[2, 4, 5, 6]).refused("Stopped at step 6", "since step 4")
    assert not (tmp_path / "model.safetensors").exists()


def test_a_streak_between_two_log_lines_is_noticed(train, tmp_path):
    train(tmp_path, "--max-nonfinite-steps 3 --log-every-steps 10", poison=[4, 5, 6]).refused("3 step(s) in a row")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lars", "sgd"])
@pytest.mark.pretraining
def test_a_huge_rate_leaves_only_finite_files(train, tmp_path, optimizer):
    flags = f"--optimizer {optimizer} --base-learning-rate 1e8 --save-every-steps 1 --keep-last 99 --max-steps 30"
    flags += " --weight-decay 1e-3"  # Without it, a loss that ignores the weights' scale can stay finite.
    train(tmp_path, flags).refused("step", "finite", "--base-learning-rate")
    assert checkpoint_steps(tmp_path)
    assert_all_finite(tmp_path)


@pytest.mark.pretraining
def test_weights_that_overflow_are_not_saved(train, tmp_path):
    flags = "--optimizer sgd --base-learning-rate 1e39 --weight-decay 1e4 --warmup-epochs 0 --max-steps 1"
    train(tmp_path, flags).refused("At step 1", "no longer finite")
    assert not [x for x in tmp_path.rglob("*.safetensors") if x.parent.name != "teacher_features"]


@pytest.mark.slow
def test_fp16_overflows_do_not_count_while_the_scale_falls(train, tmp_path):
    train(tmp_path, "--max-steps 3 --max-nonfinite-steps 1", environment=FP16, loss_scale=2.0**60).succeeded()
    assert metrics(tmp_path, "skipped_steps") == {1: 1, 2: 1, 3: 1}
    assert list(metrics(tmp_path, "loss")) == [1, 2, 3]


@pytest.mark.slow
def test_fp16_lowers_its_loss_scale_and_resumes_with_it(train, tmp_path):
    whole, parts, flags = tmp_path / "whole", tmp_path / "parts", "--max-steps 8 --max-nonfinite-steps 2"
    train(whole, flags, environment=FP16, poison=[2]).succeeded()
    train(parts, flags, environment=FP16, poison=[2], signal=[5, signal.SIGTERM])
    train(parts, flags, environment=FP16).succeeded()
    assert_close(stored_state(parts), stored_state(whole), rtol=0, atol=0)
    state = json.loads((parts / "checkpoints" / "step-8" / "state.json").read_text())
    assert state["updater"]["loss_scaler"]["scale"] == 2 ** (16 - sum(metrics(parts, "skipped_steps").values()))
    assert list(metrics(parts, "loss")) == [1, 3, 4, 5, 6, 7, 8]
