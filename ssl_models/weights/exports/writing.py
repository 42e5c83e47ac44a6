"""From a format's name to a folder, checked by running its own snippet in a fresh interpreter."""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssl_models.core.errors import UserError
from ssl_models.core.migrations.weights import crop_of_export
from ssl_models.core.outputs import check_folder, claim_folder
from ssl_models.core.preprocessing import Crop, Preprocessing
from ssl_models.core.storage import write_atomically, writing_to
from ssl_models.data.formats.rasters import Raster
from ssl_models.data.pixels.shares import shares
from ssl_models.data.views.geometry import centre_crops, resized_crops
from ssl_models.data.views.random_views import Standardize
from ssl_models.weights.card import tile_advice
from ssl_models.weights.exported import FORMAT_VERSION, RECORD_FILE
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.preparing import raw_name
from ssl_models.weights.exports.to_detectron2 import to_detectron2
from ssl_models.weights.exports.to_mmdetection import to_mmdetection
from ssl_models.weights.exports.to_onnx import to_onnx
from ssl_models.weights.exports.to_timm import to_timm
from ssl_models.weights.exports.to_torchvision import to_torchvision
from ssl_models.weights.exports.to_transformers import to_transformers
from ssl_models.weights.files import digest

log = logging.getLogger(__name__)

FORMATS: dict[str, Callable[[Trained], Export]] = {
    "timm": to_timm,
    "torchvision": to_torchvision,
    "transformers": to_transformers,
    "detectron2": to_detectron2,
    "mmdetection": to_mmdetection,
    "onnx": to_onnx,
}
DETECTION_FORMATS = ("detectron2", "mmdetection")
"""Their own loaders take whole images of any size."""
LARGEST_ERROR = 1e-4
"""Rounding gives about 1e-6, and the smallest known mistake 0.05."""
_LARGEST_PIXEL_ERROR = 1
"""The mean, on a scale of 255. Pillow rounds to whole levels, and a crop that is one pixel off gives over 10."""
_COMMENT_WIDTH = 100
_NOT_INSTALLED = 77
_BEFORE = "import importlib.util, sys\nif not all(map(importlib.util.find_spec, {needs})): sys.exit({status})\n"
_AFTER = """
results = [x.detach().numpy() if hasattr(x, "detach") else x for x in {results}]
np.savez(sys.argv[1], {raw}, {prepared}, *results)
"""


def write_export(
    trained: Trained, name: str, folder: Path, check: bool, python: str | None, crop: Crop | None = None
) -> None:
    """Without a `crop`, the export keeps that of the same export in `folder`, or else of the weights."""
    values, channels = trained.description.preprocessing.values, trained.description.backbone.channels
    if values and name not in ("timm", "onnx", *["torchvision"] * (channels == 3)):
        reason = "RGB" if name == "torchvision" else "8-bit RGB photos"
        raise trained.refuse(name, f"it takes {channels} channel(s) of {values.kind}, and that library takes {reason}")
    fits_image = name not in DETECTION_FORMATS
    if fits_image:
        preprocessing = trained.description.preprocessing.with_crop(crop or _stored_crop(folder))
        trained = replace(trained, description=replace(trained.description, preprocessing=preprocessing))
    export = replace(FORMATS[name](trained), fits_image=fits_image)
    if trained.description.tile_size:
        export = replace(export, notes=[*export.notes, tile_advice(trained.description.tile_size)])
    write_files(trained, export, {"format": name}, folder, check, python)


def _stored_crop(folder: Path) -> Any:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        return crop_of_export(json.loads((folder / RECORD_FILE).read_bytes()))
    return None


def write_files(
    trained: Trained, export: Export, kind: Mapping[str, Any], folder: Path, check: bool, python: str | None
) -> None:
    """Nothing is written unless the consumer, where it is installed, gives our results. `kind` goes into the record."""
    preprocessing = trained.description.preprocessing
    example = export.snippet("str(Path(__file__).parent)", preprocessing, "from pathlib import Path\n\n")
    comments = "".join(f"# {line}\n" for note in export.notes for line in textwrap.wrap(note, _COMMENT_WIDTH))
    files = {**export.files, "example.py": (comments + example).encode()}
    _refuse_another_export(folder, trained, kind)
    record = {"format_version": FORMAT_VERSION, **kind, "digest": digest(trained.tensors, trained.description)}

    if python is not None and export.why_unchecked:
        raise UserError(f"--check-with cannot check this export, as {export.why_unchecked}. Leave it out.")
    error = _check(trained, export, python) if check and not export.why_unchecked else None
    record |= {"relative_error": error, "backbone": trained.description.backbone.to_json()}
    record |= {"preprocessing": trained.description.preprocessing.to_json()}
    record |= {"origins": trained.description.to_json()["origins"]} if trained.description.origins else {}
    record |= {"notes": export.notes} if export.notes else {}
    # The record comes first, so that the same command can finish an export that was cut short.
    with claim_folder(folder, "an export"):
        for file, content in {RECORD_FILE: json.dumps(record, indent=2).encode(), **files}.items():
            write_atomically(folder / file, content)
    snippet = export.snippet(repr(str(folder)), preprocessing)
    log.info(f"Wrote {', '.join(files)} into {folder}. To use it:\n\n{snippet}")
    for origin in trained.description.origins:
        log.info(f"Derived from {origin['name']} ({origin['role']}), whose licence is {origin['licence']}.")
    for note in export.notes:
        log.info(note)
    if error is not None:
        log.info(f"Checked in {export.needs[0]}: the relative error is {error:.1e}.")
    elif check and export.why_unchecked:
        log.info(f"Not checked, as {export.why_unchecked}.")
    elif check:
        log.info(f"Not checked, as {export.needs[0]} is not installed here. --check-with takes a Python that has it.")


