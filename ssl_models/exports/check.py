"""The proof of an export: its own snippet, run in a fresh interpreter, against our features."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from ssl_models.data.views import Standardize
from ssl_models.errors import UserError
from ssl_models.exports.export import Export, Trained

_NOT_INSTALLED = 77
_BEFORE = "import importlib.util, sys\nif not all(map(importlib.util.find_spec, {needs})): sys.exit({status})\n"
_AFTER = (
    "np.savez(sys.argv[1], rgb=rgb, features=features.detach().numpy() if hasattr(features, 'detach') else features)\n"
)


def feature_error(trained: Trained, export: Export, folder: Path, python: str) -> float | None:
    """The relative error of the consumer's features; None if `python` does not have the consumer."""
    program = _BEFORE.format(needs=export.needs, status=_NOT_INSTALLED) + export.snippet(repr(str(folder))) + _AFTER
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.npz")
        try:
            ran = subprocess.run(
                [python, "-c", program, result], cwd=scratch, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise UserError(f"--check-with is {python}, which cannot be run: {error.strerror}.") from None
        if ran.returncode == _NOT_INSTALLED:
            return None
        if ran.returncode or not result.exists():
            ending = "\n".join(f"  {line}" for line in ran.stderr.strip().splitlines()[-3:])
            raise UserError(
                f"{export.needs[0]} failed to run the export, so nothing was written:\n{ending}\n"
                "Mend that installation, or add --no-check."
            )
        with np.load(result) as found:
            return relative_error(trained, found["rgb"], found["features"])


def relative_error(trained: Trained, rgb: np.ndarray, features: np.ndarray) -> float:
    """|theirs - ours| / |ours| for one (S, S, 3) uint8 image, so that the preprocessing is checked too."""
    images = Standardize(trained.description.preprocessing)(torch.from_numpy(rgb).permute(2, 0, 1)[None])
    with torch.no_grad():
        ours = trained.backbone.forward_features(images.contiguous()).numpy()
    if ours.shape != features.shape:
        return float("inf")
    return float(np.linalg.norm(features - ours) / max(float(np.linalg.norm(ours)), 1e-30))
