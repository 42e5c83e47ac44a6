"""Check and time every GPU path, in calls of under 9 minutes. It is laid out for an 80 GB GPU with 16 cores.

python benchmarks/gpu_check.py --data FOLDER --json FILE

It keeps each job's result, so the same command again does the jobs that are left, and then those that failed. The
first job is a short run of every script. Each call ends with a table of all results, which you can send to us.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from short_runs import run_scripts, run_within
from sides import METHODS, apart, choose_settings, hardware, train
from torch import nn
from torch.utils.benchmark import Timer

from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.storage import cache_folder, write_atomically
from ssl_models.nn.fusion import fold_stems
from ssl_models.training.command.running import run_command

FORMAT_VERSION = 1
_SECONDS = 510
_UNFINISHED = "unfinished"
_REHEARSAL = {"batch_size": 2, "num_workers": 0, "steps": 1, "stored_videos": 64}
_RIVAL = {"warmup_steps": 17, "steps": 16}
_TARGETS = {"clove": "1,800 a second", "barlow_twins": "3,200 a second", "pgt": "65 ms", "tit": "65 ms"}
_TARGETS |= {
    "tca": "8,000 a second",
    "device_jpeg": "3,200 a second",
    "lightly": "a third of ours",
    "cold_clove": "60 s",
}
_FIGURES = {
    "samples_per_second": "{:,.1f} samples a second",
    "ms_per_step": "{:,.0f} ms a step",
    "peak_memory_gib": "peak {:.1f} GiB",
    "seconds_to_first_step": "first step after {:.0f} s",
    "plain_ms": "plain_ms {:.1f}",
    "folded_ms": "folded_ms {:.1f}",
}

Result = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Check:
    data: Path | None = None
    """A folder of photos. Unset: made JPEGs."""
    json: Path | None = None
    """Keep the results in this file. Unset: in the cache folder."""
    only: tuple[str, ...] = ()
    """Run these jobs, by their printed names, also if they are done."""
    rehearse: bool = False
    """Without a GPU: the same jobs, tiny and not compiled, to try this command itself."""


@dataclass(frozen=True)
class Job:
    run: Callable[[float], Result]
    """Takes the seconds that it may use."""
    seconds: float
    """With fewer than these left, it waits for the next call."""


def check_scripts(limit: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run_scripts(Path(folder), limit)
    broken = [name for name, outcome in outcomes.items() if outcome != "ok"]
    return {"runs": outcomes, **({"problem": f"{len(broken)} of {len(outcomes)} runs"} if broken else {})}


def run_tests(limit: float) -> Result:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", str(max(1, hardware()["cores"] // 2))]
    problem = run_within(command, Path(__file__).parents[1], limit)
    return {"problem": problem} if problem else {"status": 0}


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


def time_cold_start(settings: dict[str, Any], limit: float) -> Result:
    """It leaves the compiled code for the method's own job, whose first step is then that of a resume."""
    shutil.rmtree(settings["environment"]["TORCHINDUCTOR_CACHE_DIR"], ignore_errors=True)
    timing = apart(partial(train, "ours"), {**settings, "warmup_steps": 1, "steps": 1}, limit)
    return {"seconds_to_first_step": timing["seconds_to_first_step"]}


def job_settings(check: Check, method: str, **given: Any) -> dict[str, Any]:
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "gpu_check" / method)}
    given |= {"data": check.data, "seconds": 6, "environment": cache}
    if check.rehearse:
        # DINOv2 takes patches of 14 pixels, and lightly's masks need 40 of them. Dense tasks take multiples of 32.
        given |= {**_REHEARSAL, "image_size": 98 if method in ("dinov2", "distill") else 64}
    return choose_settings(method, given)


def list_jobs(check: Check) -> dict[str, Job]:
    """The most important first."""
    settings = partial(job_settings, check)

    def timed(method: str, side: str, **given: Any) -> Job:
        return Job(partial(apart, partial(train, side), settings(method, **given)), 75)

    jobs = {"scripts": Job(check_scripts, 150), "tests": Job(run_tests, 300)}
    for method in METHODS:
        jobs[f"cold_{method}"] = Job(partial(time_cold_start, settings(method)), 200)
        jobs[method] = timed(method, "ours")
    jobs["lightly"] = timed("barlow_twins", "lightly", **_RIVAL)
    jobs |= {f"baseline_{name}": timed(name, method.rivals[0], **_RIVAL) for name, method in METHODS.items()}
    jobs["device_jpeg"] = timed("barlow_twins", "ours", decode_on_device=True)
    return jobs | {"stem": Job(partial(apart, time_stem, settings("clove")), 30)}


