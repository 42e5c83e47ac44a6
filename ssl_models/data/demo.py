"""The built-in demo's images: the handwritten digits inside scikit-learn (Alpaydin and Kaynak, UCI, 1998)."""

import io
from functools import partial

import numpy as np
from PIL import Image

from ssl_models.data.images import Images, MemoryStore
from ssl_models.data.listing import Splits

_SIDE = 32
_TEST_IMAGES = 600


def open_demo() -> Splits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    names = [f"digit {row}" for row in range(len(digits.images))]
    store = MemoryStore(names, lambda row: _enlarged(digits.images[row]))
    images = Images.with_class_names(store, np.arange(len(names)), [str(digit) for digit in digits.target])
    train, test = np.split(images.rows, [-_TEST_IMAGES])
    return {"train": partial(images.take, train), "test": partial(images.take, test)}


def _enlarged(ink: np.ndarray) -> bytes:
    """(8, 8) values in 0..16 -> a PNG file."""
    image = Image.fromarray((ink * 255 / 16).astype(np.uint8)).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
