"""Checks an export by running its snippet in a fresh interpreter, and comparing the results with ours."""

import math
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ANY_KIND, Preprocessing
from ssl_models.core.storage import writing_to
from ssl_models.data.formats.rasters import Raster, read_raster
from ssl_models.data.pixels.shares import shares
from ssl_models.data.views.geometry import centre_crops, resized_crops
from ssl_models.data.views.standardize import Standardize
from ssl_models.data.volumes.opened import facts_of, slice_file
from ssl_models.weights.exports.export import Export, Trained
from ssl_models.weights.exports.preparing import raw_name, takes_scans

LARGEST_ERROR = 1e-4
"""The relative error that passes. Rounding gives about 1e-6, and the smallest known mistake 0.05."""
_LARGEST_PIXEL_ERROR = 1
"""The mean, on a scale of 255. Pillow rounds to whole levels, and a crop that is one pixel off gives over 10."""
_NOT_INSTALLED = 77
"""The exit status of an interpreter that lacks a module which the snippet needs."""
_BEFORE_SNIPPET = """import importlib.util, sys
if not all(map(importlib.util.find_spec, {needs})): sys.exit({status})
"""
_AFTER_SNIPPET = """
results = [x.detach().numpy() if hasattr(x, "detach") else x for x in {results}]
np.savez(sys.argv[1], {raw}, {prepared}, *results)
"""


class _SnippetOutput(NamedTuple):
    raw: np.ndarray
    """The image that the snippet started from, or the slices of its scan."""
    prepared: np.ndarray
    """That image as the network got it before normalisation: (H, W, channels) in 0..255."""
    results: list[np.ndarray]


def check_export(trained: Trained, export: Export, python: str | None) -> float | None:
    """Return the relative error of the other library's features, and refuse an export for which it is too large.

    `python` is the interpreter of --check-with, which must have that library. Without it this interpreter is used,
    and None is returned if the library is not installed.
    """
    preprocessing = trained.metadata.preprocessing
    output = _run_snippet(export, preprocessing, _find_interpreter(python))
    if output is None:
        if python is not None:
            modules = " and ".join(export.modules(preprocessing))
            raise UserError(f"--check-with is {python}, which does not have {modules}.")
        return None
    pixel_error = _pixel_error(preprocessing, output.raw, output.prepared, export.fits_image)
    if pixel_error > _LARGEST_PIXEL_ERROR:
        error = math.inf
    else:
        error = relative_error(trained, output.prepared, *output.results)
    if math.isnan(error) or error > LARGEST_ERROR:
        raise UserError(
            f"{export.needs[0]} gives other features than ours (relative error {error:.1e}), so nothing was written. "
            "This version of it may build the network differently; try another, or another --format."
        )
    return error


def relative_error(trained: Trained, image: np.ndarray, *results: np.ndarray) -> float:
    """Return the largest |theirs - ours| / |ours| among the `results` for one image.

    The image is (H, W, channels) in 0..255, so the normalisation is checked too.
    """
    standardize = Standardize(trained.metadata.preprocessing)
    images = standardize(torch.from_numpy(image).permute(2, 0, 1)[None])
    with torch.no_grad():
        expected = [output.numpy() for output in trained.expected(images.contiguous())]
    if [ours.shape for ours in expected] != [theirs.shape for theirs in results]:
        return math.inf
    errors = [
        np.linalg.norm(theirs - ours) / max(float(np.linalg.norm(ours)), 1e-30)
        for theirs, ours in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))  # Unlike Python's max, it never passes over a NaN.


def _pixel_error(preprocessing: Preprocessing, raw: np.ndarray, prepared: np.ndarray, fits_image: bool) -> float:
    """Return the mean distance, on a scale of 255, between a snippet's (H, W, channels) image and ours from `raw`."""
    levels = _our_levels(raw, preprocessing)
    ours = torch.from_numpy(levels).float().permute(2, 0, 1)[None]
    if fits_image:
        crops = centre_crops(torch.tensor([levels.shape[:2]]), preprocessing)[:, None]
        unflipped = torch.zeros(1, 1, dtype=torch.bool)
        ours = resized_crops(ours, crops, unflipped, preprocessing.image_size, preprocessing.interpolation)
    return float(np.abs(ours[0].permute(1, 2, 0).numpy() - prepared).mean())


def _our_levels(raw: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Return the (H, W, channels) levels in 0..255 that we make of a snippet's image, or of its middle slice."""
    values = preprocessing.values
    if values is None:
        return raw
    raster = read_raster(slice_file(raw, len(raw) // 2, facts_of(raw))) if takes_scans(preprocessing) else Raster(raw)
    # The example's floats stand for a file of the type that the network has learned from.
    return 255 * shares(raster, replace(values, kind=ANY_KIND))


def _find_interpreter(python: str | None) -> str:
    """Return the interpreter's absolute path, since it is started in another folder."""
    if python is None:
        return str(Path(sys.executable).absolute())
    on_path = shutil.which(Path(python).expanduser())
    return str(Path(on_path or python).absolute())


def _run_snippet(export: Export, preprocessing: Preprocessing, interpreter: str) -> _SnippetOutput | None:
    """Run the snippet on a temporary copy of the export. Return None if the interpreter lacks a module for it."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as working_folder:
        with writing_to(Path(folder)):
            for name, content in export.files.items():
                Path(folder, name).write_bytes(content)
        program = _checking_program(export, preprocessing, folder)
        output_file = Path(working_folder, "result.npz")
        command = [interpreter, "-c", program, str(output_file)]
        try:
            process = subprocess.run(command, cwd=working_folder, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise UserError(f"--check-with is {interpreter}, which cannot be run: {error.strerror}.") from None
        if process.returncode == _NOT_INSTALLED:
            return None
        if process.returncode or not output_file.exists():
            last_lines = "\n".join(f"  {line}" for line in process.stderr.strip().splitlines()[-3:])
            raise UserError(
                f"{export.needs[0]} failed to run the export, so nothing was written:\n{last_lines}\n"
                "Fix that installation, or add --no-check."
            )
        with np.load(output_file) as arrays:
            raw, prepared, *results = (arrays[f"arr_{index}"] for index in range(len(arrays)))
    return _SnippetOutput(raw, prepared, results)


def _checking_program(export: Export, preprocessing: Preprocessing, folder: str) -> str:
    """Return the snippet as a program that saves its image and results into the file that its argument names."""
    before = _BEFORE_SNIPPET.format(needs=export.modules(preprocessing), status=_NOT_INSTALLED)
    after = _AFTER_SNIPPET.format(
        results=export.results,
        raw=raw_name(preprocessing, export.fits_image),
        prepared="levels" if preprocessing.values else "rgb",
    )
    return before + export.snippet(repr(folder), preprocessing) + after
