"""From CLoVE's settings to its network."""

from dataclasses import replace

from ssl_models.methods.clove.config import CloveConfig
from ssl_models.methods.clove.model import Clove
from ssl_models.nn.backbones import BackboneSpec
from ssl_models.nn.features import prepare_for_dense_training
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.optimizers import resolve_optimizer
from ssl_models.training.pretraining import BackboneStart
from ssl_models.weights.files import Description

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
    start = BackboneStart(config.backbone, views.image_size, dense=True)
    sizes = [views.image_size, *[views.local_size] * bool(views.local_crops)]
    model = Clove(start.backbone, prepare_for_dense_training(start.backbone, sizes), config.model)
    start.load_weights(model, ["projector", "predictor"])
    model.reset_teacher()

    resolved = replace(
        config,
        backbone=start.resolved(config.backbone),
        views=views,
        model=replace(config.model, attention_temperature=config.model.temperature),
        optimizer=resolve_optimizer(config.optimizer),
    )
    return model, describe(start.spec, start.preprocessing), resolved
