"""Run a script on a stub GPU: python tests/stub_gpu/run.py [OPTIONS] -- SCRIPT [FLAGS]"""

import argparse
import json
import os
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

# Compute capability, multiprocessors and usable GiB.
_CARDS = {"h100": (90, 132, 79.0), "t4": (75, 40, 14.6), "v100": (70, 80, 15.7)}
_MODES = "values: right values, eager. counts: no values; reports a step. raw: no values, no report, runs to the end."


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=_CARDS, default="h100")
    parser.add_argument("--memory-gib", type=float, help="Unset: the card's.")
    parser.add_argument("--old-driver", action="store_true", help="A driver for CUDA 12.4, which torch cannot use.")
    parser.add_argument("--mode", choices=("values", "counts", "raw"), default="values", help=_MODES)
    parser.add_argument("--precision", choices=("bf16", "fp16", "no"), help="Unset: the script chooses.")
    parser.add_argument(
        "--compile", choices=("default", "reduce-overhead", "trace"), help="trace writes no kernels. Unset: eager."
    )
    parser.add_argument("--steps", type=int, help="The step to report and stop at. Unset: 4.")
    parser.add_argument("--json", type=Path, help="Also write the counts to this file.")
    parser.add_argument("command", nargs="*", help="After --, the script and its flags.")
    options = parser.parse_args(words)
    if options.compile and options.mode == "values":
        parser.error("Compiled kernels have no values. Add --mode counts, or leave out --compile.")
    if options.mode != "counts" and (options.steps is not None or options.json):
        parser.error("--steps and --json need --mode counts.")
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2, as the first step includes the start of the run.")
    return options


def set_environment(options: argparse.Namespace, cache: Path) -> None:
    """The compilers' folders, and what `accelerate launch` would pass on from a config file."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"), TRITON_CACHE_DIR=str(cache / "triton"))
    os.environ.update(TRITON_LIBCUDA_PATH=str(cache), CUDA_VISIBLE_DEVICES="0")
    if options.precision:
        os.environ.update(ACCELERATE_MIXED_PRECISION=options.precision)
    if options.compile:
        backend, mode = ("EAGER", "default") if options.compile == "trace" else ("INDUCTOR", options.compile)
        os.environ.update(ACCELERATE_DYNAMO_BACKEND=backend, ACCELERATE_DYNAMO_MODE=mode)
        os.environ.update(ACCELERATE_DYNAMO_USE_DYNAMIC="False")


def run_script(command: list[str]) -> None:
    sys.argv, sys.path[0] = command, str(Path(command[0]).resolve().parent)
    runpy.run_path(command[0], run_name="__main__")


def count(work: Callable[[], None], steps: int, file: Path | None) -> None:
    from stub_gpu import counts, report

    counts.StepCounter(steps)
    try:
        work()
    except counts.Counted as counted:
        (found,) = counted.args
    else:
        sys.exit(f"The script ended before optimizer step {steps}. Lengthen it, or give it a new output folder.")
    print(report.describe(found))
    if file:
        file.write_text(json.dumps({**found, "modelled_ms": report.modelled_ms(found)}, indent=2))


def run_on_stub(options: argparse.Namespace, work: Callable[[], None]) -> None:
    """Once in a process, which has either loaded `runtime` or not yet imported torch."""
    from stub_gpu import runtime

    runtime.capability.value, runtime.multiprocessors.value, gib = _CARDS[options.card]
    runtime.memory_bytes.value = int((options.memory_gib or gib) * 2**30)
    runtime.old_driver.value = 12040 * options.old_driver
    set_environment(options, runtime.LIBRARY.parent)
    from stub_gpu import compiler, ledger, libraries, readbacks, values  # Only now may torch be imported.

    for part in (libraries, values) if options.mode == "values" else (libraries, compiler, ledger, readbacks):
        part.install()
    if options.mode == "counts":
        count(work, options.steps or 4, options.json)
    else:
        work()


def main() -> None:
    options = parse(sys.argv[1:])
    sys.path[:1] = [str(Path(__file__).resolve().parents[1])] * 2  # The first will become the script's folder.
    from stub_gpu.build import why_unsupported

    if not options.command or not Path(options.command[0]).is_file():
        sys.exit("Name a script after --.")
    if reason := why_unsupported():
        sys.exit(f"Cannot run: {reason}.")
    run_on_stub(options, partial(run_script, options.command))


if __name__ == "__main__":
    main()
