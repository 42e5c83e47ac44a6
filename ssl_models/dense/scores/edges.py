"""odsF: the F-measure of edges at the one threshold that is best for a whole data set (Martin et al. 2004).

SciPy and scikit-image are imported where they are used, as training does not need them.
"""

import numpy as np

THRESHOLDS = np.arange(1, 100) / 100
_RADIUS, _MARGIN, _BORDER = 4, 1.01, 5


def suppress(levels: np.ndarray) -> np.ndarray:
    """Non-maximum suppression across each edge (Dollár and Zitnick 2013). (H, W) uint8 in and out."""
    from scipy.ndimage import map_coordinates

    if min(levels.shape) < 2:
        return np.zeros_like(levels)
    strength = _triangle(levels / 255, 1)
    down, across = np.gradient(_triangle(strength, _RADIUS))
    (yy, xy), xx = np.gradient(down), np.gradient(across, axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        angles = np.nan_to_num(np.arctan(yy * np.sign(-xy) / (xx + 1e-5))) % np.pi
    rows, columns = strength.nonzero()
    kept = np.zeros_like(strength)
    for step in (sign * distance for distance in range(1, _RADIUS + 1) for sign in (-1, 1)):
        places = rows + step * np.sin(angles[rows, columns]), columns + step * np.cos(angles[rows, columns])
        survives = _MARGIN * strength[rows, columns] >= map_coordinates(strength, places, order=1, mode="nearest")
        rows, columns = rows[survives], columns[survives]
    kept[rows, columns] = strength[rows, columns]
    border = min(_BORDER, *(side // 2 for side in levels.shape))
    fade = [(np.minimum(np.arange(side), np.arange(side)[::-1]) / border).clip(max=1) for side in levels.shape]
    return np.floor(255 * kept * np.outer(*fade) + 0.5).astype(np.uint8)


def _triangle(values: np.ndarray, radius: int) -> np.ndarray:
    from scipy.ndimage import convolve1d

    weights = (radius + 1 - np.abs(np.arange(-radius, radius + 1))) / (radius + 1) ** 2
    return convolve1d(convolve1d(values, weights, 0, mode="reflect"), weights, 1, mode="reflect")


def most_matches(predicted: np.ndarray, true: np.ndarray, distance: float) -> int:
    """The most pairs, one to one, of points (N, 2) and (M, 2) that lie no further apart than `distance`."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow
    from scipy.spatial import KDTree

    if not len(predicted) or not len(true):
        return 0
    pairs = KDTree(predicted).sparse_distance_matrix(KDTree(true), distance, output_type="ndarray")
    left, right = np.arange(len(predicted)), len(predicted) + np.arange(len(true))
    source, sink = right[-1] + 1, right[-1] + 2
    starts = np.concatenate([np.full_like(left, source), pairs["i"], right], dtype=np.int32)
    ends = np.concatenate([left, right[pairs["j"]], np.full_like(right, sink)], dtype=np.int32)
    graph = csr_array((np.ones_like(starts), (starts, ends)), shape=(sink + 1, sink + 1))
    return int(maximum_flow(graph, source, sink).flow_value)


def edge_counts(levels: np.ndarray, label: np.ndarray, tolerance: float, suppressed: bool = True) -> np.ndarray:
    """(3, thresholds): one image's matched, predicted and true pixels.

    Args:
        levels: (H, W) uint8, as a prediction is saved.
        label: (H, W) in 0..1. Nothing counts where it is NaN.
        tolerance: A share of the image's diagonal.
        suppressed: Whether to begin with non-maximum suppression.
    """
    from skimage.morphology import thin

    strength = np.where(np.isnan(label), 0, suppress(levels) if suppressed else levels) / 255
    true, distance = np.argwhere(thin(label > 0.5)), tolerance * float(np.hypot(*label.shape))
    counts, marked_before = np.zeros((3, len(THRESHOLDS)), np.int64), -1
    for index, threshold in enumerate(THRESHOLDS):
        marked = strength >= threshold
        if marked.sum() != marked_before:
            predicted, marked_before = np.argwhere(thin(marked)), marked.sum()
            found = most_matches(predicted, true, distance), len(predicted), len(true)
        counts[:, index] = found
    return counts


def ods_f(counts: np.ndarray) -> float:
    """In percent, from the sum of `edge_counts`."""
    matched, predicted, true = counts
    return 100 * float((2 * matched / np.maximum(predicted + true, 1)).max())
