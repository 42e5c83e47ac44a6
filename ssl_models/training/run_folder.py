"""A run's folder: its place, and the record of what ran."""

import io
import json
import platform
import re
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ssl_models.core.settings.data import is_demo
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.yaml_files import dump_settings
from ssl_models.core.storage import write_atomically
from ssl_models.core.version import __version__

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]
_LONGEST_NAME = 200
_LIBRARIES = ("torch", "torchvision", "accelerate", "timm", "pillow", "numpy", "datasets", "safetensors")


def choose_folder(config: TrainingConfig) -> Path:
    """Return --output-dir, else the run that --resume lies in, else the default folder."""
    if config.output.output_dir is not None:
        return Path(config.output.output_dir).expanduser().absolute()
    if config.output.resume is not None:
        for parent in Path(config.output.resume).expanduser().absolute().parents:
            if parent.name == "checkpoints":
                return parent.parent
    return default_folder(config.method, config.data.data)


def default_folder(job: str, data: str | None) -> Path:
    """Return runs/JOB-DATA in the working directory, with a name that any file system takes."""
    data_name = "demo" if is_demo(data) else Path(data or "").absolute().name
    name = re.sub(r"[^\w.]+", "-", f"{job.lower()}-{data_name}").strip("-")
    return Path.cwd() / "runs" / name[:_LONGEST_NAME]


def record_setup(folder: Path, settings: Mapping[str, Any], hardware: Mapping[str, Any]) -> None:
    """Write the versions, the hardware, the settings and the source with which a run begins or resumes."""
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
    """Return the package's git commit, or None unless it runs from its own repository."""
    if not (PACKAGE_FOLDER.parent / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        output = subprocess.check_output(command, cwd=PACKAGE_FOLDER, text=True, stderr=subprocess.DEVNULL, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.strip()


def _source() -> bytes:
    """Return a zip file of the package's source and recipes, and of the running script."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(PACKAGE_FOLDER.rglob("*")):
            if file.suffix in (".py", ".pyi", ".yaml"):
                archive.write(file, file.relative_to(PACKAGE_FOLDER.parent))
        script = Path(sys.argv[0])
        if script.is_file():
            archive.write(script, f"scripts/{script.name}")
    return content.getvalue()
