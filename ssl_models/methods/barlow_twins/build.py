"""From the settings of Barlow Twins to its network and data."""

from ssl_models.data.training_data import TrainingData, open_training_data
from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig
from ssl_models.methods.barlow_twins.model import BarlowTwins
from ssl_models.nn.backbones import BackboneSpec
from ssl_models.preprocessing import Preprocessing
from ssl_models.training.backbone_start import BackboneStart
from ssl_models.weights.files import Description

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
    start = BackboneStart(config, config.views.image_size, preprocessing=config.views.preprocessing)
    model = BarlowTwins(start.backbone, start.width, config.model)
    start.load_weights(model, ["projector"])
    return model, start.describe(METHOD, _CITATION), start.config


def open_twin_data(config: BarlowTwinsConfig) -> TrainingData:
    pairs = config.views.pairs
    return open_training_data(config.data, config.monitor, None if pairs == "views" else pairs)
