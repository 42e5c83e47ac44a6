"""Images whose classes any features tell apart."""

import numpy as np
from PIL import Image

from support.files import picture

CLASSES = ("=red", "blue sky", "green")
"""In the order of the logits. A spreadsheet would take the first for a formula."""
CHANNELS = {"=red": 0, "green": 1, "blue sky": 2}
TUNING = "--epochs 3 --batch-size 16 --log-every-steps 1"


def tinted(seed, *names):
    """A picture in which the channels of these classes are bright, and the others dark."""
    pixels = np.asarray(picture(seed)) // 4
    pixels[..., [CHANNELS[name] for name in names]] += 180
    return Image.fromarray(pixels)


def write_tinted(folder, per_class, first_seed=0):
    for number in range(3 * per_class):
        name = CLASSES[number % 3]
        (folder / name).mkdir(parents=True, exist_ok=True)
        tinted(first_seed + number, name).save(folder / name / f"{number:03}.png")
    return folder
