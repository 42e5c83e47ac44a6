"""Fixed samples of a split, and copies of it in memory."""

from typing import TypeVar

import numpy as np

from ssl_models.core.distributed import local_process_count
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.images import UNLABELLED, Images

ImagesT = TypeVar("ImagesT", bound=Images)


def fixed_subset(images: ImagesT, most: int) -> ImagesT:
    """Return up to `most` of the images in a fixed random order, so that the first few are not all of one class."""
    return images.take(permutation(len(images), Purpose.SUBSET)[:most])


def knn_bank(train: Images, most: int) -> Images:
    """Return the labelled training images with which a run's k-NN score compares the others."""
    labelled = train.take(np.flatnonzero(train.labels != UNLABELLED))
    return fixed_subset(labelled, most)


def cached_if_wanted(config: DataConfig, train: ImagesT, evaluation: ImagesT | None) -> tuple[ImagesT, ImagesT | None]:
    """Return both splits, read into memory if --cache-in-memory is given."""
    if not config.cache_in_memory:
        return train, evaluation
    train = train.in_memory(local_process_count())
    evaluation = evaluation.in_memory(local_process_count()) if evaluation else None
    return train, evaluation