def _check(trained: Trained, export: Export, python: str | None) -> float | None:
    program = sys.executable if python is None else shutil.which(Path(python).expanduser()) or python
    with tempfile.TemporaryDirectory() as scratch:
        with writing_to(Path(scratch)):
            for file, content in export.files.items():
                Path(scratch, file).write_bytes(content)
        error = feature_error(trained, export, Path(scratch), str(Path(program).absolute()))
    if error is None and python is not None:
        raise UserError(f"--check-with is {python}, which does not have {' and '.join(export.modules)}.")
    if error is not None and not error <= LARGEST_ERROR:
        raise UserError(
            f"{export.needs[0]} gives other features than ours (relative error {error:.1e}), so nothing was written. "
            "This version of it may build the network differently; try another, or another --format."
        )
    return error


def _refuse_another_export(folder: Path, trained: Trained, kind: Mapping[str, Any]) -> None:
    """The same export again may replace itself."""
    check_folder(folder, "an export")
    with suppress(OSError, ValueError):
        earlier = json.loads((folder / RECORD_FILE).read_bytes())
        wanted = {**kind, "digest": digest(trained.tensors, trained.description, earlier.get("digest"))}
        if not earlier.items() >= wanted.items():
            raise UserError(f"{folder} already holds another export. Give another --output-dir.")


def feature_error(trained: Trained, export: Export, folder: Path, python: str) -> float | None:
    """The relative error of the consumer's features; None if `python` does not have the consumer."""
    preprocessing = trained.description.preprocessing
    program = _BEFORE.format(needs=export.modules, status=_NOT_INSTALLED)
    program += export.snippet(repr(str(folder)), preprocessing)
    program += _AFTER.format(
        results=export.results,
        raw=raw_name(preprocessing, export.fits_image),
        prepared="levels" if preprocessing.values else "rgb",
    )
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
                "Fix that installation, or add --no-check."
            )
        with np.load(result) as found:
            raw, prepared, *results = (found[f"arr_{at}"] for at in range(len(found)))
    if pixel_error(preprocessing, raw, prepared, export.fits_image) > _LARGEST_PIXEL_ERROR:
        return float("inf")
    return relative_error(trained, prepared, *results)


def pixel_error(preprocessing: Preprocessing, raw: np.ndarray, prepared: np.ndarray, fits_image: bool) -> float:
    """Return the mean distance, on a scale of 255, between a snippet's (H, W, channels) image and ours from `raw`."""
    levels = 255 * shares(Raster(raw), preprocessing.values) if preprocessing.values else raw
    ours = torch.from_numpy(levels).float().permute(2, 0, 1)[None]
    if fits_image:
        crops = centre_crops(torch.tensor([raw.shape[:2]]), preprocessing)[:, None]
        unflipped = torch.zeros(1, 1, dtype=torch.bool)
        ours = resized_crops(ours, crops, unflipped, preprocessing.image_size, preprocessing.interpolation)
    return float(np.abs(ours[0].permute(1, 2, 0).numpy() - prepared).mean())


def relative_error(trained: Trained, image: np.ndarray, *results: np.ndarray) -> float:
    """The largest |theirs - ours| / |ours| for one (H, W, channels) image in 0..255, which checks normalisation too."""
    images = Standardize(trained.description.preprocessing)(torch.from_numpy(image).permute(2, 0, 1)[None])
    with torch.no_grad():
        expected = [x.numpy() for x in trained.expected(images.contiguous())]
    if [x.shape for x in expected] != [x.shape for x in results]:
        return float("inf")
    pairs = zip(results, expected, strict=True)
    return float(
        np.max([np.linalg.norm(theirs - ours) / max(float(np.linalg.norm(ours)), 1e-30) for theirs, ours in pairs])
    )
