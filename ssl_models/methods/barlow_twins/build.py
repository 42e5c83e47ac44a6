"""From the settings of Barlow Twins to its data and backbone."""

from typing import TypeVar

from ssl_models.methods.barlow_twins.config import BarlowTwinsConfig
from ssl_models.pretraining.setting_up import Setup, set_up

C = TypeVar("C", bound=BarlowTwinsConfig)

CITATION = "Zbontar, Jing, Misra, LeCun and Deny, Barlow Twins: Self-Supervised Learning via Redundancy Reduction, 2021"


def set_up_barlow_twins(config: C) -> Setup[C]:
    """Open the data, as single images or as pairs of one identity, and build a backbone for pooled features."""
    views = config.views
    return set_up(
        config,
        views.image_size,
        citation=CITATION,
        pair_rule=None if views.pairs == "views" else views.pairs,
        preprocessing_name=views.preprocessing,
    )