def kept_results(file: Path, data: Path | None) -> dict[str, Any]:
    """Results from another GPU, torch or data move under "earlier", and their jobs are done anew."""
    fresh = {"format_version": FORMAT_VERSION, "hardware": hardware(), "data": data and data.name}
    if not file.exists() or not file.stat().st_size:
        return fresh
    try:
        kept = json.loads(file.read_bytes())
        is_same = all(kept["hardware"][key] == hardware()[key] for key in ("gpu", "torch", "cores"))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{file} holds no results of this check. Give --json another file.") from None
    if is_same and all(kept.get(key) == fresh[key] for key in ("format_version", "data")):
        return kept
    return fresh | {"earlier": [*kept.pop("earlier", []), kept]}


def is_left(result: Result | None) -> bool:
    return result is None or result.get("problem") == _UNFINISHED


def work(jobs: dict[str, Job], names: list[str], keep: Callable[[str, Result], None]) -> None:
    deadline = monotonic() + _SECONDS
    for name in names:
        if (left := deadline - monotonic()) < jobs[name].seconds:
            return
        print(f"Running {name}.", file=sys.stderr, flush=True)
        try:
            keep(name, jobs[name].run(left))
        except TimeoutError:  # A job that a whole call cannot hold must not keep the later ones waiting for ever.
            keep(name, {"problem": f"took more than {_SECONDS} s" if name == names[0] else _UNFINISHED})
        except UserError as error:
            keep(name, {"problem": str(error)})


def table(names: list[str], results: dict[str, Any]) -> str:
    """In Markdown."""
    rows = [("job", "result", "target on an H100"), ("---",) * 3]
    for name in names:
        result = results.get(name, {"problem": _UNFINISHED})
        figures = ", ".join(form.format(result[key]) for key, form in _FIGURES.items() if key in result)
        shown = f"FAILED: {result['problem']}" if "problem" in result else figures or "ok"
        rows.append((name, "left" if is_left(result) else shown, _TARGETS.get(name, "")))
        rows += [(f"{name}: {run}", x, "") for run, x in result.get("runs", {}).items() if x != "ok"]
    lines = ["| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in row) + " |" for row in rows]
    return "\n".join([", ".join(f"{key}: {value}" for key, value in results["hardware"].items()), "", *lines])


def main(check: Check) -> None:
    if torch.cuda.is_available() == check.rehearse:
        raise UserError("--rehearse is for a machine without a GPU, and is the only way to run there.")
    jobs, file = list_jobs(check), check.json or cache_folder() / "gpu_check" / "results.json"
    if unknown := set(check.only) - set(jobs):
        raise UserError(f"--only names {', '.join(unknown)}. The jobs are: {', '.join(jobs)}.")
    results, wanted = kept_results(file, check.data), [name for name in jobs if name in (check.only or jobs)]
    file.parent.mkdir(parents=True, exist_ok=True)

    def keep(name: str, result: Result) -> None:
        results[name] = result
        write_atomically(file, json.dumps(results, indent=2).encode())

    def left_and_failed() -> tuple[list[str], list[str]]:
        left = [name for name in wanted if is_left(results.get(name))]
        return left, [name for name in wanted if name not in left and "problem" in results[name]]

    left, failed = left_and_failed()
    for name in check.only:
        results.pop(name, None)
    work(jobs, wanted if check.only else left + failed, keep)
    left, failed = left_and_failed()
    print(f"{table(list(jobs), results)}\n\nThe results are kept in {file}.")
    if left:
        print(f"{len(left)} jobs are left. Run {'it without --only' if check.only else 'the same command again'}.")
    if failed:
        raise UserError(f"These jobs failed: {' '.join(failed)}. --only runs them again.")


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Check, sys.argv[1:], __doc__), resumable=False)
