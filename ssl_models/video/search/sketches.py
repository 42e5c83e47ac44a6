"""A shortlist from short windows of every video, so that a brief copy survives in a long query or a long video.

A sketch is the sum of a window's frames, projected to a few values and brought to unit length.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.stores import Rows

WIDTH = 128
"""The number of values in a sketch."""
WINDOW = 3
"""The seconds that a sketch stands for."""

_GROUP_SIZE = 32
_NEIGHBOURS = 48
_CROWD_SHARE = 0.8
"""A neighbour's merit is its cosine, less this share of the last neighbour's."""
_LEADERS = 12
_CHANCE_COSINE = 0.35
"""A window's leaders, its best few neighbours, are worth at least what they have beyond unrelated sketches."""

_PRODUCTS_AT_ONCE = 1 << 21
_PRODUCTS_AT_ONCE_ON_CPU = 1 << 18
"""A CPU is much faster while they fit into its cache."""
_QUERY_WINDOWS_AT_ONCE = 256
_WINDOWS_REFINED_AT_ONCE = 4
"""The sketches in the best groups of all windows together would fill a hundred megabytes."""


def random_projection(width: int) -> Tensor:
    """Return (width, WIDTH) random signs, which roughly keep cosines. Stored sketches depend on them."""
    bits = (hash_keys(Purpose.SUBSET, np.arange(width * WIDTH)) >> 20) & 1
    return torch.from_numpy(2 * bits - 1).float().view(width, WIDTH)


def sketch_stored(rows: Tensor, projection: Tensor) -> Tensor:
    """Return a sketch for each of the adjoining windows of a video's unit rows, which are a second apart."""
    whole_windows = F.pad(rows @ projection, (0, 0, 0, -len(rows) % WINDOW))
    return F.normalize(whole_windows.view(-1, WINDOW, WIDTH).sum(1))


def sketch_query(rows: Tensor, times: np.ndarray, projection: Tensor) -> Tensor:
    """Return a sketch for the window that begins at each second of a query's rows."""
    sums_before = F.pad((rows.float() @ projection).cumsum(0), (0, 0, 1, 0))
    _, starts = np.unique(np.floor(times), return_index=True)
    stops = times.searchsorted(times[starts] + WINDOW - 0.25)  # A frame a little early is still the next window's.
    return F.normalize(sums_before[stops] - sums_before[starts])


class Sketches:
    """An exact search for the nearest sketches among those of all videos.

    Args:
        sketches: (N, WIDTH): those of one video after another.
        lengths: How many each video has.
        device: Where they are searched.
    """

    def __init__(self, sketches: Tensor, lengths: Rows, device: torch.device) -> None:
        self._video_count = len(lengths)
        padding = -len(sketches) % _GROUP_SIZE
        self._rows = F.pad(sketches, (0, 0, 0, padding)).to(device, torch.float32)
        video_of_row = torch.arange(len(lengths)).repeat_interleave(torch.from_numpy(lengths))
        self._video_of_row = F.pad(video_of_row, (0, padding), value=len(lengths) - 1)

    def merits(self, window_sets: Sequence[Tensor], copies: int) -> Tensor:
        """Return (sets, videos): how likely each video shares a stretch with each set of query windows.

        All sets are served by one pass over the sketches. Of the very many videos that may resemble a window, as with
        an intro, only a few stand high, or `copies` if that is more. Most videos have minus infinity.
        """
        merits = torch.full((len(window_sets), self._video_count), -torch.inf)
        set_sizes = torch.tensor([len(windows) for windows in window_sets])
        set_of_window = torch.arange(len(window_sets)).repeat_interleave(set_sizes)
        neighbours = max(_NEIGHBOURS, 2 * copies)
        leaders = max(_LEADERS, copies)
        at_once = max(1, _QUERY_WINDOWS_AT_ONCE * _NEIGHBOURS // neighbours)
        all_windows = torch.cat(list(window_sets))
        for start in range(0, len(all_windows), at_once):
            block = slice(start, start + at_once)
            cosines, videos = self.neighbours(all_windows[block], neighbours)
            leads = cosines - _CROWD_SHARE * cosines[:, -1:]
            leads[:, :leaders] = leads[:, :leaders].maximum(cosines[:, :leaders] - _CHANCE_COSINE)
            flat_positions = set_of_window[block, None] * self._video_count + videos
            merits.view(-1).scatter_reduce_(0, flat_positions.flatten(), leads.flatten(), "amax")
        return merits

    def neighbours(self, windows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the falling cosines of the nearest sketches and their videos, each (windows, count) on the host."""
        windows = windows.to(self._rows)
        # The best sketches lie in the groups with the best maxima, and a maximum is much cheaper than a selection.
        group_maxima = self._group_maxima(windows)
        best_groups = group_maxima.T.topk(min(count, len(group_maxima))).indices
        member_cosines = self._cosines_in_groups(windows, best_groups)
        cosines, members = member_cosines.topk(min(count, member_cosines.shape[1]))
        rows = best_groups.gather(1, members // _GROUP_SIZE) * _GROUP_SIZE + members % _GROUP_SIZE
        return cosines.cpu(), self._video_of_row[rows.cpu()]

    def _group_maxima(self, windows: Tensor) -> Tensor:
        """Return (groups, windows): each window's highest cosine in each group of consecutive sketches."""
        products = _PRODUCTS_AT_ONCE_ON_CPU if self._rows.is_cpu else _PRODUCTS_AT_ONCE
        groups_at_once = max(products // len(windows) // _GROUP_SIZE, 1)
        blocks = self._rows.split(groups_at_once * _GROUP_SIZE)
        return torch.cat([(block @ windows.T).view(-1, _GROUP_SIZE, len(windows)).amax(1) for block in blocks])

    def _cosines_in_groups(self, windows: Tensor, groups: Tensor) -> Tensor:
        """Return (windows, k * group size): each window's cosines with the members of its (windows, k) `groups`."""
        grouped_rows = self._rows.view(-1, _GROUP_SIZE, WIDTH)
        cosines = []
        for start in range(0, len(windows), _WINDOWS_REFINED_AT_ONCE):
            block = slice(start, start + _WINDOWS_REFINED_AT_ONCE)
            members = grouped_rows[groups[block]].flatten(1, 2)
            cosines.append((members @ windows[block, :, None])[..., 0])
        return torch.cat(cosines)
