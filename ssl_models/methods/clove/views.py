"""CLoVE's multi-crop views."""

from dataclasses import replace

from ssl_models.data.views import RandomViews, two_views
from ssl_models.methods.clove.config import MultiCropConfig
from ssl_models.preprocessing import Preprocessing


def multi_crop(config: MultiCropConfig, preprocessing: Preprocessing) -> RandomViews:
    """Two global views as one group and, if there are any, the local views as a second."""
    large = two_views(config, config.image_size, config.global_crop_area)
    local = replace(large[0], size=config.local_size, area=config.local_crop_area, blur=config.blur_probabilities[2])
    groups = [large, [local] * config.local_crops]
    return RandomViews([group for group in groups if group], preprocessing)


def view_pair(config: MultiCropConfig, preprocessing: Preprocessing) -> RandomViews:
    """Two global views without blur or solarization, between which the monitor matches cells."""
    plain = replace(two_views(config, config.image_size, config.global_crop_area)[0], blur=0.0)
    return RandomViews([[plain] * 2], preprocessing)
