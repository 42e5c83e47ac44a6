"""The pairs of stored videos that are worth comparing in full."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.console import with_progress
from ssl_models.data.images import Rows
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.video.duplicates.footage import glimpses, orientations
from ssl_models.video.features.videos import BrokenVideo
from ssl_models.video.retrieval.index import Made, kept_for_each
from ssl_models.video.search.bars import without_bars
from ssl_models.video.search.collection import Collection
from ssl_models.video.search.scores import compare

Pair = tuple[int, int]

_SHORTLIST = 32
_SECONDS_COMPARED = 120
"""A copy shows nothing that its original lacks, so the middle of a long one tells enough."""
_SIDE = 8
_LEAST_CORRELATION = 0.95
_MOST_FOR_A_VIDEO = 4
_FRAMES_APART = 2
_VIDEOS_AT_ONCE = 64


def equal_stamps(collection: Collection) -> Iterator[Pair]:
    """Yield the videos whose files have one size and the same ends."""
    alike = defaultdict(list)
    for index in collection.indices.tolist():
        alike[collection.videos.stamps[index]].append(index)
    for first, *others in alike.values():
        yield from ((first, other) for other in others)


def similar_features(collection: Collection, threshold: float) -> Iterator[Pair]:
    """Yield each video with those that match most of its frames, the best first."""
    for index in with_progress(collection.indices.tolist(), len(collection), "Videos compared"):
        query = collection.as_query(index).middle(_SECONDS_COMPARED)
        others = np.setdiff1d(collection.shortlist(query, _SHORTLIST), [index])
        if not len(others):
            continue
        found = compare(collection, query, others)
        scores = found.scores()
        # Where one stretch matches, the rest need only score half as well.
        shares = ((found.best > torch.from_numpy(scores) / 2).sum(0) / found.counts.sum(0).clamp(min=1)).numpy()
        proposed = np.flatnonzero((scores > threshold) & (shares > 0.5))
        closeness = found.best.mean(0).numpy()[proposed]
        yield from ((index, other) for other in others[proposed[np.argsort(-closeness, kind="stable")]].tolist())


def similar_glimpses(collection: Collection) -> Iterator[Pair]:
    """Yield videos of one length whose thumbnails agree in some orientation.

    This finds copies whose features have little in common: turned ones, those with bars, heavily compressed ones, and
    those that pass for title cards. The thumbnails are kept in the index.
    """

    def make(missing: Rows, _broken: BrokenFiles) -> Iterator[Made]:
        for index in missing.tolist():
            file = collection.file(index)
            if file is not None:
                with suppress(BrokenVideo):
                    yield index, torch.stack([_thumbnail(frame) for frame in glimpses(str(file.absolute()))]), None

    kept, indices, places = kept_for_each(collection.folder / "glimpses", collection.videos, "Glancing at", make)
    by_length = np.argsort(collection.videos.lengths[indices], kind="stable")
    indices = indices[by_length]
    lengths = collection.videos.lengths[indices]
    thumbnails = kept.all_frames(places[by_length]).float().view(len(indices), -1, _SIDE**2)
    for start in range(0, len(indices), _VIDEOS_AT_ONCE):
        block = np.arange(start, min(start + _VIDEOS_AT_ONCE, len(indices)))
        stop = int(lengths.searchsorted(lengths[block[-1]] + _FRAMES_APART, side="right"))
        others = np.arange(start, stop)
        turned = thumbnails[block][:, :, orientations(_SIDE)]
        # Of the three moments, one may fall on a cut.
        correlations = torch.einsum("bmod,nmd->bnom", turned, thumbnails[start:stop]).median(3).values.amax(2)
        is_possible = (others > block[:, None]) & (lengths[others] <= lengths[block, None] + _FRAMES_APART)
        best = correlations.where(torch.from_numpy(is_possible), 0).topk(min(_MOST_FOR_A_VIDEO, len(others)))
        for row, rank in (best.values > _LEAST_CORRELATION).nonzero().tolist():
            yield int(indices[block[row]]), int(indices[others[best.indices[row, rank]]])


def _thumbnail(frame: Tensor) -> Tensor:
    """Greys less their mean, as a unit vector."""
    greys = F.adaptive_avg_pool2d(without_bars(frame).float().mean(0, keepdim=True), _SIDE).flatten()
    return F.normalize(greys - greys.mean(), dim=0)
