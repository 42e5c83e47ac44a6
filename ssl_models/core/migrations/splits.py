"""The hold-out of a run of format 1, which stored none and chose it anew at every start."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Keys = Callable[[Rows], Rows]

_FEWEST_HELD_OUT = 20
_MOST_HELD_OUT = 1000
_NO_ROWS = np.zeros(0, np.int64)


def stored_split(
    identity: Mapping[str, Any],
    labels: Rows,
    scenes: Rows | None,
    has_evaluation: bool,
    keys: Keys,
    as_record: Callable[[Rows], dict[str, Any]],
) -> dict[str, Any]:
    """Return the record of a run's division into training and held-out images, choosing it again if none is stored.

    Args:
        identity: The run's stored identity.
        labels: (N,) each image's class, or -1.
        scenes: (N,) each tile's scene, for a run on tiles.
        has_evaluation: Whether other images were given to score on.
        keys: Returns the hashes by which indices, classes or scenes are put in a random order.
        as_record: Returns the record for the sorted indices of the held-out images.
    """
    if identity["split"] is not None:
        return identity["split"]
    share = identity["settings"]["holdout_share"]
    trains_on_identities = identity["settings"].get("pairs", "views") != "views"
    if has_evaluation:
        held_out = _NO_ROWS
    elif trains_on_identities:
        held_out = _hold_out_identities(labels, share, keys)
    else:
        held_out = _hold_out_images(len(labels), scenes, share, keys)
    return as_record(np.sort(held_out))


def _hold_out_images(total: int, scenes: Rows | None, share: float, keys: Keys) -> Rows:
    """Return the indices of a random `share` of the images. Of tiles it takes whole scenes, and at most half."""
    count = min(round(total * share), _MOST_HELD_OUT)
    if count < _FEWEST_HELD_OUT:
        return _NO_ROWS
    if scenes is None:
        return np.argsort(keys(np.arange(total)), kind="stable")[:count]

    scene_keys = keys(scenes)
    order = np.argsort(scene_keys, kind="stable")
    scene_ends = _ends_of_runs(scene_keys[order])
    scene_ends = scene_ends[2 * scene_ends <= total]
    if len(scene_ends) == 0:
        return _NO_ROWS
    last_scene = min(int(scene_ends.searchsorted(count)), len(scene_ends) - 1)
    return order[: scene_ends[last_scene]]


def _hold_out_identities(labels: Rows, share: float, keys: Keys) -> Rows:
    """Return the indices of all images of a random `share` of the identities that have at least two."""
    images_of_same_label = np.bincount(labels + 1)[labels + 1]
    candidates = np.flatnonzero((images_of_same_label > 1) & (labels != -1))
    order = candidates[np.lexsort((keys(candidates), keys(labels[candidates])))]
    identity_ends = _ends_of_runs(labels[order])

    most_identities = max(2, int((identity_ends <= _MOST_HELD_OUT).sum()))
    held_out_identities = min(round(len(identity_ends) * share), most_identities)
    training_identities = len(identity_ends) - held_out_identities
    if min(held_out_identities, training_identities) < 2:
        return _NO_ROWS
    count = identity_ends[held_out_identities - 1]
    return order[:count] if count >= _FEWEST_HELD_OUT else _NO_ROWS


def _ends_of_runs(values: Rows) -> Rows:
    """Return the index after each run of equal, non-negative values: [2, 3] for [7, 7, 4]."""
    return np.flatnonzero(np.diff(values, append=-1)) + 1
