"""From CLoVE's settings to its data and backbone."""

from dataclasses import replace
from typing import TypeVar

from ssl_models.methods.clove.config import CloveConfig
from ssl_models.pretraining.setting_up import Setup, set_up

C = TypeVar("C", bound=CloveConfig)

CITATION = "Silva, Pedrini and Ramírez Rivera, Self-supervised Learning of Contextualized Local Visual Embeddings, 2023"


def set_up_clove(config: C) -> Setup[C]:
    """Open the data, and build a backbone that gives a feature map at the size of each view."""
    views = replace(config.views, local_crop_size=config.views.local_size)
    model = replace(config.model, attention_temperature=config.model.temperature)
    view_sizes = [views.image_size]
    if views.local_crops:
        view_sizes.append(views.local_size)
    config = replace(config, views=views, model=model)
    return set_up(config, views.image_size, citation=CITATION, dense_sizes=view_sizes)
