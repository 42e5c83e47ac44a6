"""The frames that many otherwise different videos have, such as an intro, and that so say nothing of a video."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ssl_models.data.images import Rows
from ssl_models.video.search.collection import Collection

_MANY = 3
_STILL = 0.9
"""The cosine from which a frame only repeats the one before it."""
_SAME = 0.7
"""The cosine from which a video has a frame of the query."""
_NEARLY_BEST = 0.8
_LEAST_SAME = 0.4
"""An edited query reaches less. Videos with that share of its best cosine then have the frame, down to here."""
_ALIKE = 0.5
"""The cosine from which one stored frame may be an edit of another."""
_MOST_SHARED = 0.7
"""A video differs from another that shows less than this share of it."""
_NEARLY_ALL = 0.95
_FRAMES_COMPARED = 64


def common_frames(collection: Collection, frames: Tensor, videos: Rows, best: Tensor) -> Tensor:
    """Return (T, videos), true where a frame of the query is one that three otherwise different videos have.

    `frames` are the query's unit rows, and `best` is each one's highest cosine in each video. A frame still counts for
    a video that shows nothing but such frames, since that is their source.
    """
    level = (_NEARLY_BEST * best.amax(1, keepdim=True)).clamp(_LEAST_SAME, _SAME)
    has_frame = (best > level).numpy()
    crowded = np.flatnonzero(has_frame.sum(1) >= _MANY)
    is_common = np.zeros(best.shape, bool)
    if not len(crowded):
        return torch.from_numpy(is_common)

    involved = np.flatnonzero(has_frame[crowded].any(0))
    involved = involved[np.argsort(-collection.videos.lengths[videos[involved]], kind="stable")]
    samples = [_different_frames(collection.frames(index).rows) for index in videos[involved].tolist()]
    sizes = np.array([len(sample) for sample in samples])
    owners = np.arange(len(involved)).repeat(sizes)
    sampled_rows = torch.cat(samples)

    def shares_among(rows: Tensor) -> np.ndarray:
        """For each of the involved videos, the share of it that these rows show."""
        is_shown = torch.cat([(part @ rows.T).amax(1) > _ALIKE for part in sampled_rows.split(1024)])
        return np.bincount(owners, is_shown.cpu().numpy(), len(involved)) / sizes

    @cache
    def shares_in(holder: int) -> np.ndarray:
        return shares_among(collection.frames(int(videos[involved[holder]])).rows)

    for frame in crowded:
        remaining = has_frame[frame, involved]
        different: list[int] = []
        while remaining.any() and len(different) < _MANY:
            different.append(int(remaining.argmax()))
            remaining &= shares_in(different[-1]) < _MOST_SHARED
            remaining[different[-1]] = False
        if len(different) == _MANY:
            # The query may have only a part of what they share.
            is_source = sum(shares_in(holder) >= _NEARLY_ALL for holder in different) >= 2
            is_common[frame] = True
            is_common[frame, involved[is_source]] = False
    if is_common.any():
        is_common[:, involved[shares_among(frames[np.flatnonzero(is_common.any(1))]) >= _NEARLY_ALL]] = False
    return torch.from_numpy(is_common)


def _different_frames(rows: Tensor) -> Tensor:
    """A sample of a video's frames that are not blank. A still, such as a title card, counts only once."""
    rows = rows[rows.any(1)]
    is_new = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    is_new[1:] = (rows[1:] * rows[:-1]).sum(1) < _STILL
    rows = rows[is_new]
    return rows[:: len(rows) // _FRAMES_COMPARED + 1]
