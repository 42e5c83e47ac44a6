"""The hold-out of a run of format 1, which stored none and chose it anew at every start."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Keys = Callable[[Rows], Rows]

_FEWEST, _MOST = 20, 1000
_NONE = np.zeros(0, np.int64)


def stored_split(
    identity: Mapping[str, Any],
    labels: Rows,
    scenes: Rows | None,
    has_evaluation: bool,
    keys: Keys,
    as_record: Callable[[Rows], dict[str, Any]],
) -> dict[str, Any]:
    """Return the record of a run's division.

    Args:
        identity: The run's.
        labels: Each image's class, or -1.
        scenes: Each tile's scene, for a run on tiles.
        has_evaluation: Whether other images were given to score on.
        keys: The hash that orders a subset.
        as_record: From the sorted indices of the held-out images to a record.
    """
    if identity["split"] is not None:
        return identity["split"]
    share = identity["settings"]["holdout_share"]
    if has_evaluation:
        held = _NONE
    elif identity["settings"].get("pairs", "views") != "views":
        held = _identities(labels, share, keys)
    else:
        held = _images(len(labels), scenes, share, keys)
    return as_record(np.sort(held))


def _images(total: int, scenes: Rows | None, share: float, keys: Keys) -> Rows:
    count = min(round(total * share), _MOST)
    if count < _FEWEST:
        return _NONE
    if scenes is None:
        return np.argsort(keys(np.arange(total)), kind="stable")[:count]
    turns = keys(scenes)
    order = np.argsort(turns, kind="stable")
    ends = np.flatnonzero(np.diff(turns[order], append=-1)) + 1
    ends = ends[2 * ends <= total]
    return order[: ends[min(int(ends.searchsorted(count)), len(ends) - 1)]] if len(ends) else _NONE


def _identities(labels: Rows, share: float, keys: Keys) -> Rows:
    with_company = np.flatnonzero((np.bincount(labels + 1)[labels + 1] > 1) & (labels != -1))
    order = with_company[np.lexsort((keys(with_company), keys(labels[with_company])))]
    ends = np.flatnonzero(np.diff(labels[order], append=-1)) + 1
    count = min(round(len(ends) * share), max(2, int((ends <= _MOST).sum())))
    if min(count, len(ends) - count) < 2 or ends[count - 1] < _FEWEST:
        return _NONE
    return order[: ends[count - 1]]
