"""Stopped at any step, by anything, the same command reaches the same weights."""

import json
import os
import shutil
import signal

import pytest
from PIL import Image
from support.files import assert_same_run, checkpoint_steps, metrics, picture, stored_state
from support.methods import quick_on_every_method, unseen_beside
from support.processes import wait_until
from support.shards import write_shards
from torch.testing import assert_close


def stored_checkpoints(run):
    """All that lies among them, but for the report's pictures, which only some methods have."""
    return sorted(set(os.listdir(run / "checkpoints")) - {"first_pictures.json"})


@pytest.fixture
def stopped(train, tmp_path):
    """A run that a signal stopped at step 5, with checkpoints of steps 2, 4 and 5."""
    assert train(tmp_path / "run", "--save-every-steps 2", signal=[5, signal.SIGTERM]).status == 143
    return tmp_path / "run"


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, *(pytest.param(x, marks=pytest.mark.slow) for x in (signal.SIGINT, signal.SIGUSR1))],
    ids=lambda number: number.name,
)
@quick_on_every_method
def test_five_and_seven_steps_equal_twelve(train, unbroken, tmp_path, number):
    first = train(tmp_path, "--num-workers 2", signal=[5, number])
    assert (first.status, checkpoint_steps(tmp_path)) == (128 + number, [5]), first.output
    assert "Resuming at step 5" in train(tmp_path, "--num-workers 1").succeeded().output
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_dropout_accumulation_and_a_half_filled_log_line_resume_too(train, tmp_path):
    flags = f"{train.method.dropout} --gradient-accumulation-steps 2 --log-every-steps 4 --eval-every-steps 3"
    train(tmp_path / "whole", flags).succeeded()
    for step, number in [
        (1, signal.SIGKILL),
        (5, signal.SIGKILL),
        (6, signal.SIGTERM),
        (7, signal.SIGTERM),
        (12, signal.SIGTERM),
    ]:
        assert train(tmp_path / "parts", flags, signal=[step, number]).status != 0
    train(tmp_path / "parts", flags).succeeded()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_kill_during_a_save_and_during_a_log_line(train, unbroken, tmp_path):
    assert train(tmp_path, "--save-every-steps 3 --keep-last 1", kill_in_save=9).status == -signal.SIGKILL
    assert checkpoint_steps(tmp_path) == [6]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "lo')
    assert "Resuming at step 6" in train(tmp_path).succeeded().output
    assert_same_run(tmp_path, unbroken)
    assert stored_checkpoints(tmp_path) == ["best-scored.safetensors", "step-12", "step-6"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["half the model", "half the state", "one bit", "a missing file"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, unbroken, stopped, damage):
    file = stopped / "checkpoints" / "step-5" / ("state.json" if "state" in damage else "model.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if "bit" in damage else content[: len(content) // 2])
    if "missing" in damage:
        file.unlink()
    output = train(stopped, "--save-every-steps 5").succeeded().output
    assert "step-5 is damaged" in output
    assert "Resuming at step 4" in output
    assert_same_run(stopped, unbroken)


def test_a_full_disk_leaves_the_last_checkpoint(train, unbroken, tmp_path):
    train(tmp_path, "--save-every-steps 2 --keep-last 1", full_disk=6).refused("No space left", "step-6")
    assert stored_checkpoints(tmp_path) == ["best-scored.safetensors", "step-4"]
    train(tmp_path).succeeded()
    assert_same_run(tmp_path, unbroken)


def test_pruning_keeps_the_newest_and_the_periodic_and_time_also_saves(train, tmp_path):
    train(tmp_path, "--max-steps 20 --save-every-minutes 1e-9 --keep-last 2 --keep-every-epochs 1").succeeded()
    assert checkpoint_steps(tmp_path) == [8, 16, 19, 20]


def test_changed_settings_are_refused_by_name_and_nothing_is_touched(train, stopped):
    before = {file: file.read_bytes() for file in stopped.rglob("*") if file.is_file()}
    train(stopped, "--batch-size 16 --seed 1").refused("--batch-size", "was 8 and is now 16", "--seed")
    train(stopped, "--gradient-accumulation-steps 2").refused("--gradient-accumulation-steps")
    train(stopped, "--max-steps 20").refused("--max-steps", "--extend")
    train(stopped, "--max-steps 10 --extend").refused("--max-steps")
    assert {file: file.read_bytes() for file in stopped.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    "change", ["add", "relabel", *(pytest.param(x, marks=pytest.mark.slow) for x in ("remove", "replace"))]
)
@pytest.mark.on_images
def test_a_changed_data_set_is_refused(train, stopped, tmp_path, change):
    data = shutil.copytree(train.data, tmp_path / "data")
    cats = train.method.image_folder(data) / "cat"
    if not train.method.takes_class_folders and change in ("add", "relabel"):
        Image.new("L", (40, 40) if change == "add" else (38, 42), 1).save(
            data / "depth" / "cat" / ("004.png" if change == "add" else "002.png")
        )
    elif change == "remove":
        for file in data.glob("**/cat/002.*"):  # With its labels, if it has any.
            file.unlink()
    else:
        {
            "add": lambda: picture(99).save(cats / "new.jpg"),
            "relabel": lambda: (cats / "062.jpg").rename(data / "dog" / "000.jpg"),
            "replace": lambda: picture(99, 38, 42).save(cats / "002.jpg"),
        }[change]()
    train(stopped, f"--data {data}").refused("data set of --data")


@pytest.mark.on_images
def test_a_run_and_its_data_may_move(train, unbroken, stopped, tmp_path):
    archive = shutil.make_archive(tmp_path / "data", "zip", train.data)
    train(stopped.rename(tmp_path / "moved"), f"--data={archive} --cache-in-memory").succeeded()
    assert_same_run(tmp_path / "moved", unbroken)


def test_a_finished_run_says_so_and_can_be_made_longer(train, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert "already finished" in train(run).succeeded().output
    assert (run / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()
    train(run, "--max-steps 16 --extend", signal=[14, signal.SIGTERM])
    train(run, "--max-steps 16").succeeded()
    assert list(metrics(run, "loss")) == list(range(1, 17))
    assert metrics(run, "loss").items() >= metrics(unbroken, "loss").items()
    assert json.loads((run / "summary.json").read_text())["step"] == 16


@pytest.mark.slow
def test_resuming_from_a_chosen_checkpoint_loses_no_later_one(train, unbroken, stopped, tmp_path):
    train(tmp_path / "branch", f"--resume {stopped}/checkpoints/step-4").succeeded()
    assert_close(stored_state(tmp_path / "branch"), stored_state(unbroken), rtol=0, atol=0)
    assert "Resuming at step 2" in train(stopped, f"--resume {stopped}/checkpoints/step-2").succeeded().output
    assert sorted(os.listdir(stopped / "checkpoints" / "set-aside")) == ["step-4", "step-5"]
    assert_same_run(stopped, unbroken)
    train(stopped, f"--resume {stopped}").refused("--resume", "step-100")


def test_a_requeued_job_does_not_go_back_to_its_chosen_checkpoint(train, stopped):
    again = train(stopped, f"--resume {stopped}/checkpoints/step-2", environment={"SLURM_RESTART_COUNT": "1"})
    assert "Resuming at step 5" in again.succeeded().output


def test_other_peoples_weights_are_not_overwritten(train, tmp_path):
    (tmp_path / "model.safetensors").write_text("precious")
    train(tmp_path).refused("already holds model.safetensors")
    assert (tmp_path / "model.safetensors").read_text() == "precious"


def test_a_folder_in_use_is_refused(train, tmp_path):
    first = train.start(tmp_path / "run", "--max-steps 9999", announce=tmp_path / "training")
    try:
        wait_until((tmp_path / "training").exists)
        train(tmp_path / "run", "--max-steps 9999").refused("in use by another run")
    finally:
        first.processes[0].terminate()
    assert first.wait().status == 143


@pytest.mark.distributed
@pytest.mark.pretraining
def test_a_resumed_stream_equals_an_unbroken_one_on_two_processes(train, tmp_path):
    contents = [file.read_bytes() for file in sorted(train.data.rglob("*.jpg"))]
    shards = write_shards(tmp_path / "data", contents, (20, 6, 22, 16), "tar")
    flags = f"--data {shards} --eval-data {unseen_beside(train.data)} --streaming --num-workers 2"
    train(tmp_path / "unbroken", flags, processes=2).succeeded()
    assert train(tmp_path / "run", flags, processes=2, signal=[5, signal.SIGTERM]).status == 143
    assert "new pass" not in train(tmp_path / "run", flags, processes=2).succeeded().output
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.distributed
@pytest.mark.pretraining
@pytest.mark.slow
def test_a_stream_resumes_its_schedule_on_any_number_of_processes(train, tmp_path):
    import datasets

    files = sorted(train.data.rglob("*.jpg"))
    for shard, part in enumerate([files[:30], files[30:60], files[60:]]):
        table = datasets.Dataset.from_dict({"image": [file.read_bytes() for file in part]})
        table.to_parquet(tmp_path / "data" / f"{shard}.parquet")
    flags = f"--data {tmp_path / 'data'} --streaming --max-steps 8 --num-workers 2 --warmup-epochs 4"
    assert train(tmp_path / "run", flags, signal=[5, signal.SIGTERM]).status == 143
    assert "begins a new pass" in train(tmp_path / "run", flags, processes=2).succeeded().output
    rates = metrics(tmp_path / "run", "learning_rate")
    assert list(rates) == list(range(1, 9))
    assert rates[3] < rates[4] < rates[5] * (1 + 1e-9)
    assert rates[5] > rates[6] > rates[7]
