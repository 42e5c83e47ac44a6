"""The frozen teacher, and how it comes to take the student's input."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.building import create_backbone, fit_size
from ssl_models.backbones.features import patch_misfit
from ssl_models.backbones.spec import BackboneSpec
from ssl_models.backbones.stems import choose_channels
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import DEFAULT_IMAGE_SIZE, Preprocessing
from ssl_models.core.settings.training import BackboneConfig
from ssl_models.methods.distill import gradients
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.nn.frozen import freeze
from ssl_models.weights import start
from ssl_models.weights.classifiers import Head, read_head
from ssl_models.weights.files import ModelMetadata, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """A frozen network, with what a run must know of it."""

    network: Any
    preprocessing: Preprocessing

    location: str
    """Where it came from, as --teacher would name it from any working directory."""

    digest: str
    """Changes with its weights."""

    origins: list[dict[str, str]]
    """The networks that a student derives from, with their licences, for its model card."""

    head: Head | None = None
    """That of a teacher which is a classifier. The student then learns its classes too."""


def open_teacher(config: DistillConfig) -> Teacher:
    """Load what --teacher names."""
    if config.teaching.teacher == gradients.NAME:
        return _builtin_teacher(config)
    try:
        return _trained_teacher(config)
    except UserError as error:
        reason = str(error).replace("--weights", "--teacher").replace("--image-size", "--teacher-image-size")
        raise UserError(f"The teacher cannot be used. {reason}") from None


def for_input(teacher: Teacher, student: Preprocessing, bands: tuple[int, ...] | None) -> Teacher:
    """Return the teacher, with its network changed in place to take the student's channels.

    An RGB teacher sees three `bands` as red, green and blue, and gives the others no weight.
    """
    teacher = replace(teacher, preprocessing=teacher.preprocessing.with_crop(student.crop))
    is_builtin = teacher.location == gradients.NAME
    teacher_values = teacher.preprocessing.values
    if bands and (teacher_values or not student.values or is_builtin):
        raise UserError("--teacher-bands is for an RGB teacher and other data than 8-bit photos. Leave it out.")
    if teacher_values and teacher_values != student.values:
        raise UserError(
            "The teacher maps its files' values in another way than the student would. Leave out --weights, --bands "
            "and --value-range, so that the student takes the teacher's."
        )
    if teacher_values or not student.values:
        return teacher

    student_bands = student.values.bands
    if not is_builtin:
        bands = _colour_bands(bands, student_bands)
        choose_channels(teacher.network, [student_bands.index(band) for band in bands], len(student_bands))
    preprocessing = teacher.preprocessing.taking(student.values)
    return replace(teacher, preprocessing=preprocessing, digest=f"{teacher.digest} {bands}")


def _builtin_teacher(config: DistillConfig) -> Teacher:
    student_size = config.views.image_size
    size = config.teaching.teacher_image_size or student_size
    return Teacher(
        network=freeze(gradients.GradientHistograms()),
        preprocessing=replace(Preprocessing.for_size(student_size), image_size=size),
        location=gradients.NAME,
        digest=gradients.NAME,
        origins=[{"role": "teacher", "name": gradients.NAME, "library": "ssl_models", "licence": "that of ssl_models"}],
    )


def _trained_teacher(config: DistillConfig) -> Teacher:
    weights = start.read_starting_weights(config.teaching.teacher)
    if weights.backbone is None or weights.preprocessing is None:
        raise UserError(
            f"{weights.location} does not say which network it holds. Give a run, an export, a timm name, or a "
            "folder or Hub id in timm's or transformers' format."
        )
    size = _choose_size(config, weights.backbone, weights.preprocessing.image_size)
    spec = start.choose_backbone(BackboneConfig(output_stride=weights.backbone.output_stride), weights, size, False)
    spec = replace(spec, channels=weights.backbone.channels)
    with torch.random.fork_rng(devices=[]):  # The student's first weights do not depend on the teacher.
        network = freeze(create_backbone(spec))
    # It is chosen for the student's size, so that both networks see the same part of an image.
    preprocessing = replace(start.choose_preprocessing(weights, config.views.image_size), image_size=size)
    start.load_matching(network, weights, preprocessing, whole=True)

    origins = weights.origins("teacher")
    log.info(f"Teacher: {spec.name} from {weights.location} at {size} pixels; licence: {origins[0]['licence']}.")
    metadata = ModelMetadata(method="", backbone=spec, prefix="", preprocessing=preprocessing)
    head = None
    tensors = network.state_dict()
    if weights.metadata is not None and weights.metadata.kind == "classifier":
        head = freeze(read_head(weights.location, weights.tensors, weights.metadata))
        tensors |= head.state_dict(prefix="classifier.")
        log.info(f"It is a classifier, so the student learns its {len(head.classes.names):,} classes too.")
    return Teacher(
        head=head,
        network=network,
        preprocessing=preprocessing,
        location=weights.location,
        digest=digest(tensors, metadata, config.teaching.teacher_digest),
        origins=origins,
    )


def _choose_size(config: DistillConfig, spec: BackboneSpec, trained_size: int) -> int:
    """Return the side of the teacher's input, which its patches must divide."""
    with torch.device("meta"):
        network = create_backbone(fit_size(spec, trained_size))
    size = config.teaching.teacher_image_size
    if size is None:
        patch_size = adapt(network).patch_size or 1
        largest = min(trained_size, max(DEFAULT_IMAGE_SIZE, config.views.image_size))
        size = largest // patch_size * patch_size
    problem = patch_misfit(network, size, "--teacher-image-size")
    if problem:
        raise UserError(problem)
    return size


def _colour_bands(given: tuple[int, ...] | None, student_bands: tuple[int, ...]) -> tuple[int, ...]:
    """Return the three of the student's bands that the teacher sees. One band serves as grey."""
    if given and set(given) <= set(student_bands):
        return given
    if not given and len(student_bands) in (1, 3):
        return student_bands * (3 // len(student_bands))
    raise UserError(
        f"The teacher takes RGB. Choose three of the student's bands ({' '.join(map(str, student_bands))}) for "
        "it, with --teacher-bands RED GREEN BLUE."
    )
