"""What a file's values tell of themselves: their range, their marker for no data, and which bands are noise."""

import warnings
from collections.abc import Iterable

import numpy as np

TAIL = 0.005
"""The share of the values, at each end, that may be hot or dead pixels."""
NEAR = 0.25
"""How far beyond the tails a value still counts, in units of the distance between them."""
USUAL_MARKERS = (-999, -9999, -32767, -32768, -99999, 32767, 65535)
"""Values that files often use for a pixel without data, without declaring so."""
THINNED_SIDE = 1024
"""The statistics of a longer image come from every second or further pixel."""
MIN_CORRELATION = 0.1
"""In a band that holds more than noise, neighbouring pixels are correlated more strongly than this."""


def thinned(values: np.ndarray) -> np.ndarray:
    """Return a view of (H, W, bands) values with evenly spaced rows and columns, at most THINNED_SIDE of each."""
    step = 1 + max(values.shape[:2]) // THINNED_SIDE
    return values[::step, ::step]


def robust_range(values: np.ndarray, jointly: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's lowest and highest value, but for a few extreme ones.

    Args:
        values: (H, W, bands) floats, with NaN where there are no data.
        jointly: All bands get one range, which keeps colours as they are.
    """
    bands = values.shape[2]
    columns = values.reshape(-1, 1 if jointly else bands).astype(np.float64)
    with warnings.catch_warnings(action="ignore"):  # A band may have no data at all.
        quantiles = np.nanquantile(columns, [0, TAIL, 1 - TAIL, 1], axis=0)
        lowest, low_tail, high_tail, highest = np.nan_to_num(quantiles)
    # Where nearly all values are the same, the rest is the signal.
    margin = np.where(high_tail > low_tail, NEAR * (high_tail - low_tail), np.inf)
    low = np.maximum(lowest, low_tail - margin)
    high = np.minimum(highest, high_tail + margin)
    # Even a constant band needs a range that can be divided by.
    high = np.where(high > low, high, low + np.maximum(abs(low), 1))
    return np.broadcast_to(low, bands), np.broadcast_to(high, bands)


def undeclared_marker(values: np.ndarray, markers: Iterable[int] = USUAL_MARKERS) -> float | None:
    """Return a usual marker for no data, if it lies far from all other values, and those vary."""
    known = values[~np.isnan(values)]
    for marker in markers:
        is_marked = known == marker
        if not is_marked.any() or is_marked.all():
            continue
        others = known[~is_marked]
        low = float(others.min())
        high = float(others.max())
        distance_from_others = max(low - marker, marker - high)
        if distance_from_others > high - low > 0:
            return float(marker)
    return None


def neighbour_correlation(pairs: np.ndarray) -> np.ndarray:
    """From (N, 2, bands) values of neighbouring pixels, return how strongly each band's are related, from 0 to 1.

    It is near 0 for noise, and 0 for a constant.
    """
    centred = pairs - pairs.mean((0, 1), dtype=np.float64)
    varies = np.ptp(pairs, (0, 1)) > 0
    covariance = centred.prod(1).mean(0)
    variance = np.where(varies, centred.var((0, 1)), 1)
    return np.where(varies, np.abs(covariance) / variance, 0)
