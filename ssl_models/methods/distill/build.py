"""From the settings of distillation to its student and data."""

from dataclasses import replace
from typing import Any

import torch

from ssl_models.backbones.features import features
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.evaluation.passes import evaluating
from ssl_models.methods.distill.config import DistillConfig
from ssl_models.methods.distill.model import Student
from ssl_models.methods.distill.teacher import Teacher, for_input, open_teacher
from ssl_models.pretraining.backbone_start import BackboneStart
from ssl_models.weights.files import ModelMetadata

_CITATION = "Beyer et al., Knowledge Distillation: A Good Teacher Is Patient and Consistent, 2022"


def build_student(config: DistillConfig) -> tuple[Student, Teacher, TrainingData, ModelMetadata, DistillConfig]:
    """Both networks, the data and description, and `config` with the unset settings filled in."""
    teacher = open_teacher(config)
    size, teachers_size = config.views.image_size, teacher.preprocessing.image_size
    is_live = not config.teaching.cache_teacher
    config = replace(config, data=filled(config.data, canvas_size=config.data.canvas_for(max(size, teachers_size))))
    start = BackboneStart(config, size, whole_patches=True, values=teacher.preprocessing.values)
    data, channels = start.data, start.preprocessing.channels
    teaching = replace(
        config.teaching, teacher=teacher.location, teacher_image_size=teachers_size, teacher_digest=teacher.digest
    )
    teacher = for_input(teacher, start.preprocessing, teaching.teacher_bands)
    loss = filled(config.loss, dense_weight=float(is_live))
    pooled, cells = zip(
        _widths(start.backbone, channels, size, bool(loss.dense_weight), "--image-size"),
        _widths(teacher.network, channels, teachers_size, bool(loss.dense_weight), "--teacher-image-size"),
        strict=True,
    )
    loss = filled(
        loss, queue_size=data.power_of_two(0.5, 16, 8192), dense_loss="relations" if loss.dense_weight else None
    )
    model = Student(start.backbone, pooled, cells if loss.dense_weight else None, loss)
    start.load_weights(model, ["global_head", *["dense_head"] * bool(loss.dense_weight)])

    description = start.describe(_CITATION)
    config = replace(start.config, teaching=teaching, views=filled(config.views, mixup=is_live), loss=loss)
    return model, teacher, data, replace(description, origins=teacher.origins + description.origins), config


def _widths(network: Any, channels: int, size: int, is_dense: bool, flag: str) -> tuple[int, int]:
    """Of its pooled features and, if it is needed, of its map."""
    try:
        with evaluating(network):
            found = features(network, torch.zeros(1, channels, size, size))
            return found.pooled.shape[-1], found.map.shape[-1] if is_dense else 0
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{flag} is {size}, which that network cannot take ({error}). Change it.") from None
    except UserError as error:
        raise UserError(f"{error} Or leave out the dense loss, with --dense-weight 0.") from None
