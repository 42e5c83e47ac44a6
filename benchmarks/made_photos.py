"""JPEGs of ImageNet's usual 500x375 pixels and about 100 kB, cut from the two photos that come with scikit-learn."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from sklearn.datasets import load_sample_images

from ssl_models.data.sources.folders import image_rows, walk


def write_photos(folder: Path, count: int = 32) -> Path:
    folder.mkdir()
    photos, random = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        photo = photos[number % len(photos)]
        top, left = (random.integers(side - kept) for side, kept in zip(photo.shape, (375, 500), strict=False))
        Image.fromarray(photo[top : top + 375, left : left + 500]).save(
            folder / f"{number}.jpg", quality=94, subsampling=0
        )
    return folder


def photo_files(data: Path | None, scratch: Path) -> list[str]:
    """The images in the folder `data`, or else made ones."""
    folder = Path(data or write_photos(scratch / "photos")).absolute()
    paths = sorted(walk(folder))
    return [str(folder / paths[row]) for row in image_rows(paths, folder)]


def write_bands(files: Sequence[str], bands: int, folder: Path) -> list[str]:
    """The photos as uncompressed 16-bit TIFFs of that many bands, and 256x256 pixels."""
    folder.mkdir()
    for number, file in enumerate(files):
        pixels = np.asarray(Image.open(file).convert("RGB").resize((256, 256)))[..., np.arange(bands) % 3]
        tifffile.imwrite(
            folder / f"{number}.tif", pixels * np.uint16(16), photometric="minisblack", planarconfig="contig"
        )
    return [str(file) for file in sorted(folder.iterdir())]
