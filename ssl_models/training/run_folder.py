"""A run's folder: its place, and the record of what ran."""

import io
import json
import platform
import re
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ssl_models import __version__
from ssl_models.core.settings.data import is_demo
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.yaml_files import dump_settings
from ssl_models.core.storage import write_atomically

_PACKAGE = Path(__file__).parents[1]
_LONGEST_NAME = 200
_LIBRARIES = ("torch", "torchvision", "accelerate", "timm", "pillow", "numpy", "datasets", "safetensors")


def choose_folder(config: TrainingConfig) -> Path:
    if config.output.output_dir is not None:
        return Path(config.output.output_dir).expanduser().absolute()
    if config.output.resume is not None:
        for parent in Path(config.output.resume).expanduser().absolute().parents:
            if parent.name == "checkpoints":
                return parent.parent
    return default_folder(config.method, config.data.data)


def default_folder(job: str, data: str | None) -> Path:
    name = "demo" if is_demo(data) else Path(data or "").absolute().name
    return Path.cwd() / "runs" / re.sub(r"[^\w.]+", "-", f"{job.lower()}-{name}").strip("-")[:_LONGEST_NAME]


def record_setup(folder: Path, settings: Mapping[str, Any], hardware: Mapping[str, Any]) -> None:
    environment = {
        "ssl_models": __version__,
        "commit": _commit(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "libraries": {name: version(name) for name in _LIBRARIES},
        "hardware": hardware,
        "command": sys.argv,
    }
    write_atomically(folder / "environment.json", json.dumps(environment, indent=2).encode())  # It marks the folder.
    write_atomically(folder / "config.yaml", dump_settings(settings).encode())
    write_atomically(folder / "source.zip", _source())


def _commit() -> str | None:
    """None unless the package runs from its own repository."""
    if (_PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40"]
            return subprocess.check_output(
                command, cwd=_PACKAGE, text=True, stderr=subprocess.DEVNULL, timeout=10
            ).strip()
    return None


def _source() -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.yaml")]):
            archive.write(file, file.relative_to(_PACKAGE.parent))
        if (script := Path(sys.argv[0])).is_file():
            archive.write(script, f"scripts/{script.name}")
    return content.getvalue()
