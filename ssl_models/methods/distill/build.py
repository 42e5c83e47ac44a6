"""From the settings of distillation to its data, its teacher and the student's backbone."""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import nn

from ssl_models.backbones.adapters import adapt
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled
from ssl_models.evaluation.passes import evaluating
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.methods.distill.model import FeatureWidths
from ssl_models.methods.distill.teacher import Teacher, for_input, open_teacher
from ssl_models.pretraining.setting_up import Setup, set_up
from ssl_models.weights.classifiers import ClassifierMetadata

C = TypeVar("C", bound=DistillConfig)

CITATION = "Beyer et al., Knowledge Distillation: A Good Teacher Is Patient and Consistent, 2022"


@dataclass(frozen=True, kw_only=True)
class DistillSetup(Setup[C]):
    """A `Setup` whose backbone is the student's, with the teacher beside it."""

    teacher: Teacher
    student_widths: FeatureWidths
    teacher_widths: FeatureWidths


def set_up_distillation(config: C) -> DistillSetup[C]:
    """Open the teacher and the data, and build the student's backbone."""
    teacher = open_teacher(config)
    student_size = config.views.image_size
    teacher_size = teacher.preprocessing.image_size
    canvas_size = config.data.canvas_for(max(student_size, teacher_size))
    config = replace(config, data=filled(config.data, canvas_size=canvas_size))
    setup = set_up(config, student_size, citation=CITATION, whole_patches=True, value_map=teacher.preprocessing.values)

    config = _with_defaults(setup.config, teacher, queue_size=setup.data.power_of_two(0.5, 16, 8192))
    teacher = for_input(teacher, setup.preprocessing, config.teaching.teacher_bands)
    channels = setup.preprocessing.channels
    is_dense = bool(config.loss.dense_weight)
    metadata = replace(setup.metadata, origins=teacher.origins + setup.metadata.origins)
    if teacher.head is not None:
        metadata = ClassifierMetadata.of(metadata, teacher.head.classes)
    return DistillSetup(
        config=config,
        data=setup.data,
        backbone=setup.backbone,
        width=setup.width,
        metadata=metadata,
        starting_weights=setup.starting_weights,
        teacher=teacher,
        student_widths=_measure_widths(setup.backbone, channels, student_size, is_dense, "--image-size"),
        teacher_widths=_measure_widths(teacher.network, channels, teacher_size, is_dense, "--teacher-image-size"),
    )


def _with_defaults(config: C, teacher: Teacher, queue_size: int) -> C:
    """Note which teacher it is, and fill in the settings that depend on whether it sees every view."""
    teaching = replace(
        config.teaching,
        teacher=teacher.location,
        teacher_image_size=teacher.preprocessing.image_size,
        teacher_digest=teacher.digest,
    )
    sees_every_view = not teaching.cache_teacher
    loss = filled(config.loss, dense_weight=1.0 if sees_every_view else 0.0, queue_size=queue_size)
    if loss.dense_weight:
        loss = filled(loss, dense_loss="relations")
    return replace(config, teaching=teaching, views=filled(config.views, mixup=sees_every_view), loss=loss)


def _measure_widths(network: nn.Module, channels: int, size: int, is_dense: bool, size_flag: str) -> FeatureWidths:
    """Return the widths of a network's features, from one blank image. Its map is needed only if `is_dense`."""
    try:
        with evaluating(network):
            features = adapt(network).features(torch.zeros(1, channels, size, size))
            return FeatureWidths(pooled=features.pooled.shape[-1], map=features.map.shape[-1] if is_dense else None)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{size_flag} is {size}, which that network cannot take ({error}). Change it.") from None
    except UserError as error:
        raise UserError(f"{error} Or leave out the dense loss, with --dense-weight 0.") from None
