"""Check and time every GPU path, in under 9 minutes. It is laid out for an 80 GB GPU with 16 cores.

python benchmarks/gpu_check.py --data FOLDER --json FILE

First the GPU tests run while every method compiles. Then each is timed alone, from the cache. A job that the time does
not reach is reported as unfinished, and --only runs it.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from sides import apart, choose_settings, hardware, train
from torch import nn
from torch.utils.benchmark import Timer

from ssl_models.config.command_line import parse_flags
from ssl_models.errors import UserError
from ssl_models.nn.stem import fold_stems
from ssl_models.storage import write_atomically
from ssl_models.training.command import run_command

_SECONDS, _SECONDS_TOGETHER = 520, 250
_ROOT = Path(__file__).parents[1]
_REHEARSAL = {"image_size": 64, "batch_size": 2, "num_workers": 0, "steps": 1, "stored_videos": 64}

TIMED: dict[str, tuple[str, str, dict[str, Any], str]] = {
    "clove": ("clove", "ours", {}, "1,800 a second"),
    "barlow_twins": ("barlow_twins", "ours", {}, "3,200 a second"),
    "pgt": ("pgt", "ours", {}, "65 ms"),
    "tit": ("tit", "ours", {}, "65 ms"),
    "tca": ("tca", "ours", {}, "8,000 a second"),
    "device_jpeg": ("barlow_twins", "ours", {"decode_on_device": True}, "3,200 a second"),
    "lightly": ("barlow_twins", "lightly", {"warmup_steps": 17, "steps": 16}, "a third of ours"),
}
"""Each job's method, side, settings and target."""
_LANES = (("tests",), ("cold_clove",), ("cold_pgt",), ("cold_tit",), ("cold_tca", "cold_barlow_twins"))
"""These run side by side. TCA and Barlow Twins take turns, so that all fit in memory."""


@dataclass(frozen=True, kw_only=True)
class Check:
    data: Path | None = None
    """A folder of photos. Unset: made JPEGs."""
    json: Path | None = None
    """Write the results to this file, after each job."""
    only: tuple[str, ...] = ()
    """The jobs to run, by their printed names."""
    rehearse: bool = False
    """Without a GPU: the same jobs, tiny and not compiled, to try this command itself."""


def run_tests(limit: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", str(max(1, hardware()["cores"] // 2))]
    with subprocess.Popen(command, cwd=_ROOT, stdout=sys.stderr, start_new_session=True) as tests:
        try:
            status = tests.wait(limit)
        except subprocess.TimeoutExpired:
            os.killpg(tests.pid, signal.SIGKILL)
            raise TimeoutError from None
    if status:
        raise UserError("some tests failed; see above")
    return {"status": status}


def time_stem(settings: dict[str, Any], _scratch: Path) -> dict[str, float]:
    """Milliseconds for a ResNet's first convolution and its gradient, eager, in half precision on a GPU."""
    device, side = torch.device("cuda" if torch.cuda.is_available() else "cpu"), settings["image_size"]
    torch.backends.cudnn.benchmark = True
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    layout: dict[str, Any] = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False).to(**layout)
    images = torch.randn(2 * settings["batch_size"], 3, side, side).to(**layout)
    gradient = torch.ones_like(stem(images))
    timer = Timer("stem(images).backward(gradient)", globals={"stem": stem, "images": images, "gradient": gradient})
    plain = timer.timeit(10).mean
    fold_stems(stem)
    return {"plain_ms": 1000 * plain, "folded_ms": 1000 * timer.timeit(10).mean}


def list_jobs(check: Check, cache: str) -> dict[str, Callable[[float], dict[str, Any]]]:
    shared = {"data": check.data, "seconds": 6, "environment": {"TORCHINDUCTOR_CACHE_DIR": cache}}
    shared |= _REHEARSAL if check.rehearse else {}
    jobs: dict[str, Callable[[float], dict[str, Any]]] = {"tests": run_tests}
    for name, (method, side, given, _) in TIMED.items():
        if name == method:
            short = choose_settings(method, {**shared, "warmup_steps": 1, "steps": 1, "num_workers": 1})
            jobs[f"cold_{name}"] = partial(_seconds_to_compile, short)
        jobs[name] = partial(apart, partial(train, side), choose_settings(method, {**given, **shared}))
    return {**jobs, "stem": partial(apart, time_stem, choose_settings("clove", shared))}


def _seconds_to_compile(settings: dict[str, Any], limit: float) -> dict[str, float]:
    """An upper bound, as other jobs share the cores."""
    return {"seconds_to_first_step": apart(partial(train, "ours"), settings, limit)["seconds_to_first_step"]}


def main(check: Check) -> None:
    if torch.cuda.is_available() == check.rehearse:
        raise UserError("--rehearse is for a machine without a GPU, and is the only way to run there.")
    began, results = monotonic(), dict[str, dict[str, Any]]()
    with tempfile.TemporaryDirectory() as cache:
        jobs = list_jobs(check, cache)
        if unknown := set(check.only) - set(jobs):
            raise UserError(f"--only names {', '.join(unknown)}. The jobs are: {', '.join(jobs)}.")

        def run(names: tuple[str, ...], seconds: float) -> None:
            for name in (name for name in names if name in (check.only or jobs)):
                try:
                    if (left := began + seconds - monotonic()) <= 0:
                        raise TimeoutError
                    results[name] = jobs[name](left)
                except (TimeoutError, UserError) as error:
                    results[name] = {"problem": str(error) or "unfinished"}
                shown = (
                    f"{key} {x:,.1f}" if isinstance(x, float) else f"{key} {x}" for key, x in results[name].items()
                )
                print(f"{name}: {', '.join(shown)}{f'; the target is {TIMED[name][3]}' if name in TIMED else ''}")

        with ThreadPoolExecutor(len(_LANES)) as pool:
            list(pool.map(lambda lane: run(lane, _SECONDS if check.only else _SECONDS_TOGETHER), _LANES))
        for name in (*TIMED, "stem"):
            run((name,), _SECONDS)
            if check.json is not None:
                write_atomically(check.json, json.dumps({**results, "hardware": hardware()}, indent=2).encode())
    if problems := [name for name, result in results.items() if "problem" in result]:
        raise UserError(f"These jobs failed or did not finish: {' '.join(problems)}. --only runs them again.")


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Check, sys.argv[1:], __doc__), resumable=False)
