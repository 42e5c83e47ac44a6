"""From DINOv2's settings to its network, data, views and optimizer."""

from dataclasses import replace

import torch
from accelerate import Accelerator

from ssl_models.backbones.features import patch_misfit, patch_of
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.fields import filled
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.views.random_views import multi_crop
from ssl_models.methods.dinov2.config import Dinov2Config, Dinov2ViewsConfig
from ssl_models.methods.dinov2.masks import draw_masks
from ssl_models.methods.dinov2.model import Dinov2, Views
from ssl_models.pretraining.backbone_start import BackboneStart
from ssl_models.training.compiling import prepare_views
from ssl_models.training.optimizers import build_optimizer, set_apart
from ssl_models.training.plan import Plan
from ssl_models.training.schedules import Cosine, Schedule, warmup_cosine
from ssl_models.weights.files import TEACHER_PREFIX, ModelMetadata

CITATION = "Oquab et al., DINOv2: Learning Robust Visual Features without Supervision, 2024"
_USUAL_BACKBONE = "vit_small_patch14_dinov2"
_PATCH_EMBEDDING_SHARE = 0.2
_PROTOTYPES_WAIT, _TEMPERATURE_RISES = 0.01, 0.3  # Shares of the run.


def build_dinov2(config: Dinov2Config) -> tuple[Dinov2, TrainingData, ModelMetadata, Dinov2Config]:
    """The network with its first weights, its data and description, and `config` with the unset settings filled in."""
    start = BackboneStart(config, config.views.image_size, default_backbone=_USUAL_BACKBONE, whole_patches=True)
    if (patch := patch_of(start.backbone)) == 1:
        raise UserError(
            f"DINOv2 masks the patches of a plain ViT, such as {_USUAL_BACKBONE}, and {start.spec.name} is none. To "
            "teach it DINOv2's features, use distill.py; to train it on its own, pretrain_barlow_twins.py."
        )
    config = start.config
    views = filled(config.views, local_crop_size=max(round(config.views.image_size * 3 / 7 / patch), 1) * patch)
    if views.local_crops and (problem := patch_misfit(start.backbone, views.local_size, "--local-crop-size")):
        raise UserError(problem)
    data = start.data
    heads = filled(config.model, prototypes=data.power_of_two(0.25, 256, 65_536))
    model = Dinov2(start.backbone, start.width, 2 + views.local_crops, heads)
    start.load_weights(model, ["head", "mask_token"])
    model.make_teacher()

    last_decay = float(f"{config.optimizer.decay * (5 if start.weights else 10):g}")
    config = replace(
        config, views=views, model=heads, optimizer=filled(config.optimizer, final_weight_decay=last_decay)
    )
    return model, data, replace(start.describe(CITATION), prefix=TEACHER_PREFIX), config


class MaskedViews:
    def __init__(
        self, config: Dinov2ViewsConfig, model: Dinov2, preprocessing: Preprocessing, accelerator: Accelerator
    ) -> None:
        self._crops = prepare_views(multi_crop(config, preprocessing), accelerator)
        self._side, self._shares = config.image_size // patch_of(model.backbone), config.mask_share

    def __call__(self, batch: ImageBatch) -> Views:
        return Views(self._crops(batch).views, draw_masks(batch.keys, self._side, self._shares))


def dinov2_optimizer(model: Dinov2, config: Dinov2Config) -> torch.optim.Optimizer:
    optimizer = build_optimizer(model, config.optimizer)
    set_apart(optimizer, model.backbone.patch_embed, share=_PATCH_EMBEDDING_SHARE)
    set_apart(optimizer, model.head.prototypes, learning_rate="prototype_learning_rate")
    return optimizer


def dinov2_schedule(config: Dinov2Config, plan: Plan) -> Schedule:
    """Beside the learning rates: "weight_decay", "teacher_temperature" and "teacher_momentum"."""
    learning_rates, steps = warmup_cosine(config.optimizer, plan), plan.total_steps
    decay = Cosine(peak=config.optimizer.decay, end=config.optimizer.final_weight_decay or 0, total_steps=steps)
    kept = filled(config.model, teacher_momentum=min(max(1 - 20 / steps, 0), 0.994)).teacher_momentum
    momentum, (low, high) = Cosine(peak=kept or 0, end=1, total_steps=steps), config.model.teacher_temperature

    def values(step: int) -> dict[str, float]:
        own = learning_rates(step)
        return own | {
            "prototype_learning_rate": own["learning_rate"] * (step >= _PROTOTYPES_WAIT * steps),
            "weight_decay": decay(step),
            "teacher_temperature": low + (high - low) * min(step / (_TEMPERATURE_RISES * steps), 1),
            "teacher_momentum": momentum(step),
        }

    return values
