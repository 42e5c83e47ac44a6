"""Weights that look trained, without a run."""

import torch

from ssl_models.backbones.building import create_backbone
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.weights.delivery import export_run
from ssl_models.weights.files import ModelMetadata

PIXELS = Preprocessing(image_size=64, mean=(0.3, 0.5, 0.6))


def used(spec):
    """A backbone in which no weight or statistic is still a constant."""
    backbone = create_backbone(spec)
    for parameter in backbone.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    backbone(torch.randn(4, 3, 64, 64))
    return backbone.to(memory_format=torch.channels_last).eval()


def export(folder, spec):
    backbone = used(spec)
    metadata = ModelMetadata(method="CLoVE", backbone=spec, prefix="backbone.", preprocessing=PIXELS)
    export_run(folder, backbone.state_dict(prefix="backbone."), metadata)
    return backbone
