"""From DINOv2's settings to its data and backbone."""

from dataclasses import replace
from typing import TypeVar

from torch import nn

from ssl_models.backbones.adapters import adapt
from ssl_models.backbones.features import patch_misfit
from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled
from ssl_models.methods.dinov2.config import Dinov2Config, Dinov2ViewsConfig
from ssl_models.pretraining.setting_up import Setup, set_up
from ssl_models.weights.files import TEACHER_PREFIX

C = TypeVar("C", bound=Dinov2Config)

CITATION = "Oquab et al., DINOv2: Learning Robust Visual Features without Supervision, 2024"
_DEFAULT_BACKBONE = "vit_small_patch14_dinov2"


def set_up_dinov2(config: C) -> Setup[C]:
    """Open the data, and build a ViT whose patches can be masked. The run delivers the teacher's backbone."""
    setup = set_up(
        config, config.views.image_size, citation=CITATION, default_backbone=_DEFAULT_BACKBONE, whole_patches=True
    )
    config = setup.config
    decay_growth = 10 if setup.starting_weights is None else 5
    final_weight_decay = float(f"{config.optimizer.decay * decay_growth:g}")  # Rounded, as config.yaml shows it.
    config = replace(
        config,
        views=_fit_views_to_patches(config.views, setup.backbone),
        model=filled(config.model, prototypes=setup.data.power_of_two(0.25, 256, 65_536)),
        optimizer=filled(config.optimizer, final_weight_decay=final_weight_decay),
    )
    return replace(setup, config=config, metadata=replace(setup.metadata, prefix=TEACHER_PREFIX))


def _fit_views_to_patches(views: Dinov2ViewsConfig, backbone: nn.Module) -> Dinov2ViewsConfig:
    """Fill in a local size of whole patches, and refuse a backbone or a size that has none."""
    patch_size = adapt(backbone).patch_size
    if patch_size is None:
        raise UserError(
            f"DINOv2 masks the patches of a plain ViT, such as {_DEFAULT_BACKBONE}, and {adapt(backbone).name} is "
            "none. To teach it DINOv2's features, use distill.py; to train it on its own, pretrain_barlow_twins.py."
        )
    local_patches = max(round(views.image_size * 3 / 7 / patch_size), 1)
    views = filled(views, local_crop_size=local_patches * patch_size)
    problem = patch_misfit(backbone, views.local_size, "--local-crop-size")
    if problem and views.local_crops:
        raise UserError(problem)
    return views
