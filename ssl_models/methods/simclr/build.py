"""From SimCLR's settings to its data, backbone and views."""

from itertools import cycle, islice
from typing import TypeVar

from torch import nn

from ssl_models.methods.simclr.config import SimclrConfig
from ssl_models.pretraining import RandomViews, Setup, set_up, two_views

C = TypeVar("C", bound=SimclrConfig)

CITATION = (
    "Chen, Kornblith, Norouzi and Hinton, A Simple Framework for Contrastive Learning of Visual Representations, 2020"
)


def set_up_simclr(config: C) -> Setup[C]:
    """Open the data, and build a backbone for pooled features."""
    setup = set_up(config, config.augmentation.image_size, citation=CITATION)
    if setup.starting_weights is None and not setup.metadata.backbone.is_module:
        _open_residual_branches(setup.backbone)
    return setup


def simclr_views(setup: Setup[C], count: int) -> RandomViews:
    """Return `count` views of each image as one group. They are the first and the second of `two_views` in turn."""
    config = setup.config.augmentation
    pair = two_views(config, config.image_size, config.crop_area)
    return RandomViews([list(islice(cycle(pair), count))], setup.preprocessing)


def _open_residual_branches(backbone: nn.Module) -> None:
    """Start every BatchNorm's scale at 1. timm starts the last one of a residual branch at 0, which delays learning."""
    for layer in backbone.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.affine:
            nn.init.ones_(layer.weight)
