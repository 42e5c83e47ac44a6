"""A shortlist from short windows of every video, so that a brief copy survives in a long query or a long video."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import Rows

WIDTH, WINDOW = 128, 3
"""The values of a sketch, and the seconds that it stands for."""
_GROUP, _NEIGHBOURS = 32, 48
_PRODUCTS_AT_ONCE = 1 << 21
_PRODUCTS_IN_CACHE = 1 << 18
"""On a CPU, which is much faster while they fit into its cache."""
_QUERY_WINDOWS_AT_ONCE, _CROWD_SHARE = 256, 0.8
_WINDOWS_REFINED_AT_ONCE = 4
_LEADERS, _BY_CHANCE = 12, 0.35
"""A window's best few are worth at least what their cosine has beyond that of unrelated sketches."""


def projection(width: int) -> Tensor:
    """(width, WIDTH) random signs, which roughly keep cosines. Stored sketches depend on them."""
    bits = hash_keys(Purpose.SUBSET, np.arange(width * WIDTH)) >> 20 & 1
    return torch.from_numpy(2 * bits - 1).float().view(width, WIDTH)


def sketch_stored(rows: Tensor, signs: Tensor) -> Tensor:
    """One for each window of a video's unit rows, which are a second apart."""
    small = F.pad(rows @ signs, (0, 0, 0, -len(rows) % WINDOW))
    return F.normalize(small.view(-1, WINDOW, WIDTH).sum(1))


def sketch_query(rows: Tensor, times: np.ndarray, signs: Tensor) -> Tensor:
    """One for the window that begins at each second."""
    sums = F.pad((rows.float() @ signs).cumsum(0), (0, 0, 1, 0))
    starts = np.unique(np.floor(times), return_index=True)[1]
    return F.normalize(sums[times.searchsorted(times[starts] + WINDOW - 0.25)] - sums[starts])


class Sketches:
    def __init__(self, sketches: Tensor, lengths: Rows, device: torch.device) -> None:
        """Those of one video after another, which has `lengths` of them."""
        spare, self._videos = -len(sketches) % _GROUP, len(lengths)
        self._rows = F.pad(sketches, (0, 0, 0, spare)).to(device, torch.float32)
        owners = torch.arange(len(lengths)).repeat_interleave(torch.from_numpy(lengths))
        self._owners = F.pad(owners, (0, spare), value=len(lengths) - 1)

    def neighbours(self, windows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each (windows, count), on the host: the cosines of the most similar sketches, falling, and their videos."""
        windows = windows.to(self._rows)
        products = _PRODUCTS_IN_CACHE if self._rows.is_cpu else _PRODUCTS_AT_ONCE
        step = max(products // len(windows) // _GROUP, 1) * _GROUP
        # The best sketches lie in the best groups, and a maximum is much cheaper than a selection.
        tops = torch.cat([(x @ windows.T).view(-1, _GROUP, len(windows)).amax(1) for x in self._rows.split(step)])
        groups = tops.T.topk(min(count, len(tops))).indices
        grouped = self._rows.view(-1, _GROUP, WIDTH)
        # A few windows at a time, as the sketches of all their groups would fill a hundred megabytes.
        few = zip(groups.split(_WINDOWS_REFINED_AT_ONCE), windows.split(_WINDOWS_REFINED_AT_ONCE), strict=True)
        members = torch.cat([(grouped[best].flatten(1, 2) @ part[..., None])[..., 0] for best, part in few])
        cosines, places = members.topk(min(count, members.shape[1]))
        found = groups.gather(1, places // _GROUP) * _GROUP + places % _GROUP
        return cosines.cpu(), self._owners[found.cpu()]

    def merits(self, windows: Sequence[Tensor], alike: int) -> Tensor:
        """Return (len(windows), videos): how likely each video shares a stretch with each set of windows.

        All sets are served by one pass over the sketches. Of the very many videos that may resemble a window, as with
        an intro, only a few stand high, or `alike` if that is more. Most videos have minus infinity.
        """
        merits = torch.full((len(windows), self._videos), -torch.inf)
        sets = torch.arange(len(windows)).repeat_interleave(torch.tensor([len(x) for x in windows]))
        neighbours = max(_NEIGHBOURS, 2 * alike)
        leaders = max(_LEADERS, alike)
        at_once = max(1, _QUERY_WINDOWS_AT_ONCE * _NEIGHBOURS // neighbours)
        all_windows = torch.cat(list(windows))
        for start in range(0, len(all_windows), at_once):
            cosines, videos = self.neighbours(all_windows[start : start + at_once], neighbours)
            leads = cosines - _CROWD_SHARE * cosines[:, -1:]
            leads[:, :leaders] = leads[:, :leaders].maximum(cosines[:, :leaders] - _BY_CHANCE)
            places = sets[start : start + at_once, None] * self._videos + videos
            merits.view(-1).scatter_reduce_(0, places.flatten(), leads.flatten(), "amax")
        return merits
