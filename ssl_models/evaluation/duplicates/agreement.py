"""Whether two pictures differ only as resizing and lossy encoding make them differ.

Those leave small errors wherever a picture has detail. Other content leaves errors as large as the detail itself,
and a changed word or object leaves one place that stands out from the rest.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

# These are standard deviations in pixels. A picture's detail is the difference between its two blurred versions.
_FINE_BLUR = 1
_COARSE_BLUR = 4

# An encoder errs by about a level even in a smooth sky. So a picture is taken to have at least this much detail, in
# levels, as long as that is no more than this share of its contrast.
_SMOOTH_DETAIL = 3
_SMOOTH_SHARE = 0.1

_TYPICAL_ERROR_QUANTILE = 0.75
_ROUNDING = 1
"""Rounding alone costs up to so many levels."""
_COLOUR_REDUCTION = 4
"""Encoders keep colour at a lower resolution, so it is compared at a size reduced by this factor."""
_NEUTRAL_CHROMA = 128


class Tolerance(NamedTuple):
    """How far two pictures may differ and still agree."""

    overall: float
    """The error as a share of the detail, both as root mean squares."""
    local: float
    """The largest error, as a multiple of the typical one where the picture has detail."""
    colour: float
    """The largest error of colour, in levels of 255."""
    least_detail: float = 0
    """A picture with less detail, such as a black frame, is taken to have this much."""


IMAGE_TOLERANCE = Tolerance(overall=0.4, local=5.5, colour=14)


def pictures_agree(first: Image.Image, second: Image.Image, tolerance: Tolerance) -> bool:
    """Return whether two RGB pictures of one size agree, both in colour and in brightness."""
    first = first.convert("YCbCr")
    second = second.convert("YCbCr")
    if not _colours_agree(_chroma(first), _chroma(second), tolerance):
        return False
    return bands_agree(_luma(first), _luma(second), tolerance)


def bands_agree(first: np.ndarray, second: np.ndarray, tolerance: Tolerance) -> bool:
    """Return whether two (H, W) arrays on a scale of 0 to 255 agree, both overall and at every place."""
    errors = np.abs(gaussian_filter(first - second, _FINE_BLUR))
    detail = np.abs(gaussian_filter(first, _FINE_BLUR) - gaussian_filter(first, _COARSE_BLUR))
    typical_detail = _root_mean_square(detail)
    smooth_detail = min(_SMOOTH_DETAIL, _SMOOTH_SHARE * float(first.std()))
    if _root_mean_square(errors) > tolerance.overall * max(typical_detail, smooth_detail, tolerance.least_detail):
        return False
    has_detail = detail >= typical_detail / 2
    typical_error = np.quantile(errors[has_detail], _TYPICAL_ERROR_QUANTILE)
    return bool(errors.max() <= tolerance.local * (typical_error + _ROUNDING))


def _colours_agree(first: np.ndarray, second: np.ndarray, tolerance: Tolerance) -> bool:
    """Return whether two (h, w, 2) arrays of chroma agree at every place, and overall for how saturated they are."""
    errors = np.abs(gaussian_filter(first - second, (_FINE_BLUR, _FINE_BLUR, 0)))
    if errors.max() > tolerance.colour:
        return False
    saturation = max(_root_mean_square(chroma - _NEUTRAL_CHROMA) for chroma in (first, second))
    return _root_mean_square(errors) <= saturation / 2 + _ROUNDING


def _luma(ycbcr: Image.Image) -> np.ndarray:
    return np.asarray(ycbcr.getchannel("Y"), np.float32)


def _chroma(ycbcr: Image.Image) -> np.ndarray:
    return np.asarray(ycbcr.reduce(_COLOUR_REDUCTION), np.float32)[..., 1:]


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
