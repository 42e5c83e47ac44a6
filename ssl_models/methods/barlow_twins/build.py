"""From the settings of Barlow Twins to its network and data."""

import logging
from dataclasses import replace

from torch.nn.modules.batchnorm import _BatchNorm

from ssl_models.data.training_data import TrainingData, open_training_data
from ssl_models.errors import UserError
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.nn.backbones import BackboneSpec
from ssl_models.nn.features import prepare_for_pooled_training
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.pretraining import BackboneStart
from ssl_models.weights.files import Description

log = logging.getLogger(__name__)

METHOD = "Barlow Twins"
_CITATION = (
    "Zbontar, Jing, Misra, LeCun and Deny, Barlow Twins: Self-Supervised Learning via Redundancy Reduction, 2021"
)


def describe(spec: BackboneSpec, preprocessing: Preprocessing) -> Description:
    return Description(
        method=METHOD, citation=_CITATION, backbone=spec, prefix="backbone.", preprocessing=preprocessing
    )


def build_barlow_twins(config: BarlowTwinsConfig) -> tuple[BarlowTwins, Description, BarlowTwinsConfig]:
    """The network with its first weights, its description, and `config` with the method's unset settings filled in."""
    size, rates = config.views.image_size, config.optimizer
    start = BackboneStart(config.backbone, size, False, config.views.preprocessing, config.backbone.drop_path)
    backbone, spec = start.backbone, start.spec
    width = prepare_for_pooled_training(backbone, size)
    if config.model.freeze_batch_norm and not any(isinstance(part, _BatchNorm) for part in backbone.modules()):
        raise UserError(f"--freeze-batch-norm has no effect on {spec.name}, which has no BatchNorm. Leave it out.")
    if rates.freezes_backbone:
        backbone.requires_grad_(False)
    model = BarlowTwins(backbone, width, config.model)
    start.load_weights(model, ["projector"])
    if start.weights is None and (rates.freezes_backbone or config.model.freeze_batch_norm):
        log.warning("No --weights are given, so what is frozen in the backbone keeps its untrained values.")

    resolved = replace(
        config,
        backbone=start.resolved(config.backbone),
        optimizer=replace(rates, base_learning_rate=rates.weight_rate, lars_trust=rates.trust),
    )
    return model, describe(spec, start.preprocessing), resolved


def open_twin_data(config: BarlowTwinsConfig) -> TrainingData:
    pairs = config.views.pairs
    return open_training_data(config.data, config.monitor, None if pairs == "views" else pairs)
