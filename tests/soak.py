"""Kill a two-process run at random moments until it finishes, and compare it with an unbroken one.

python tests/soak.py [--kills 20] [--seed 0] [--script NAME]

Each attempt is a real `accelerate launch`. Every other kill is aimed at a save.
"""

import argparse
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from support.files import assert_same_run, checkpoint_steps
from support.methods import METHODS
from support.processes import Launched, wait_until


def newest_step(run):
    return max(checkpoint_steps(run), default=0)


def kill_during(launched, run, chance, in_save):
    """Returns whether a checkpoint was left half written."""
    partial, start = run / "checkpoints" / ".partial", newest_step(run)
    if in_save or chance.random() < 0.8:
        wait_until(lambda: newest_step(run) > start)
        pause = chance.uniform(0, 0.5)
    else:
        pause = chance.uniform(0, 15)  # While it starts, resumes or takes its first steps.
    deadline = time.monotonic() + pause
    while time.monotonic() < deadline and newest_step(run) < start + 6:
        time.sleep(0.01)
    launcher = psutil.Process(launched.launcher.pid)
    family = [*launcher.children(recursive=True), launcher]
    deadline = time.monotonic() + 60
    while in_save and not partial.exists():
        assert time.monotonic() < deadline, "no save began"
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert launched.wait().status != 0, "the run ended before the kill"
    psutil.wait_procs(family, timeout=1)
    return partial.exists() and newest_step(run) > start


def soak(method, kills, chance, scratch):
    flags = f"{method.tiny} {method.dropout} --batch-size 8 --max-steps {12 * kills + 12} --num-workers 1"
    flags += " --save-every-steps 3 --log-every-steps 2 --eval-every-steps 10 --eval-samples 16"
    data = method.write_data(scratch / "images", 64)

    def launch(name):
        return Launched(method.script, [*flags.split(), "--data", data, "--output-dir", scratch / name], "multi_cpu")

    launch("unbroken").wait().succeeded()
    in_saves = 0
    for number in range(1, kills + 1):
        in_save = kill_during(launch("killed"), scratch / "killed", chance, in_save=number % 2 == 0)
        in_saves += in_save
        print(f"kill {number}: newest checkpoint {newest_step(scratch / 'killed')}{', during a save' * in_save}")
    launch("killed").wait().succeeded()
    assert_same_run(scratch / "killed", scratch / "unbroken")
    print(f"{method.name}: {kills} kills, {in_saves} during a save. Weights, optimizer and losses are identical.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--script", choices=sorted({method.script for method in METHODS}), help="only this one")
    arguments = parser.parse_args()
    for each in (method for method in METHODS if arguments.script in (None, method.script)):
        with tempfile.TemporaryDirectory() as folder:
            soak(each, arguments.kills, random.Random(arguments.seed), Path(folder))
