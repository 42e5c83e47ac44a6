"""The built-in demo: the handwritten digits that come with scikit-learn, so that nothing is downloaded."""

import io
from functools import partial

import numpy as np
from PIL import Image

from ssl_models.data.images import Images
from ssl_models.data.index import Splits
from ssl_models.data.stores import MemoryStore

_SIDE = 32
_TEST_IMAGES = 600
_FULL_INK = 16


def open_demo() -> Splits:
    """Return the digits as the splits "train" and "test"."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    names = [f"digit {row}" for row in range(len(digits.images))]
    store = MemoryStore(names, lambda row: _enlarged_png(digits.images[row]))
    images = Images.with_class_names(store, np.arange(len(names)), [str(digit) for digit in digits.target])
    train_rows, test_rows = np.split(images.rows, [-_TEST_IMAGES])
    return {"train": partial(images.take, train_rows), "test": partial(images.take, test_rows)}


def _enlarged_png(ink: np.ndarray) -> bytes:
    """Return a PNG file of a digit's (8, 8) values, which lie in 0..16."""
    levels = (ink * 255 / _FULL_INK).astype(np.uint8)
    image = Image.fromarray(levels).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
