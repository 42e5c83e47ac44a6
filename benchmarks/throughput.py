"""Samples a second from files on disk to optimizer steps: each training script beside a plain baseline and a peer.

python benchmarks/throughput.py --data FOLDER --json FILE

The sides take turns for some rounds, each in a fresh process with the same precision, threads and allocator. A ratio is
the median over the rounds, and its spread their lowest and highest. Unset sizes are the published ones on a GPU, and
smaller ones on a CPU.
"""

import json
import math
import sys
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any, Literal

from sides import METHODS, MethodName, apart, choose_settings, hardware, load, train

from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.fields import refuse_unused, require_range
from ssl_models.core.storage import write_atomically
from ssl_models.training.command.running import run_command

_PRETRAINING = ("clove", "barlow_twins", "dinov2", "distill")
_ONLY_FOR = {
    **dict.fromkeys(("data", "backbone", "image_size", "loader_images"), (*_PRETRAINING, "pgt", "tit")),
    **dict.fromkeys(("frame_width", "stored_videos"), ("tca",)),
    "projector_widths": ("barlow_twins",),
    "decode_on_device": _PRETRAINING,
    "teacher": ("distill",),
    "made_bands": ("clove", "barlow_twins", "dinov2"),
}


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    method: MethodName | None = None
    """Unset: every method."""
    data: Path | None = None
    """A folder of images, repeated as often as needed; pgt and tit get made labels. Unset: made JPEGs. tca's features
    are always random."""
    json: Path | None = None
    """Write the result to this file."""
    rounds: int = 3
    """Turns of each side."""
    minutes: float = 9
    """A method begins no round that would end later than this."""
    backbone: str | None = None
    """A name that the scripts take."""
    projector_widths: tuple[int, ...] | None = None
    """Of Barlow Twins."""
    teacher: str | None = None
    """Of distillation. Unset: DINOv2's ViT-S, which is downloaded."""
    made_bands: int | None = None
    """Rewrite the photos as 16-bit TIFFs of this many bands, and time ours alone, as the rivals cannot read those."""
    image_size: int | None = None
    """The side of a square."""
    batch_size: int | None = None
    """Samples in a step."""
    frame_width: int | None = None
    """Of TCA's features."""
    stored_videos: int | None = None
    """Of TCA. Their median length is 60 frames."""
    num_workers: int | None = None
    """Of every side."""
    warmup_steps: int | None = None
    """Steps before the clock starts. They should use up what the workers read ahead during compilation."""
    steps: int | None = None
    """The most steps that are timed. A turn also ends with the step that passes 15 seconds."""
    precision: Literal["no", "bf16", "fp16"] | None = None
    """Of every side."""
    compile: bool | None = None
    """Whether ours is compiled."""
    cuda_graphs: bool | None = None
    """Unset: only pgt and tit."""
    decode_on_device: bool | None = None
    """Ours."""
    activation_checkpointing: bool | None = None
    """Ours."""
    loader_images: int | None = None
    """Images over which a worker's CPU time is measured; 0 leaves that out."""

    def __post_init__(self) -> None:
        require_range(self, "warmup_steps", "steps", "rounds", low=1)
        require_range(self, "loader_images", "minutes", low=0)
        for name, methods in _ONLY_FOR.items():
            if self.method not in (None, *methods):
                refuse_unused(self, name, f"--method {' or '.join(methods)}")
        if self.method in (None, "barlow_twins", "dinov2") and not find_spec("lightly"):
            raise UserError("Barlow Twins and DINOv2 are compared with lightly. Install it: pip install lightly")

    def settings(self, method: str) -> dict[str, Any]:
        given = {name: x for name, x in asdict(self).items() if name not in ("method", "json", "rounds", "minutes")}
        return choose_settings(
            method, {name: x for name, x in given.items() if x is not None and method in _ONLY_FOR.get(name, [method])}
        )


def worker_times(sides: list[str], settings: dict[str, Any]) -> dict[str, float]:
    sizes = METHODS[settings["method"]].loader_settings
    if sizes is None or not settings["loader_images"]:
        return {}
    steps = math.ceil(settings["loader_images"] / sizes["batch_size"])
    loading = {**settings, **sizes, "num_workers": 1, "warmup_steps": 2, "steps": steps}
    return {side: 1000 * apart(partial(load, side), loading) / (steps * sizes["batch_size"]) for side in sides}


def compare(settings: dict[str, Any], most_rounds: int, minutes: float) -> dict[str, Any]:
    rivals = () if settings.get("made_bands") else METHODS[settings["method"]].rivals
    deadline, sides = monotonic() + 60 * minutes, ["ours", *rivals]
    workers, rounds = worker_times(sides, settings), list[dict[str, dict[str, float]]]()
    for seed in range(most_rounds):
        began, order = monotonic(), sides[::-1] if seed % 2 else sides
        rounds.append({side: apart(partial(train, side), {**settings, "seed": seed}) for side in order})
        compiling = rounds[0]["ours"]["seconds_to_first_step"] / 2 if settings["compile"] and not seed else 0
        if 2 * monotonic() - began - compiling > deadline:
            break
    return {
        **{name: {x: median(turns[x][name] for turns in rounds) for x in sides} for name in rounds[0]["ours"]},
        "ratios": {x: [turns[x]["ms_per_step"] / turns["ours"]["ms_per_step"] for turns in rounds] for x in sides[1:]},
        "worker_cpu_ms_per_image": workers,
        "settings": settings,
    }


def show(name: str, result: dict[str, Any]) -> None:
    print(f"\n{name:<14}samples/s    ms a step  peak GiB  worker ms  ours is faster by")
    for side, rate in result["samples_per_second"].items():
        ratios, worker = result["ratios"].get(side), result["worker_cpu_ms_per_image"].get(side)
        print(
            f"  {side:<10}{rate:11,.2f}{result['ms_per_step'][side]:13,.0f}{result['peak_memory_gib'][side]:10.1f}"
            + (" " * 11 if worker is None else f"{worker:11.1f}")
            + (f"  {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}, n={len(ratios)})" if ratios else ""),
            flush=True,
        )


def main(benchmark: Benchmark) -> None:
    found, results = hardware(), {}
    print(", ".join(f"{name}: {value}" for name, value in found.items()))
    for name in [benchmark.method] if benchmark.method else METHODS:
        results[name] = compare(benchmark.settings(name), benchmark.rounds, benchmark.minutes)
        show(name, results[name])
        if benchmark.json is not None:
            document = {**(results[name] if benchmark.method else results), "hardware": found}
            write_atomically(benchmark.json, json.dumps(document, indent=2, default=str).encode())


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Benchmark, sys.argv[1:], __doc__), resumable=False)
