"""Write a trained backbone for another library, with the settings and a snippet that it needs there.

python scripts/export_weights.py --weights RUN --format torchvision --output-dir FOLDER

Where that library is installed, the snippet is run and its features are compared with ours.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ssl_models.config.command_line import parse_flags
from ssl_models.config.fields import refuse_unused, require_range
from ssl_models.console import is_main_process
from ssl_models.training.command import run_command


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    weights: str
    """A run's folder, its backbone/ or best/, a checkpoint's folder, a model.safetensors of these, or a Hub id."""

    format: Literal["timm", "torchvision", "transformers", "detectron2", "mmdetection", "onnx"]
    """The library that will load it."""

    output_dir: str
    """Where the files are written. Nothing else in it is overwritten."""

    network: Literal["student", "teacher"] | None = None
    """Which of a run's two backbones. Unset: the one that it scored, which is CLoVE's student and DINOv2's teacher."""

    output_stride: int | None = None
    """Export the same weights at this stride, such as 32 for a library that cannot dilate. Unset: as trained."""

    check: bool = True
    """Compare the library's features with ours, if it is installed."""

    check_with: str | None = None
    """The Python program of the environment that has the library. Unset: this one."""

    def __post_init__(self) -> None:
        require_range(self, "output_stride", low=1, high=64)
        if not self.check:
            refuse_unused(self, "check_with", "--check")


def main(config: ExportConfig) -> None:
    from ssl_models.exports.export import open_trained
    from ssl_models.exports.writing import write_export

    trained = open_trained(config.weights, config.network, config.output_stride)
    folder = Path(config.output_dir).expanduser().absolute()
    write_export(trained, config.format, folder, config.check, config.check_with)


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(ExportConfig, sys.argv[1:], __doc__), resumable=False)
