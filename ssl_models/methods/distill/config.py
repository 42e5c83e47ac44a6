"""The settings of distillation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import UNUSED, flag, refuse_unused, require_range
from ssl_models.core.settings.optimizer import CosineOptimizerConfig
from ssl_models.core.settings.pretraining import PretrainingConfig, ViewChangesConfig
from ssl_models.core.settings.training import RunConfig

RECIPES = Path(__file__).with_name("recipes")


@dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    """The frozen network whose features are learned."""

    teacher: str = "facebook/dinov2-small"
    """Anything that --weights takes, or builtin:gradients, which needs no download. A classifier teaches its
    classes too."""

    teacher_image_size: int | None = None
    """Side of the teacher's input, in pixels. Unset: its own, but at most the larger of 224 and --image-size."""

    teacher_bands: tuple[int, int, int] | None = None
    """Three of the student's bands, which an RGB teacher sees as red, green and blue. Unset: all, if one or three."""

    cache_teacher: bool = False
    """The teacher embeds each whole image once, and not every view. Far faster, but with no dense loss or mixup."""

    teacher_digest: tyro.conf.Suppress[str | None] = None
    """Set by the run, so that it cannot resume with other weights at the same place."""

    def __post_init__(self) -> None:
        require_range(self, "teacher_image_size", low=8, high=2048)


@dataclass(frozen=True, kw_only=True)
class DistillViewsConfig(ViewChangesConfig):
    """One random view of each image, which both networks see."""

    image_size: int = 224
    """Side of the student's input, in pixels."""

    crop_area: tuple[float, float] = (0.14, 1.0)
    """Smallest and largest share of the image's area in a view."""

    mixup: bool | None = None
    """Blend each view with that of another image. Unset: unless the teacher is cached."""

    blur_probabilities: tyro.conf.Suppress[tuple[float, ...]] = field(default=(0, 0), metadata=UNUSED)
    solarize_probability: tyro.conf.Suppress[float] = field(default=0, metadata=UNUSED)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "image_size", low=8, high=2048)
        require_range(self, "crop_area", low=0, high=1, above=True)


@dataclass(frozen=True, kw_only=True)
class DistillLossConfig:
    """The global and the dense loss."""

    global_loss: Literal["features", "relations"] = "features"
    """The student predicts the teacher's centred feature, or its similarities to other images."""

    dense_loss: Literal["features", "relations"] | None = None
    """The student predicts the teacher's feature map, or the similarities between its cells. Unset: relations."""

    dense_weight: float | None = None
    """Weight of the dense loss against the global one; 0 leaves it out. Unset: 1, or 0 if the teacher is cached."""

    queue_size: int | None = None
    """Earlier features of the teacher that join the batch's, as the other images and for the centre. Unset: up to half
    the images, and at most 8,192."""

    def __post_init__(self) -> None:
        require_range(self, "dense_weight", low=0)
        require_range(self, "queue_size", low=1, high=2**20)
        if self.dense_weight == 0:
            refuse_unused(self, "dense_loss", "a --dense-weight above 0")


@dataclass(frozen=True, kw_only=True)
class DistillRunConfig(RunConfig):
    """Length, batches and numerics."""

    max_gradient_norm: float | None = 1.0
    """Scale a step's whole gradient down to this L2 norm, if it is larger."""


@dataclass(frozen=True, kw_only=True)
class DistillOptimizerConfig(CosineOptimizerConfig):
    """The optimizer. Each learning rate is a peak. Except for Muon's, it is scaled by batch size / 256."""

    default_adam_learning_rate: ClassVar[float] = 2e-3

    base_learning_rate: float | None = None
    """The main learning rate. Unset: for Muon 0.1, and less in a long run; 2e-3 for Adam and AdamW; 4 for LARS; 0.03
    for SGD. With --weights, 0.01 for Muon."""


@dataclass(frozen=True, kw_only=True)
class DistillConfig(PretrainingConfig):
    """The settings of distill.py."""

    run: DistillRunConfig = field(default_factory=DistillRunConfig)
    teaching: TeacherConfig = field(default_factory=TeacherConfig)
    views: DistillViewsConfig = field(default_factory=DistillViewsConfig)
    loss: DistillLossConfig = field(default_factory=DistillLossConfig)
    optimizer: DistillOptimizerConfig = field(default_factory=DistillOptimizerConfig)

    @property
    def method(self) -> str:
        return "distillation"

    def check_together(self) -> None:
        super().check_together()
        needs_live_teacher = {
            "mixup": self.views.mixup,
            "dense_weight": self.loss.dense_weight,
            "dense_loss": self.loss.dense_loss,
            "streaming": self.data.streaming,
        }
        for name, value in needs_live_teacher.items():
            if value and self.teaching.cache_teacher:
                raise UserError(f"{flag(name)} needs a teacher that sees every view. Add --no-cache-teacher.")

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        shared = super().followers(flags, recipe)
        return {
            **shared,
            "weights": [*shared.get("weights", ()), "backbone", "base_learning_rate"],
            "teacher": ["teacher_image_size"],
            "cache_teacher": ["mixup", "dense_weight", "dense_loss"],
            "dense_weight": ["dense_loss"] if flags.get("dense_weight") == 0 else [],
        }
