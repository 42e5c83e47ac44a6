"""What a full-size training step launches, computes and moves, counted on the stub GPU. It needs no GPU.

python benchmarks/gpu_counts.py --data FOLDER --json FILE

An eager row takes half a minute, and a compiled one several. The last column is a model of an H100, not a measurement.
The distillation rows download their teacher, DINOv2-small.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import made_features
from made_photos import photo_files

from ssl_models.core.errors import UserError
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.storage import write_atomically
from ssl_models.training.command.running import run_command

_ROOT = Path(__file__).parents[1]
_PHOTOS = "--data photos.txt --batch-size 256"
_VIT = "--backbone vit_small_patch14_dinov2 --prototypes 65536"
_DENSE = "--data builtin:shapes --tasks segmentation:classes=40 depth normals edges --backbone swin_t"
_DENSE += " --no-pretrained --image-size 448 576 --batch-size 2"
_COMMANDS = {
    "clove": f"pretrain_clove --config imagenet_200ep {_PHOTOS}",
    "barlow_twins": f"pretrain_barlow_twins --config imagenet --projector-widths 2048 4096 8192 {_PHOTOS}",
    "vicreg": f"pretrain_vicreg --backbone resnet50 --optimizer lars {_PHOTOS}",
    "simclr": f"pretrain_simclr --backbone resnet50 --views 2 {_PHOTOS}",
    "simclr_sgd": f"pretrain_simclr --backbone resnet50 --views 2 --optimizer sgd {_PHOTOS}",
    "dinov2": f"pretrain_dinov2 {_VIT} --data photos.txt --batch-size 128",
    "distill": f"distill --teacher facebook/dinov2-small --backbone resnet50 --optimizer adamw {_PHOTOS}",
    "pgt": f"train_multitask --architecture pgt {_DENSE}",
    "tit": f"train_multitask --architecture tit {_DENSE}",
    "tca": "train_tca --config vcdb_fork --data features.hdf5 --pairs pairs.csv",
}
_MODES = {"eager": [], "compiled": ["--compile", "default"], "graphs": ["--compile", "reduce-overhead"]}
_PRETRAINING = ("clove", "barlow_twins", "vicreg", "simclr", "simclr_sgd", "dinov2", "distill")
_DEFAULT_ROWS = (
    *(f"{method}:{mode}" for method in _PRETRAINING for mode in ("eager", "compiled")),
    "pgt:eager",
    "pgt:graphs",
    "tit:graphs",
    "tca:compiled",
)
_LISTED_PHOTOS = 2240
_HEADER = "| bf16, with the views | launches | in CUDA graphs | syncs | recompiles | TFLOP | library GB | other GB "
_HEADER += "| peak GiB | modelled ms |"


@dataclass(frozen=True, kw_only=True)
class Counting:
    """The flags of this command."""

    data: Path | None = None
    """A folder of photos, repeated as often as needed. Unset: made JPEGs."""
    json: Path | None = None
    """Write all counts to this file, those of each kernel too."""
    rows: tuple[str, ...] = _DEFAULT_ROWS
    """Each is METHOD:MODE, where the mode is eager, compiled or graphs."""

    def __post_init__(self) -> None:
        known = {f"{method}:{mode}" for method in _COMMANDS for mode in _MODES}
        unknown = set(self.rows) - known
        if unknown:
            raise UserError(
                f"--rows names {', '.join(unknown)}. The methods are {', '.join(_COMMANDS)}, "
                f"and the modes {', '.join(_MODES)}."
            )


def count(row: str, scratch: Path) -> dict[str, Any]:
    """Run the script of a METHOD:MODE row on the stub GPU, and return the stub's counts."""
    method, mode = row.split(":")
    script, *flags = _COMMANDS[method].split()
    flags += ["--eval-samples", "8", "--num-workers", "0", "--output-dir", tempfile.mkdtemp(dir=scratch)]
    stub = [str(_ROOT / "tests" / "stub_gpu" / "run.py"), "--mode", "counts", "--json", "counts.json", *_MODES[mode]]
    command = [sys.executable, *stub, "--", str(_ROOT / "scripts" / f"{script}.py"), *flags]
    if subprocess.run(command, cwd=scratch, stdout=sys.stderr).returncode:
        raise UserError(f"Counting {row} failed; its error is above.")
    return json.loads((scratch / "counts.json").read_text())


def table_row(name: str, counts: dict[str, Any]) -> str:
    """Return the counts as a Markdown row under `_HEADER`."""
    # Only the reserved memory covers what CUDA graphs hold.
    memory = f"{counts['reserved_gib']:.1f} reserved" if counts["graph_replays"] else f"{counts['peak_gib']:.1f}"
    modelled_ms = counts["modelled_ms"]
    step_time = f"{modelled_ms['step']:.0f}"
    if modelled_ms["step"] == modelled_ms["host"]:
        step_time += ", host-bound"
    cells = [
        name,
        f"{counts['launches']:,}",
        f"{counts['launches_in_graphs']:,}",
        str(sum(counts["syncs"].values())),
        str(sum(counts["recompiles_by_step"])),
        f"{counts['tflop']:.2f}",
        f"{counts['library_gb']:.0f}",
        f"{counts['other_gb']:.0f}",
        memory,
        step_time,
    ]
    return f"| {' | '.join(cells)} |"


def write_inputs(data: Path | None, scratch: Path) -> None:
    """Write the list of photos, the video features and the pairs that `_COMMANDS` read."""
    photos = islice(cycle(photo_files(data, scratch)), _LISTED_PHOTOS)
    (scratch / "photos.txt").write_text("\n".join(photos))
    made_features.files_and_config({"stored_videos": 256, "frame_width": 1024, "batch_size": 128}, 8, scratch)


def main(counting: Counting) -> None:
    """Count each row, and print it as soon as it is done."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_inputs(counting.data, scratch)
        columns = _HEADER.count("|") - 1
        print(_HEADER)
        print("|---" * columns + "|")
        for row in counting.rows:
            results[row] = count(row, scratch)
            print(table_row(row, results[row]), flush=True)
            if counting.json is not None:
                write_atomically(counting.json, json.dumps(results, indent=2).encode())


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Counting, sys.argv[1:], __doc__), resumable=False)
