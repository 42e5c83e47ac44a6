"""From the settings of Barlow Twins to its network and data."""

from ssl_models.backbones.building import BackboneSpec
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.data.loading.training_data import TrainingData
from ssl_models.methods.barlow_twins.config import METHOD, BarlowTwinsConfig
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.pretraining.backbone_start import BackboneStart
from ssl_models.weights.files import ModelMetadata

_CITATION = (
    "Zbontar, Jing, Misra, LeCun and Deny, Barlow Twins: Self-Supervised Learning via Redundancy Reduction, 2021"
)


def describe(spec: BackboneSpec, preprocessing: Preprocessing) -> ModelMetadata:
    return ModelMetadata(
        method=METHOD, citation=_CITATION, backbone=spec, prefix="backbone.", preprocessing=preprocessing
    )


def build_barlow_twins(config: BarlowTwinsConfig) -> tuple[BarlowTwins, TrainingData, ModelMetadata, BarlowTwinsConfig]:
    """The network with its first weights, its data and description, and `config` with the unset settings filled in."""
    views = config.views
    rule = None if views.pairs == "views" else views.pairs
    start = BackboneStart(config, views.image_size, preprocessing=views.preprocessing, pair_rule=rule)
    model = BarlowTwins(start.backbone, start.width, config.model)
    start.load_weights(model, ["projector"])
    return model, start.data, start.describe(_CITATION), start.config
