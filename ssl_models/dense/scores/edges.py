"""odsF: the F-measure of edges at the one threshold that is best for a whole data set (Martin et al. 2004).

SciPy and scikit-image are imported where they are used, as training does not need them.
"""

import numpy as np

THRESHOLDS = np.arange(1, 100) / 100
_RADIUS = 4
"""Pixels. An edge's direction is smoothed over it, and a stronger pixel within it suppresses a weaker one."""
_MARGIN = 1.01
"""A pixel is suppressed only by one that is this many times as strong."""
_BORDER = 5
"""Pixels. Edges fade out over this distance from the image's border."""


def edge_counts(levels: np.ndarray, label: np.ndarray, tolerance: float, suppressed: bool = True) -> np.ndarray:
    """Return one image's matched, predicted and true edge pixels at each threshold, as (3, thresholds).

    Args:
        levels: (H, W) uint8, as a prediction is saved.
        label: (H, W) in 0..1. Nothing counts where it is NaN.
        tolerance: How far an edge may lie from the true one, as a share of the image's diagonal.
        suppressed: Whether to begin with non-maximum suppression.
    """
    from skimage.morphology import thin

    if suppressed:
        levels = suppress(levels)
    strength = np.where(np.isnan(label), 0, levels) / 255
    true_points = np.argwhere(thin(label > 0.5))
    distance = tolerance * float(np.hypot(*label.shape))

    counts = np.zeros((3, len(THRESHOLDS)), np.int64)
    previous_area = -1
    for index, threshold in enumerate(THRESHOLDS):
        is_edge = strength >= threshold
        area = is_edge.sum()
        if area == previous_area:  # The same pixels give the same counts, and matching them is slow.
            counts[:, index] = counts[:, index - 1]
            continue
        previous_area = area
        predicted_points = np.argwhere(thin(is_edge))
        matched = most_matches(predicted_points, true_points, distance)
        counts[:, index] = (matched, len(predicted_points), len(true_points))
    return counts


def ods_f(counts: np.ndarray) -> float:
    """Return odsF in percent, from the sum of all images' `edge_counts`."""
    matched, predicted, true = counts
    f_measures = 2 * matched / np.maximum(predicted + true, 1)
    return 100 * float(f_measures.max())


def suppress(levels: np.ndarray) -> np.ndarray:
    """Thin (H, W) uint8 edge strengths by non-maximum suppression across each edge (Dollár and Zitnick 2013)."""
    from scipy.ndimage import map_coordinates

    if min(levels.shape) < 2:
        return np.zeros_like(levels)
    strength = _triangle_filter(levels / 255, 1)
    angles = _angles_across_edges(strength)

    rows, columns = strength.nonzero()
    steps = [sign * distance for distance in range(1, _RADIUS + 1) for sign in (-1, 1)]
    for step in steps:
        angle = angles[rows, columns]
        neighbours = (rows + step * np.sin(angle), columns + step * np.cos(angle))
        neighbour_strength = map_coordinates(strength, neighbours, order=1, mode="nearest")
        survives = _MARGIN * strength[rows, columns] >= neighbour_strength
        rows = rows[survives]
        columns = columns[survives]

    maxima = np.zeros_like(strength)
    maxima[rows, columns] = strength[rows, columns]
    return np.floor(255 * maxima * _border_fade(*levels.shape) + 0.5).astype(np.uint8)


def most_matches(predicted: np.ndarray, true: np.ndarray, distance: float) -> int:
    """Return the most one-to-one pairs of (N, 2) and (M, 2) points that lie no further apart than `distance`.

    That is the maximum flow from a source, through the predicted and then the true points, to a sink.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow
    from scipy.spatial import KDTree

    if not len(predicted) or not len(true):
        return 0
    pairs = KDTree(predicted).sparse_distance_matrix(KDTree(true), distance, output_type="ndarray")
    predicted_nodes = np.arange(len(predicted))
    true_nodes = len(predicted) + np.arange(len(true))
    source = len(predicted) + len(true)
    sink = source + 1
    starts = np.concatenate([np.full_like(predicted_nodes, source), pairs["i"], true_nodes], dtype=np.int32)
    ends = np.concatenate([predicted_nodes, true_nodes[pairs["j"]], np.full_like(true_nodes, sink)], dtype=np.int32)
    capacities = csr_array((np.ones_like(starts), (starts, ends)), shape=(sink + 1, sink + 1))
    return int(maximum_flow(capacities, source, sink).flow_value)


def _angles_across_edges(strength: np.ndarray) -> np.ndarray:
    """Return the direction in 0..pi that crosses the edge at each pixel, from the second derivatives."""
    dy, dx = np.gradient(_triangle_filter(strength, _RADIUS))
    dyy, dxy = np.gradient(dy)
    dxx = np.gradient(dx, axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nan_to_num(np.arctan(dyy * np.sign(-dxy) / (dxx + 1e-5))) % np.pi


def _border_fade(height: int, width: int) -> np.ndarray:
    """Return (H, W) factors that rise from 0 at the image's border to 1 inside it."""
    border = min(_BORDER, height // 2, width // 2)

    def ramp(length: int) -> np.ndarray:
        positions = np.arange(length)
        return (np.minimum(positions, positions[::-1]) / border).clip(max=1)

    return np.outer(ramp(height), ramp(width))


def _triangle_filter(values: np.ndarray, radius: int) -> np.ndarray:
    from scipy.ndimage import convolve1d

    weights = (radius + 1 - np.abs(np.arange(-radius, radius + 1))) / (radius + 1) ** 2
    smoothed_down = convolve1d(values, weights, 0, mode="reflect")
    return convolve1d(smoothed_down, weights, 1, mode="reflect")
