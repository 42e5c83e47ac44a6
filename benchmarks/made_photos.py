"""JPEGs of ImageNet's usual 500x375 pixels and about 100 kB, cut from the two photos that come with scikit-learn."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from sklearn.datasets import load_sample_images

from ssl_models.data.sources.folders import image_rows, walk

_HEIGHT = 375
_WIDTH = 500


def write_photos(folder: Path, count: int = 32) -> Path:
    """Write `count` JPEGs into the new `folder`, and return it."""
    folder.mkdir()
    photos = load_sample_images().images
    random = np.random.default_rng(0)
    for number in range(count):
        photo = photos[number % len(photos)]
        top = random.integers(photo.shape[0] - _HEIGHT)
        left = random.integers(photo.shape[1] - _WIDTH)
        crop = Image.fromarray(photo[top : top + _HEIGHT, left : left + _WIDTH])
        crop.save(folder / f"{number}.jpg", quality=94, subsampling=0)
    return folder


def photo_files(data: Path | None, scratch: Path) -> list[str]:
    """Return the paths of the images in the folder `data`, or else of ones made in `scratch`."""
    folder = Path(data or write_photos(scratch / "photos")).absolute()
    paths = sorted(walk(folder))
    return [str(folder / paths[row]) for row in image_rows(paths, folder)]


def write_bands(files: Sequence[str], bands: int, folder: Path) -> list[str]:
    """Write the photos as uncompressed 16-bit TIFFs of 256x256 pixels and `bands` bands, and return the paths."""
    folder.mkdir()
    for number, file in enumerate(files):
        rgb = np.asarray(Image.open(file).convert("RGB").resize((256, 256)))
        pixels = rgb[..., np.arange(bands) % 3] * np.uint16(16)
        tifffile.imwrite(folder / f"{number}.tif", pixels, photometric="minisblack", planarconfig="contig")
    return [str(file) for file in sorted(folder.iterdir())]
