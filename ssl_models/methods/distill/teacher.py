"""The teacher, and its features of whole images, which a run computes once and keeps in its folder."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ssl_models.backbones.building import BackboneSpec, choose_channels, create_backbone, fit_size
from ssl_models.backbones.features import patch_misfit, patch_of
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.training import BackboneConfig
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images, Rows
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.loader import Loading
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.splits.fingerprints import fingerprint
from ssl_models.data.views.random_views import CentreView
from ssl_models.evaluation.passes import Passes, evaluating
from ssl_models.methods.distill import gradients
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.nn.frozen import freeze
from ssl_models.weights import start
from ssl_models.weights.files import ModelMetadata, digest, read_metadata, read_weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FEATURES_FOLDER = "teacher_features"


@dataclass(frozen=True, kw_only=True)
class Teacher:
    network: Any
    preprocessing: Preprocessing
    location: str
    digest: str
    origins: list[dict[str, str]]


def open_teacher(config: DistillConfig) -> Teacher:
    location, size = config.teaching.teacher, config.teaching.teacher_image_size
    if location == gradients.NAME:
        return Teacher(
            network=freeze(gradients.GradientHistograms()),
            preprocessing=replace(
                Preprocessing.for_size(config.views.image_size), image_size=size or config.views.image_size
            ),
            location=location,
            digest=location,
            origins=[{"role": "teacher", "name": location, "library": "ssl_models", "licence": "that of ssl_models"}],
        )
    try:
        weights = start.read_starting_weights(location)
        if weights.backbone is None or weights.preprocessing is None:
            raise UserError(
                f"{weights.location} does not say which network it holds. Give a run, an export, a timm name, or a "
                "folder or Hub id in timm's or transformers' format."
            )
        own = weights.preprocessing.image_size
        with torch.device("meta"):
            form = create_backbone(fit_size(weights.backbone, own))
        size = size or min(own, max(224, config.views.image_size)) // patch_of(form) * patch_of(form)
        if problem := patch_misfit(form, size, "--teacher-image-size"):
            raise UserError(problem)
        spec = start.choose_backbone(BackboneConfig(output_stride=weights.backbone.output_stride), weights, size, False)
        spec = replace(spec, channels=weights.backbone.channels)
        network, students = _frozen(spec), start.choose_preprocessing(weights, config.views.image_size)
        preprocessing = replace(students, image_size=size)  # Both networks see the same part of an image.
        start.load_matching(network, weights, preprocessing, whole=True)
    except UserError as error:
        reason = str(error).replace("--weights", "--teacher").replace("--image-size", "--teacher-image-size")
        raise UserError(f"The teacher cannot be used. {reason}") from None
    origins = weights.origins("teacher")
    log.info(f"Teacher: {spec.name} from {weights.location} at {size} pixels; licence: {origins[0]['licence']}.")
    described = ModelMetadata(method="", backbone=spec, prefix="", preprocessing=preprocessing)
    return Teacher(
        network=network,
        preprocessing=preprocessing,
        location=weights.location,
        digest=digest(network.state_dict(), described, config.teaching.teacher_digest),
        origins=origins,
    )


def for_input(teacher: Teacher, students: Preprocessing, bands: tuple[int, ...] | None) -> Teacher:
    """The teacher, changed in place to take the student's channels. An RGB one gives the others no weight."""
    teacher = replace(teacher, preprocessing=teacher.preprocessing.with_crop(students.crop))
    own, values = teacher.preprocessing.values, students.values
    if bands and (own or not values or teacher.location == gradients.NAME):
        raise UserError("--teacher-bands is for an RGB teacher and other data than 8-bit photos. Leave it out.")
    if own and own != values:
        raise UserError(
            "The teacher maps its files' values in another way than the student would. Leave out --weights, --bands "
            "and --value-range, so that the student takes the teacher's."
        )
    if own or not values:
        return teacher
    if teacher.location != gradients.NAME:
        bands = bands or (values.bands * (3 // len(values.bands)) if len(values.bands) in (1, 3) else ())
        if not bands or not {*bands} <= {*values.bands}:
            raise UserError(
                f"The teacher takes RGB. Choose three of the student's bands ({' '.join(map(str, values.bands))}) for "
                "it, with --teacher-bands RED GREEN BLUE."
            )
        choose_channels(teacher.network, [values.bands.index(band) for band in bands], len(values.bands))
    return replace(teacher, preprocessing=teacher.preprocessing.taking(values), digest=f"{teacher.digest} {bands}")


def _frozen(spec: BackboneSpec) -> Any:
    with torch.random.fork_rng(devices=[]):  # The student's first weights do not depend on the teacher.
        return freeze(create_backbone(spec))


def is_known(rows: Tensor) -> Tensor:
    """Return (N,) booleans: which of the (N, D) rows of a `TeacherFeatures` hold an image's features."""
    return rows.any(1)


class TeacherFeatures:
    """Rows of pooled features on the host. All processes ask together, except for `of_batch`.

    A row of zeros stands for an image that could not be read, and is no feature: see `is_known`.
    """

    def __init__(
        self, teacher: Teacher, config: DistillConfig, data: TrainingData, folder: Path, loading: Loading
    ) -> None:
        self._teacher, self._train, self._folder = teacher, data.train, folder / FEATURES_FOLDER
        self._is_cached, self._centre = config.teaching.cache_teacher, CentreView(teacher.preprocessing)
        self._passes = Passes(teacher.network, loading, config.monitor.eval_batch_size, data.canvas_size)
        teacher.network.to(loading.device, memory_format=torch.channels_last)
        self._centre.to(loading.device)

    @cached_property
    def of_training(self) -> Tensor:
        return self.of(self._train, "training")

    def of_batch(self, batch: ImageBatch) -> Tensor:
        """Return the features of a training batch, on the device.

        An image that could not be read for the cache has been read now, and so the teacher embeds it now.
        """
        rows = self.of_training[batch.indices]
        missing = ~is_known(rows)
        if missing.any():
            with evaluating(self._teacher.network):
                found = self._measure(batch).to("cpu", rows.dtype)
            rows[missing] = found[missing]
            self.of_training[batch.indices] = rows
        device = self._passes.loading.device
        return rows.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else rows.to(device)

    def of_some_training(self, images: Images, name: str) -> Tensor:
        if not self._is_cached:
            return self.of(images, name)
        order = np.argsort(self._train.rows)
        return self.of_training[order[np.searchsorted(self._train.rows, images.rows, sorter=order)]]

    def of(self, images: Images, name: str) -> Tensor:
        file = self._folder / f"{name}.safetensors"
        key = f"{self._teacher.digest} {self._teacher.preprocessing.to_json()} {self._passes.canvas_size}"
        metadata = {"format_version": str(FORMAT_VERSION), "of": f"{key} {on_main(lambda: fingerprint(images))}"}
        is_stored = on_main(lambda: _holds(file, metadata))
        if is_stored:
            rows = read_weights(file)[0]["features"]
        else:
            log.info(f"The teacher embeds {len(images):,} {name} images, once.")
            rows = self._embed_all(images)
        # A read error may have passed since, as one of a network file system does.
        has_more = False
        for indices, part in self._stream(images, np.flatnonzero(~is_known(rows).numpy())):
            rows[indices] = part
            has_more = True
        if has_more or not is_stored:
            on_main(lambda: write_atomically(file, safetensors.torch.save({"features": rows}, metadata)))
        return rows

    def _embed_all(self, images: Images) -> Tensor:
        rows = None
        for indices, part in self._stream(images, np.arange(len(images))):
            rows = part.new_zeros(len(images), part.shape[1]) if rows is None else rows
            rows[indices] = part
        if rows is None:
            raise self._passes.nothing_readable(images)
        return rows

    def _stream(self, images: Images, samples: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        for indices, part in self._passes.stream(images, self._measure, samples):
            if not part.isfinite().all():
                raise UserError("The teacher's features are not finite. Under fp16, use bf16 or float32.")
            yield indices, part

    def _measure(self, batch: ImageBatch) -> Tensor:
        images = self._centre(batch)
        with self._passes.loading.autocast():
            return self._teacher.network(images)


def _holds(file: Path, metadata: dict[str, str]) -> bool:
    with suppress(UserError):
        return read_metadata(file) == metadata
    return False
