"""From VICReg's settings to its network."""

from ssl_models.data.loading.training_data import TrainingData
from ssl_models.methods.vicreg.config import VicregConfig
from ssl_models.methods.vicreg.model import Vicreg
from ssl_models.pretraining.backbone_start import BackboneStart
from ssl_models.weights.files import ModelMetadata

_CITATION = (
    "Bardes, Ponce and LeCun, VICReg: Variance-Invariance-Covariance Regularization for Self-Supervised Learning, 2022"
)


def build_vicreg(config: VicregConfig) -> tuple[Vicreg, TrainingData, ModelMetadata, VicregConfig]:
    """The network with its first weights, its data and description, and `config` with the unset settings filled in."""
    start = BackboneStart(config, config.views.image_size)
    model = Vicreg(start.backbone, start.width, config.model)
    start.load_weights(model, ["projector"])
    return model, start.data, start.describe(_CITATION), start.config
