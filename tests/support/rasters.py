"""Scientific images, written by the libraries that users write them with."""

import io
from pathlib import Path

import numpy as np
import pydicom
import tifffile

from ssl_models.core.settings.data import DataConfig
from ssl_models.data.sources.opening import open_source
from support.files import picture

DICOM = Path(pydicom.__file__).parent / "data" / "test_files"


def grey(seed, width=40, height=36):
    return np.asarray(picture(seed, width, height))[..., 0]


def with_noise(pixels, bands, at, seed=0):
    """Only the band `at`, counted from 0, holds the picture."""
    values = np.random.default_rng(seed).integers(900, 1100, (*pixels.shape, bands)).astype(np.uint16)
    values[..., at] = pixels.astype(np.uint16) * 12
    return values


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def write_tiff(file, values, nodata=None, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 3 and values.shape[2] > 4:
        options = {"photometric": "minisblack", "planarconfig": "contig", **options}
    tifffile.imwrite(file, values, extratags=[] if nodata is None else [(42113, "s", 0, str(nodata))], **options)
    return file


def write_rasters(folder, count, change=lambda x: with_noise(x, 5, 3), **options):
    """In two classes. `change` goes from (H, W) bytes to the stored values."""
    for index in range(count):
        write_tiff(folder / ("cat", "dog")[index % 2] / f"{index:03}.tif", change(grey(index)), **options)
    return folder


def opened(location, **settings):
    return open_source(str(location), DataConfig(**settings)).splits[""]()
