"""The frames that many otherwise different videos have, such as an intro, and that so say nothing of a video."""

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.stores import Rows
from ssl_models.video.search.collection import Collection

_MANY_VIDEOS = 3
"""A frame that so many different videos have is common."""
_STILL_COSINE = 0.9
"""From this cosine, a frame only repeats the one before it."""
_SAME_COSINE = 0.7
"""From this cosine, a video has a frame of the query."""
_SHARE_OF_BEST = 0.8
"""An edited query reaches lower cosines. A video then has its frame from this share of the best one."""
_LOWEST_SAME_COSINE = 0.4
"""Below this cosine, no video has the frame, whatever the best one is."""
_EDITED_COSINE = 0.5
"""From this cosine, one stored frame may be an edit of another."""
_DIFFERENT_BELOW = 0.7
"""A video differs from another that shows less than this share of it."""
_NEARLY_ALL = 0.95
"""A video that others show this share of has nothing of its own, and so is their source."""
_FRAMES_COMPARED = 64
_ROWS_AT_ONCE = 1024


def common_frames(collection: Collection, frames: Tensor, videos: Rows, best: Tensor) -> Tensor:
    """Return (T, videos), true where a frame of the query is one that three otherwise different videos have.

    A frame still counts for a video that shows nothing but such frames, since that is their source.

    Args:
        collection: Holds the videos.
        frames: (T, D): the query's unit rows.
        videos: The compared videos.
        best: (T, videos): each frame's highest cosine in each of them.
    """
    level = (_SHARE_OF_BEST * best.amax(1, keepdim=True)).clamp(_LOWEST_SAME_COSINE, _SAME_COSINE)
    has_frame = (best > level).numpy()
    frequent_frames = np.flatnonzero(has_frame.sum(1) >= _MANY_VIDEOS)
    is_common = np.zeros(best.shape, bool)
    if not len(frequent_frames):
        return torch.from_numpy(is_common)

    columns = np.flatnonzero(has_frame[frequent_frames].any(0))
    columns = columns[np.argsort(-collection.videos.lengths[videos[columns]], kind="stable")]
    holders = _Holders(collection, videos[columns])
    for frame in frequent_frames:
        different = holders.different_among(has_frame[frame, columns])
        if len(different) == _MANY_VIDEOS:
            # A source is nearly all shown by two of them. The query itself may have only a part of what they share.
            is_source = sum(holders.shares_shown_by(holder) >= _NEARLY_ALL for holder in different) >= 2
            is_common[frame] = True
            is_common[frame, columns[is_source]] = False
    if is_common.any():
        common_rows = frames[np.flatnonzero(is_common.any(1))]
        is_source = holders.shares_shown_in(common_rows) >= _NEARLY_ALL
        is_common[:, columns[is_source]] = False
    return torch.from_numpy(is_common)


class _Holders:
    """The videos that have a frequent frame, the longest first, and how much of each one another shows."""

    def __init__(self, collection: Collection, videos: Rows) -> None:
        self._collection = collection
        self._videos = videos
        samples = [_distinct_frames(collection.frames(index).rows) for index in videos.tolist()]
        self._sampled_rows = torch.cat(samples)
        self._sample_sizes = np.array([len(sample) for sample in samples])
        self._holder_of_row = np.arange(len(videos)).repeat(self._sample_sizes)
        self._shares_by_holder: dict[int, np.ndarray] = {}

    def shares_shown_in(self, rows: Tensor) -> np.ndarray:
        """Return for each holder the share of it that these unit rows show."""
        parts = self._sampled_rows.split(_ROWS_AT_ONCE)
        is_shown = torch.cat([(part @ rows.T).amax(1) > _EDITED_COSINE for part in parts])
        return np.bincount(self._holder_of_row, is_shown.cpu().numpy(), len(self._videos)) / self._sample_sizes

    def shares_shown_by(self, holder: int) -> np.ndarray:
        """Return for each holder the share of it that this one shows."""
        if holder not in self._shares_by_holder:
            rows = self._collection.frames(int(self._videos[holder])).rows
            self._shares_by_holder[holder] = self.shares_shown_in(rows)
        return self._shares_by_holder[holder]

    def different_among(self, is_candidate: np.ndarray) -> list[int]:
        """Return up to three of the candidates, each of which differs from the longer ones before it."""
        different: list[int] = []
        while is_candidate.any() and len(different) < _MANY_VIDEOS:
            longest = int(is_candidate.argmax())
            different.append(longest)
            is_candidate = is_candidate & (self.shares_shown_by(longest) < _DIFFERENT_BELOW)
            is_candidate[longest] = False
        return different


def _distinct_frames(rows: Tensor) -> Tensor:
    """Return a sample of a video's frames that are not blank. A still, such as a title card, counts only once."""
    rows = rows[rows.any(1)]
    is_new = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    is_new[1:] = (rows[1:] * rows[:-1]).sum(1) < _STILL_COSINE
    rows = rows[is_new]
    return rows[:: len(rows) // _FRAMES_COMPARED + 1]
