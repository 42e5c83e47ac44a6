"""A shortlist from short windows of every video, so that a brief copy survives in a long query or a long video."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.data.images import Rows
from ssl_models.data.randomness import Purpose, hash_keys

WIDTH, WINDOW = 128, 3
"""The values of a sketch, and the seconds that it stands for."""
_GROUP, _NEIGHBOURS, _PRODUCTS_AT_ONCE = 32, 48, 1 << 21
_QUERY_WINDOWS_AT_ONCE, _CROWD_SHARE = 256, 0.8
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
        step = max(_PRODUCTS_AT_ONCE // len(windows) // _GROUP, 1) * _GROUP
        # The best sketches lie in the best groups, and a maximum is much cheaper than a selection.
        tops = torch.cat([(x @ windows.T).view(-1, _GROUP, len(windows)).amax(1) for x in self._rows.split(step)])
        groups = tops.T.topk(min(count, len(tops))).indices
        members = self._rows.view(-1, _GROUP, WIDTH)[groups].flatten(1, 2)
        cosines, places = (members @ windows[..., None])[..., 0].topk(min(count, members.shape[1]))
        found = groups.gather(1, places // _GROUP) * _GROUP + places % _GROUP
        return cosines.cpu(), self._owners[found.cpu()]

    def shortlist(self, windows: Tensor, count: int, alike: int) -> Rows:
        """Rising. Of the very many videos that may resemble a window, as with an intro, only a few stand high."""
        merits = torch.full((self._videos,), -torch.inf)
        neighbours = max(_NEIGHBOURS, 2 * alike)
        leaders = max(_LEADERS, alike)
        for part in windows.split(max(1, _QUERY_WINDOWS_AT_ONCE * _NEIGHBOURS // neighbours)):
            cosines, videos = self.neighbours(part, neighbours)
            leads = cosines - _CROWD_SHARE * cosines[:, -1:]
            leads[:, :leaders] = leads[:, :leaders].maximum(cosines[:, :leaders] - _BY_CHANCE)
            merits.scatter_reduce_(0, videos.flatten(), leads.flatten(), "amax")
        return np.sort(merits.topk(min(count, int(merits.isfinite().sum()))).indices.numpy())
