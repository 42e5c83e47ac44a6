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
_DENSE += " --image-size 448 576 --batch-size 2"
_COMMANDS = {
    "clove": f"pretrain_clove --config imagenet_200ep {_PHOTOS}",
    "barlow_twins": f"pretrain_barlow_twins --config imagenet --projector-widths 2048 4096 8192 {_PHOTOS}",
    "vicreg": f"pretrain_vicreg --backbone resnet50 {_PHOTOS}",
    "dinov2": f"pretrain_dinov2 {_VIT} --data photos.txt --batch-size 128",
    "distill": f"distill --teacher facebook/dinov2-small --backbone resnet50 {_PHOTOS}",
    "pgt": f"train_multitask --architecture pgt {_DENSE}",
    "tit": f"train_multitask --architecture tit {_DENSE}",
    "tca": "train_tca --config vcdb_fork --data features.hdf5 --pairs pairs.csv",
}
_MODES = {"eager": [], "compiled": ["--compile", "default"], "graphs": ["--compile", "reduce-overhead"]}
_PRETRAINING = ("clove", "barlow_twins", "vicreg", "dinov2", "distill")
_USUAL = tuple(f"{method}:{mode}" for method in _PRETRAINING for mode in ("eager", "compiled"))
_HEADER = "| bf16, with the views | launches | in CUDA graphs | syncs | recompiles | TFLOP | library GB | other GB "
_HEADER += "| peak GiB | modelled ms |"


@dataclass(frozen=True, kw_only=True)
class Counting:
    data: Path | None = None
    """A folder of photos, repeated as often as needed. Unset: made JPEGs."""
    json: Path | None = None
    """Write all counts to this file, those of each kernel too."""
    rows: tuple[str, ...] = (*_USUAL, "pgt:eager", "pgt:graphs", "tit:graphs", "tca:compiled")
    """Each is METHOD:MODE, where the mode is eager, compiled or graphs."""

    def __post_init__(self) -> None:
        if unknown := set(self.rows) - {f"{method}:{mode}" for method in _COMMANDS for mode in _MODES}:
            raise UserError(
                f"--rows names {', '.join(unknown)}. The methods are {', '.join(_COMMANDS)}, "
                f"and the modes {', '.join(_MODES)}."
            )


def count(row: str, scratch: Path) -> dict[str, Any]:
    method, mode = row.split(":")
    script, *flags = _COMMANDS[method].split()
    flags += ["--eval-samples", "8", "--num-workers", "0", "--output-dir", tempfile.mkdtemp(dir=scratch)]
    stub = [str(_ROOT / "tests" / "stub_gpu" / "run.py"), "--mode", "counts", "--json", "counts.json", *_MODES[mode]]
    command = [sys.executable, *stub, "--", str(_ROOT / "scripts" / f"{script}.py"), *flags]
    if subprocess.run(command, cwd=scratch, stdout=sys.stderr).returncode:
        raise UserError(f"Counting {row} failed; its error is above.")
    return json.loads((scratch / "counts.json").read_text())


def table_row(name: str, found: dict[str, Any]) -> str:
    ms = found["modelled_ms"]
    # Only the reserved memory covers what CUDA graphs hold.
    memory = f"{found['reserved_gib']:.1f} reserved" if found["graph_replays"] else f"{found['peak_gib']:.1f}"
    return (
        f"| {name} | {found['launches']:,} | {found['launches_in_graphs']:,} | {sum(found['syncs'].values())} "
        f"| {sum(found['recompiles_by_step'])} | {found['tflop']:.2f} | {found['library_gb']:.0f} "
        f"| {found['other_gb']:.0f} | {memory} | {ms['step']:.0f}{', host-bound' * (ms['step'] == ms['host'])} |"
    )


def main(counting: Counting) -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "photos.txt").write_text("\n".join(islice(cycle(photo_files(counting.data, scratch)), 2240)))
        made_features.files_and_config({"stored_videos": 256, "frame_width": 1024, "batch_size": 128}, 8, scratch)
        print(f"{_HEADER}\n{'|---' * (_HEADER.count('|') - 1)}|")
        for row in counting.rows:
            results[row] = count(row, scratch)
            print(table_row(row, results[row]), flush=True)
            if counting.json is not None:
                write_atomically(counting.json, json.dumps(results, indent=2).encode())


if __name__ == "__main__":
    run_command(main, lambda: parse_flags(Counting, sys.argv[1:], __doc__), resumable=False)
