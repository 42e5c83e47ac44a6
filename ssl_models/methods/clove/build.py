"""From CLoVE's settings to its network."""

import logging
from dataclasses import replace

from ssl_models.methods.clove.config import CloveConfig
from ssl_models.methods.clove.model import Clove
from ssl_models.nn.backbones import BackboneSpec, create_backbone, prepare_for_dense_training
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.optimizers import resolve_optimizer
from ssl_models.weights import start
from ssl_models.weights.files import Description
from ssl_models.weights.matching import load_if_whole, load_matching

log = logging.getLogger(__name__)

METHOD = "CLoVE"
_CITATION = (
    "Silva, Pedrini and Ramírez Rivera, Self-supervised Learning of Contextualized Local Visual Embeddings, 2023"
)


def describe(spec: BackboneSpec, preprocessing: Preprocessing) -> Description:
    return Description(
        method=METHOD, citation=_CITATION, backbone=spec, prefix="backbone.", preprocessing=preprocessing
    )


def build_clove(config: CloveConfig) -> tuple[Clove, Description, CloveConfig]:
    """The network with its first weights, its description, and `config` with the method's unset settings filled in."""
    views = replace(config.views, local_crop_size=config.views.local_size)
    weights = None if config.backbone.weights is None else start.read_starting_weights(config.backbone.weights)
    spec = start.choose_backbone(config.backbone, weights, views.image_size)
    backbone = create_backbone(spec)
    width = prepare_for_dense_training(backbone, [views.image_size, *[views.local_size] * bool(views.local_crops)])
    model = Clove(backbone, width, config.model)
    preprocessing = start.choose_preprocessing(weights, views.image_size)
    if weights is not None:
        load_matching(model.backbone, weights, preprocessing)
        heads = [
            name for name in ("projector", "predictor") if load_if_whole(getattr(model, name), weights, f"{name}.")
        ]
        if heads:
            log.info(f"They also gave the {' and '.join(heads)}.")
        model.reset_teacher()

    resolved = replace(
        config,
        backbone=start.resolved(config.backbone, spec, weights),
        views=views,
        model=replace(config.model, attention_temperature=config.model.temperature),
        optimizer=resolve_optimizer(config.optimizer),
    )
    return model, describe(spec, preprocessing), resolved
