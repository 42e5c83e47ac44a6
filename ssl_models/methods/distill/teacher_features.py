"""The teacher's features of whole images, which a run computes once and keeps in its folder."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.gpu_transfer import send_without_waiting
from ssl_models.data.loading.loader import Loading
from ssl_models.data.splits.fingerprints import fingerprint
from ssl_models.data.stores import Rows
from ssl_models.data.views.centre_view import CentreView
from ssl_models.evaluation.passes import Passes, evaluating
from ssl_models.methods.distill.build import DistillSetup
from ssl_models.weights.files import read_metadata, read_weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FEATURES_FOLDER = "teacher_features"


def is_known(rows: Tensor) -> Tensor:
    """Return (N,) booleans: which of the (N, D) rows of a `TeacherFeatures` hold an image's features."""
    return rows.any(1)


class TeacherFeatures:
    """Rows of the teacher's pooled features, on the host. All processes ask together, except for `of_batch`.

    A row of zeros stands for an image that could not be read, and is no feature: see `is_known`. The teacher's network
    is moved to the device.

    Args:
        setup: Gives the teacher and the data.
        run_folder: The run's folder, in which the features are kept.
        loading: The run's `loading`.
    """

    def __init__(self, setup: DistillSetup[Any], run_folder: Path, loading: Loading) -> None:
        self._teacher = setup.teacher
        self._train = setup.data.train
        self._folder = run_folder / FEATURES_FOLDER
        self._loading = loading
        self._holds_all_training = setup.config.teaching.cache_teacher
        self._plain_view = CentreView(self._teacher.preprocessing).to(loading.device)
        batch_size = setup.config.monitor.eval_batch_size
        self._passes = Passes(self._teacher.network, loading, batch_size, setup.data.canvas_size, setup.data.value_map)
        self._teacher.network.to(loading.device, memory_format=torch.channels_last)

    @cached_property
    def of_training(self) -> Tensor:
        """The features of all training images."""
        return self.of(self._train, "training")

    def of_batch(self, batch: ImageBatch) -> Tensor:
        """Return the features of a training batch, on the device.

        An image that could not be read for the cache has been read now, and so the teacher embeds it now.
        """
        rows = self.of_training[batch.indices]
        is_missing = ~is_known(rows)
        if is_missing.any():
            with evaluating(self._teacher.network):
                embedded = self._embed(batch).to("cpu", rows.dtype)
            rows[is_missing] = embedded[is_missing]
            self.of_training[batch.indices] = rows
        return send_without_waiting(rows, self._loading.device)

    def of_some_training(self, images: Images, name: str) -> Tensor:
        """Return the features of a part of the training images, from those of all if the run holds them."""
        if not self._holds_all_training:
            return self.of(images, name)
        order = np.argsort(self._train.rows)
        positions = order[np.searchsorted(self._train.rows, images.rows, sorter=order)]
        return self.of_training[positions]

    def of(self, images: Images, name: str) -> Tensor:
        """Return the features of `images`, from the file of that `name` if it holds this teacher's for these images."""
        file = self._folder / f"{name}.safetensors"
        teacher_key = f"{self._teacher.digest} {self._teacher.preprocessing.to_json()} {self._passes.canvas_size}"
        images_key = on_main(lambda: fingerprint(images, self._passes.value_map))
        metadata = {"format_version": str(FORMAT_VERSION), "of": f"{teacher_key} {images_key}"}
        is_stored = on_main(lambda: _has_metadata(file, metadata))
        if is_stored:
            tensors, _ = read_weights(file)
            rows = tensors["features"]
        else:
            log.info(f"The teacher embeds {len(images):,} {name} images, once.")
            rows = self._embed_all(images)

        # A read error may have passed since, as one of a network file system does.
        has_new_rows = not is_stored
        for indices, features in self._stream(images, np.flatnonzero(~is_known(rows).numpy())):
            rows[indices] = features
            has_new_rows = True
        if has_new_rows:
            on_main(lambda: write_atomically(file, safetensors.torch.save({"features": rows}, metadata)))
        return rows

    def _embed_all(self, images: Images) -> Tensor:
        rows = None
        for indices, features in self._stream(images, np.arange(len(images))):
            if rows is None:
                rows = features.new_zeros(len(images), features.shape[1])
            rows[indices] = features
        if rows is None:
            raise self._passes.nothing_readable(images)
        return rows

    def _stream(self, images: Images, samples: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        for indices, features in self._passes.stream(images, self._embed, samples):
            if not features.isfinite().all():
                raise UserError("The teacher's features are not finite. Under fp16, use bf16 or float32.")
            yield indices, features

    def _embed(self, batch: ImageBatch) -> Tensor:
        images = self._plain_view(batch)
        with self._loading.autocast():
            return self._teacher.network(images)


def _has_metadata(file: Path, metadata: dict[str, str]) -> bool:
    with suppress(UserError):  # It is missing or damaged.
        return read_metadata(file) == metadata
    return False
