"""Photos laid out as NYUD-v2 is, with labels made from their colours: files of the same kinds and size to time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

_WIDTH = 560
_HEIGHT = 425
_DISTINCT_SAMPLES = 16
_SUFFIX_OF_FOLDER = {"images": "png", "segmentation": "png", "edge": "png", "normals": "png", "depth": "npy"}


def write_nyud(photos: Sequence[str], count: int, root: Path) -> list[str]:
    """Write `count` training samples below `root`, and return their images. All but the first few are links."""
    for folder in (*_SUFFIX_OF_FOLDER, "gt_sets"):
        (root / folder).mkdir(parents=True)
    distinct = min(len(photos), _DISTINCT_SAMPLES)
    for index in range(count):
        arrays = _make_sample(photos[index]) if index < distinct else None
        for folder, suffix in _SUFFIX_OF_FOLDER.items():
            file = root / folder / f"{index}.{suffix}"
            if arrays is None:
                file.symlink_to(f"{index % distinct}.{suffix}")
            elif suffix == "npy":
                np.save(file, arrays[folder])
            else:
                Image.fromarray(arrays[folder]).save(file, compress_level=3)
    (root / "gt_sets" / "train.txt").write_text("\n".join(map(str, range(count))))
    (root / "gt_sets" / "val.txt").write_text("0")
    return [str(root / "images" / f"{index}.png") for index in range(count)]


def _make_sample(photo: str) -> dict[str, np.ndarray]:
    """Return the image and its made-up labels, by their folders."""
    image = Image.open(photo).convert("RGB").resize((_WIDTH, _HEIGHT))
    blurred = np.asarray(image.resize((20, 15)).resize(image.size, Image.Resampling.BICUBIC))
    classes = (blurred // 86 @ [1, 3, 9]).astype(np.uint8)  # Three levels of each colour give 27 classes.
    is_edge = (classes != np.roll(classes, 1, 0)) | (classes != np.roll(classes, 1, 1))
    return {
        "images": np.asarray(image),
        "segmentation": classes,
        "edge": np.where(is_edge, 255, 0).astype(np.uint8),
        "normals": blurred,
        "depth": blurred.mean(2, dtype=np.float32) / 30,
    }
