"""Whether two pictures differ only as resizing and lossy encoding make them differ.

Those leave small errors wherever a picture has detail. Other content leaves errors as large as the detail itself,
and a changed word or object leaves one place that stands out from the rest.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

_FINE_BLUR = 1
_COARSE_BLUR = 4
"""Standard deviations in pixels. Detail is what lies between the two."""
_SMOOTH_DETAIL = 3
_SMOOTH_SHARE = 0.1
"""An encoder errs by about a level even in a smooth sky. That passes, as long as it is little beside the contrast."""
_COLOUR_REDUCTION = 4
"""Encoders keep colour at a lower resolution."""


class Tolerance(NamedTuple):
    overall: float
    """The error as a share of the detail, both as root mean squares."""
    local: float
    """The largest error, as a multiple of the usual one where the picture has detail."""
    colour: float
    """The largest error of colour, in levels of 255."""
    least_detail: float = 0
    """A picture with less, such as a black frame, is taken to have this much."""


FOR_IMAGES = Tolerance(overall=0.4, local=5.5, colour=14)


def pictures_agree(first: Image.Image, second: Image.Image, tolerance: Tolerance) -> bool:
    """For two RGB pictures of one size."""
    first = first.convert("YCbCr")
    second = second.convert("YCbCr")
    colours = [np.asarray(picture.reduce(_COLOUR_REDUCTION), np.float32)[..., 1:] for picture in (first, second)]
    errors = np.abs(gaussian_filter(colours[0] - colours[1], (1, 1, 0)))
    saturation = max(root_mean_square(colour - 128) for colour in colours)
    if errors.max() > tolerance.colour or root_mean_square(errors) > saturation / 2 + 1:
        return False
    greys = [np.asarray(picture.getchannel("Y"), np.float32) for picture in (first, second)]
    return bands_agree(greys[0], greys[1], tolerance)


def bands_agree(first: np.ndarray, second: np.ndarray, tolerance: Tolerance) -> bool:
    """For two (H, W) arrays on a scale of 0 to 255."""
    errors = np.abs(gaussian_filter(first - second, _FINE_BLUR))
    detail = np.abs(gaussian_filter(first, _FINE_BLUR) - gaussian_filter(first, _COARSE_BLUR))
    usual_detail = root_mean_square(detail)
    smooth_detail = min(_SMOOTH_DETAIL, _SMOOTH_SHARE * float(first.std()))
    if root_mean_square(errors) > tolerance.overall * max(usual_detail, smooth_detail, tolerance.least_detail):
        return False
    usual_error = np.quantile(errors[detail >= usual_detail / 2], 0.75)
    return bool(errors.max() <= tolerance.local * (usual_error + 1))  # Rounding alone costs up to a level.


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
