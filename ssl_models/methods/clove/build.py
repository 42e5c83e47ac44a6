"""From CLoVE's settings to its network, and the views that its monitor matches."""

from dataclasses import replace

from timm.layers import DropPath

from ssl_models.backbones.building import BackboneSpec
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.pretraining import MultiCropConfig
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.data.views.random_views import RandomViews, two_views
from ssl_models.methods.clove.config import METHOD, CloveConfig
from ssl_models.methods.clove.model import Clove
from ssl_models.pretraining.backbone_start import BackboneStart
from ssl_models.weights.files import ModelMetadata

_CITATION = (
    "Silva, Pedrini and Ramírez Rivera, Self-supervised Learning of Contextualized Local Visual Embeddings, 2023"
)


def describe(spec: BackboneSpec, preprocessing: Preprocessing) -> ModelMetadata:
    return ModelMetadata(
        method=METHOD, citation=_CITATION, backbone=spec, prefix="backbone.", preprocessing=preprocessing
    )


def build_clove(config: CloveConfig) -> tuple[Clove, TrainingData, ModelMetadata, CloveConfig]:
    """The network with its first weights, its data and description, and `config` with the unset settings filled in."""
    views = replace(config.views, local_crop_size=config.views.local_size)
    start = BackboneStart(config, views.image_size, [views.image_size, *[views.local_size] * bool(views.local_crops)])
    model = Clove(start.backbone, start.width, config.model)
    start.load_weights(model, ["projector", "predictor"])
    model.reset_teacher()
    for part in model.teacher_backbone.modules():
        if isinstance(part, DropPath):  # Only the student skips blocks.
            part.drop_prob = 0.0

    heads = replace(config.model, attention_temperature=config.model.temperature)
    return model, start.data, start.describe(_CITATION), replace(start.config, views=views, model=heads)


def view_pair(config: MultiCropConfig, preprocessing: Preprocessing) -> RandomViews:
    """Two global views without blur or solarization, between which the monitor matches cells."""
    plain = replace(two_views(config, config.image_size, config.global_crop_area)[0], blur=0.0)
    return RandomViews([[plain] * 2], preprocessing)
