"""From VICReg's settings to its data and backbone."""

from typing import TypeVar

from ssl_models.methods.vicreg.config import VicregConfig
from ssl_models.pretraining.setting_up import Setup, set_up

C = TypeVar("C", bound=VicregConfig)

CITATION = (
    "Bardes, Ponce and LeCun, VICReg: Variance-Invariance-Covariance Regularization for Self-Supervised Learning, 2022"
)


def set_up_vicreg(config: C) -> Setup[C]:
    """Open the data, and build a backbone for pooled features."""
    return set_up(config, config.views.image_size, citation=CITATION)
