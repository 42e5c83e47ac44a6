"""CLoVE's multi-crop views."""

from dataclasses import replace

from ssl_models.data.views import RandomViews, ViewSpec
from ssl_models.methods.clove.config import MultiCropConfig
from ssl_models.preprocessing import Preprocessing


def multi_crop(config: MultiCropConfig) -> RandomViews:
    """Two global views as one group and, if there are any, the local views as a second."""
    first_blur, second_blur, local_blur = config.blur_probabilities
    first = ViewSpec(
        size=config.image_size,
        area=config.global_crop_area,
        flip=config.flip_probability,
        jitter=config.jitter_probability,
        greyscale=config.greyscale_probability,
        blur=first_blur,
    )
    second = replace(first, blur=second_blur, solarize=config.solarize_probability)
    local = replace(first, size=config.local_size, area=config.local_crop_area, blur=local_blur)
    groups = [[first, second], [local] * config.local_crops]
    return RandomViews([group for group in groups if group], Preprocessing.for_size(config.image_size))
