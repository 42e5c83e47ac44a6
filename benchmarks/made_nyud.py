"""Photos laid out as NYUD-v2 is, with labels made from their colours: files of the same kinds and size to time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

_WIDTH, _HEIGHT, _DISTINCT = 560, 425, 16


def write_nyud(photos: Sequence[str], count: int, root: Path) -> list[str]:
    """Returns the `count` training images. All but the first few are links."""
    kinds = {"images": "png", "segmentation": "png", "edge": "png", "normals": "png", "depth": "npy"}
    for folder in (*kinds, "gt_sets"):
        (root / folder).mkdir(parents=True)
    distinct = min(len(photos), _DISTINCT)
    for index in range(count):
        made = _sample(photos[index]) if index < distinct else {}
        for folder, ending in kinds.items():
            file = root / folder / f"{index}.{ending}"
            if not made:
                file.symlink_to(f"{index % distinct}.{ending}")
            elif ending == "npy":
                np.save(file, made[folder])
            else:
                Image.fromarray(made[folder]).save(file, compress_level=3)
    (root / "gt_sets" / "train.txt").write_text("\n".join(map(str, range(count))))
    (root / "gt_sets" / "val.txt").write_text("0")
    return [str(root / "images" / f"{index}.png") for index in range(count)]


def _sample(photo: str) -> dict[str, np.ndarray]:
    image = Image.open(photo).convert("RGB").resize((_WIDTH, _HEIGHT))
    smooth = np.asarray(image.resize((20, 15)).resize(image.size, Image.Resampling.BICUBIC))
    classes = (smooth // 86 @ [1, 3, 9]).astype(np.uint8)
    return {
        "images": np.asarray(image),
        "segmentation": classes,
        "edge": ((classes != np.roll(classes, 1, 0)) | (classes != np.roll(classes, 1, 1))) * np.uint8(255),
        "normals": smooth,
        "depth": smooth.mean(2, dtype=np.float32) / 30,
    }
