"""CLoVE's multi-crop views."""

from dataclasses import replace

from ssl_models.data.views import RandomViews, ViewSpec
from ssl_models.methods.clove.config import MultiCropConfig
from ssl_models.preprocessing import Preprocessing


def multi_crop(config: MultiCropConfig, preprocessing: Preprocessing) -> RandomViews:
    """Two global views as one group and, if there are any, the local views as a second."""
    first_blur, second_blur, local_blur = config.blur_probabilities
    plain = _global_view(config)
    first, second = (
        replace(plain, blur=first_blur),
        replace(plain, blur=second_blur, solarize=config.solarize_probability),
    )
    local = replace(plain, size=config.local_size, area=config.local_crop_area, blur=local_blur)
    groups = [[first, second], [local] * config.local_crops]
    return RandomViews([group for group in groups if group], preprocessing)


def view_pair(config: MultiCropConfig, preprocessing: Preprocessing) -> RandomViews:
    """Two global views without blur or solarization, between which the monitor matches cells."""
    return RandomViews([[_global_view(config)] * 2], preprocessing)


def _global_view(config: MultiCropConfig) -> ViewSpec:
    return ViewSpec(
        size=config.image_size,
        area=config.global_crop_area,
        flip=config.flip_probability,
        jitter=config.jitter_probability,
        greyscale=config.greyscale_probability,
    )
