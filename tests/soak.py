"""Kill each command that resumes at random moments until it finishes, and compare it with an unbroken one.

python tests/soak.py [--kills 20] [--seed 0] [--script NAME] [--forked]

Each attempt has two processes, and is a real `accelerate launch` unless --forked saves its start-up. Every other kill
is aimed at a save.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from support.files import assert_same_run, checkpoint_steps, metrics, read_embeddings, stored_state, write_images
from support.methods import METHODS
from support.processes import Forked, Launched, wait_until
from support.release import STORED
from support.videos import scenes, write_video
from torch.testing import assert_close

from ssl_models.video.features.store import open_store

WEIGHTS = f"--weights {STORED}/clove/backbone"


class Job(NamedTuple):
    script: str
    name: str
    flags: Callable[[Path, int], str]
    """Writes its data into a folder, enough for so many kills, and gives its flags."""
    progress: Callable[[Path], int]
    """Rises with what an output folder has saved."""
    compare: Callable[[Path, Path], None]


def newest_step(run):
    return max(checkpoint_steps(run), default=0)


def lengths(kills):
    return f"--batch-size 8 --max-steps {12 * kills + 12} --num-workers 1 --save-every-steps 3 --log-every-steps 2"


def training(method):
    def flags(data, kills):
        usual = f"{method.tiny} {method.dropout} {lengths(kills)} --eval-every-steps 10 --eval-samples 16"
        return f"{usual} --data {method.write_data(data, 64)}"

    return Job(method.script, method.name, flags, newest_step, assert_same_run)


def probing(protocol):
    def flags(data, kills):
        return f"--protocol {protocol} {WEIGHTS} {lengths(kills)} --data {write_images(data, 64)} --holdout-share 0.4"

    def compare(*runs):
        assert_close(*map(stored_state, runs), rtol=0, atol=0)
        assert metrics(runs[0], "val_top1") == metrics(runs[1], "val_top1") != {}

    return Job("evaluate_backbone", protocol, flags, newest_step, compare)


def embedding_flags(data, kills):
    return f"{WEIGHTS} --data {write_images(data, 4 * (12 * kills + 12))} --shard-size 4"


def compare_embeddings(*folders):
    (names, rows), (same_names, same_rows) = map(read_embeddings, folders)
    assert names == same_names
    assert_close(rows, same_rows, rtol=0, atol=0)


def extraction_flags(data, kills):
    for number in range(24 * kills + 24):
        write_video(data / f"{number}.mp4", scenes(10 * number, 4))
    return f"--data {data} --like {STORED}/store --copies 1 --batch-size 4"


def compare_stores(*folders):
    """A frame's batch may differ after a resume, and with it the rounding."""
    stores = list(map(open_store, folders))
    assert_close(*({name: x.frames(at) for at, name in enumerate(x.ids)} for x in stores), rtol=0, atol=1e-2)


def counting(pattern):
    return lambda folder: len(list(folder.glob(pattern)))


JOBS = [
    *map(training, METHODS),
    *map(probing, ("linear", "finetune")),
    Job("embed_images", "embeddings", embedding_flags, counting("embeddings-*.json"), compare_embeddings),
    Job("extract_video_features", "extraction", extraction_flags, counting("unwhitened/shard-*"), compare_stores),
]


def is_saving(folder):
    with suppress(OSError):
        return any(True for pattern in (".*partial", "*/.*partial") for _ in folder.glob(pattern))
    return False


def kill_during(attempt, progress, folder, chance, in_save):
    """Returns whether a file was left half written."""
    start = progress(folder)
    if in_save or chance.random() < 0.8:
        wait_until(lambda: progress(folder) > start)
        pause = chance.uniform(0, 0.5) * (not in_save)
    else:
        pause = chance.uniform(0, 15)  # While it starts, resumes or takes its first steps.
    deadline = time.monotonic() + pause
    while time.monotonic() < deadline and progress(folder) < start + 6:
        time.sleep(0.01)
    parents = [
        psutil.Process(x.pid) for x in (attempt.processes if isinstance(attempt, Forked) else [attempt.launcher])
    ]
    family = [x for parent in parents for x in (*parent.children(recursive=True), parent)]
    while in_save and not is_saving(folder) and progress(folder) < start + 6:
        time.sleep(0)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert attempt.wait().status != 0, "the job ended before the kill"
    psutil.wait_procs(family, timeout=1)
    return is_saving(folder)


def soak(job, kills, chance, scratch, forked):
    flags, killed = job.flags(scratch / "data", kills).split(), scratch / "killed"

    def start(folder):
        own, probe = [*flags, "--output-dir", folder], {"save_often": True} if job.name == "extraction" else {}
        return Forked(job.script, own, 2, **probe) if forked else Launched(job.script, own, "multi_cpu", **probe)

    start(scratch / "unbroken").wait().succeeded()
    in_saves = sum(kill_during(start(killed), job.progress, killed, chance, number % 2) for number in range(kills))
    start(killed).wait().succeeded()
    job.compare(killed, scratch / "unbroken")
    print(f"{job.name}: {kills} kills, {in_saves} with a file half written. The results are the same.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--script", choices=sorted({job.script for job in JOBS}), help="only this one")
    parser.add_argument("--forked", action="store_true")
    arguments = parser.parse_args()
    for each in (job for job in JOBS if arguments.script in (None, job.script)):
        with tempfile.TemporaryDirectory() as folder:
            soak(each, arguments.kills, random.Random(arguments.seed), Path(folder), arguments.forked)
