"""The pairs of stored videos that are worth comparing in full."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.progress import with_progress
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.stores import Rows
from ssl_models.video.duplicates.footage import glimpses, orientations
from ssl_models.video.features.videos import BrokenVideo
from ssl_models.video.retrieval.index import IndexedVideo, compute_once_per_video
from ssl_models.video.search.bars import without_bars
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.scores import compare

Pair = tuple[int, int]
"""The indices of two stored videos."""

_SHORTLIST = 32
_SECONDS_COMPARED = 120
"""A copy shows nothing that its original lacks, so the middle of a long one tells enough."""
_LEAST_MATCHED_SHARE = 0.5

_THUMBNAIL_SIDE = 8
_LEAST_CORRELATION = 0.95
_MOST_PAIRS_PER_VIDEO = 4
_LENGTH_TOLERANCE_FRAMES = 2
_VIDEOS_AT_ONCE = 64


def equal_stamps(collection: Collection) -> Iterator[Pair]:
    """Yield the pairs of videos whose files have the same stamp: one size, and the same bytes at their ends."""
    videos_by_stamp = defaultdict(list)
    for index in collection.indices.tolist():
        videos_by_stamp[collection.videos.stamps[index]].append(index)
    for first, *others in videos_by_stamp.values():
        for other in others:
            yield first, other


def similar_features(collection: Collection, threshold: float) -> Iterator[Pair]:
    """Yield each video paired with those that score above `threshold` and match most of its frames, the best first."""
    for index in with_progress(collection.indices.tolist(), len(collection), "Videos compared"):
        query = collection.as_query(index).middle(_SECONDS_COMPARED)
        others = np.setdiff1d(collection.shortlist(query, _SHORTLIST), [index])
        if not len(others):
            continue
        comparison = compare(collection, query, others)
        scores = comparison.scores()
        # Where one stretch matches, the other frames need only score half as well.
        matched_frames = (comparison.best > torch.from_numpy(scores) / 2).sum(0)
        matched_shares = (matched_frames / comparison.counts.sum(0).clamp(min=1)).numpy()
        proposed = np.flatnonzero((scores > threshold) & (matched_shares > _LEAST_MATCHED_SHARE))
        mean_scores = comparison.best.mean(0).numpy()[proposed]
        best_first = proposed[np.argsort(-mean_scores, kind="stable")]
        for other in others[best_first].tolist():
            yield index, other


def similar_glimpses(collection: Collection) -> Iterator[Pair]:
    """Yield the pairs of videos of about one length whose thumbnails agree in some orientation.

    This finds copies whose features have little in common: turned ones, those with bars, heavily compressed ones, and
    those that pass for title cards.
    """
    indices, thumbnails = _thumbnails_by_length(collection)
    lengths = collection.videos.lengths[indices]
    for start in range(0, len(indices), _VIDEOS_AT_ONCE):
        block = np.arange(start, min(start + _VIDEOS_AT_ONCE, len(indices)))
        stop = int(lengths.searchsorted(lengths[block[-1]] + _LENGTH_TOLERANCE_FRAMES, side="right"))
        others = np.arange(start, stop)
        correlations = _correlate(thumbnails[block], thumbnails[start:stop])

        is_later = others > block[:, None]
        is_about_as_long = lengths[others] <= lengths[block, None] + _LENGTH_TOLERANCE_FRAMES
        correlations = correlations.where(torch.from_numpy(is_later & is_about_as_long), 0)
        best = correlations.topk(min(_MOST_PAIRS_PER_VIDEO, len(others)))
        for row, rank in (best.values > _LEAST_CORRELATION).nonzero().tolist():
            other = others[best.indices[row, rank]]
            yield int(indices[block[row]]), int(indices[other])


def _thumbnails_by_length(collection: Collection) -> tuple[Rows, Tensor]:
    """Return the indices of the readable videos, the shortest first, and their (videos, glimpses, cells) thumbnails.

    The thumbnails are made once, and kept in the store's index.
    """

    def make_thumbnails(missing: Rows, _broken: BrokenFiles) -> Iterator[IndexedVideo]:
        for index in missing.tolist():
            file = collection.file(index)
            if file is not None:
                with suppress(BrokenVideo):
                    frames = glimpses(str(file.absolute()))
                    yield index, torch.stack([_thumbnail(frame) for frame in frames]), None

    folder = collection.folder / "glimpses"
    cache, indices, positions_in_cache = compute_once_per_video(
        folder, collection.videos, "Glancing at", make_thumbnails
    )
    by_length = np.argsort(collection.videos.lengths[indices], kind="stable")
    thumbnails = cache.all_frames(positions_in_cache[by_length]).float()
    return indices[by_length], thumbnails.view(len(indices), -1, _THUMBNAIL_SIDE**2)


def _thumbnail(frame: Tensor) -> Tensor:
    """Return a few grey levels of a (3, H, W) frame without its bars, less their mean, as a flat unit vector."""
    greys = without_bars(frame).float().mean(0, keepdim=True)
    cells = F.adaptive_avg_pool2d(greys, _THUMBNAIL_SIDE).flatten()
    return F.normalize(cells - cells.mean(), dim=0)


def _correlate(first: Tensor, second: Tensor) -> Tensor:
    """Return the (B, N) correlations of the thumbnails of B and of N videos, each in its best orientation."""
    turned = first[:, :, orientations(_THUMBNAIL_SIDE)]  # (B, glimpses, orientations, cells)
    correlations = torch.einsum("bgoc,ngc->bnog", turned, second)
    # The median ignores one of the three glimpses, which may fall on a cut.
    return correlations.median(3).values.amax(2)
