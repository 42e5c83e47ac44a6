"""Whether one video's file holds all that another does: what moves, the whole pictures, and the sound."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.evaluation.duplicates.agreement import Tolerance, pictures_agree
from ssl_models.video.duplicates.footage import SIDE, Footage, Track, orientations, oriented
from ssl_models.video.duplicates.sound import has_sound_of
from ssl_models.video.extraction.decoding import frames_at
from ssl_models.video.search.motion import best_fit

_FOR_FRAMES = Tolerance(overall=0.8, local=12, colour=30, least_detail=2)
_GRID = 0.1
"""Seconds between the moments by which two videos are laid over each other."""
_SLACK = 0.5
"""Seconds by which a copy may stick out at each end."""
_LONGEST_CARD = 10
"""The same, where it shows only blank frames or a title card."""
_NEARBY = 0.15
"""Seconds within which a frame's twin is looked for."""
_BUCKET = 0.5
"""In each stretch of so many seconds, one frame must have a twin. At another frame rate not all have."""
_LEAST_CORRELATION = 0.5
_LEAST_MOTION = 0.5
"""Grey levels. With less, the videos may be any two stretches of one still scene."""
_UNEXPLAINED = 0.35
"""The most of the motion that may differ."""
_GAINS = 0.75, 1.33
"""How far the contrast may differ, as it does when a converter mistakes the range of levels."""
_MOMENTS_OF_EACH_KIND = 3
_LONGEST_COMPARED = 640
_RIM = 2
"""Pixels at the edge, into which a bar may have bled."""
_FRAMES_AT_ONCE = 8192


class Placement(NamedTuple):
    offset: float
    """How many seconds later the keeper shows what the copy does."""
    correlation: float


class _Overlay(NamedTuple):
    placement: Placement
    orientation: int
    """Of the copy, to lie as the keeper does."""
    gain: float
    still_difference: Tensor
    """The copy's cells are about `gain` times the keeper's, plus this."""


def locate(copy: Footage, keeper: Footage, body: tuple[float, float]) -> Placement | None:
    """Return where `keeper` has all of `copy`, or None if it does not. Raises `BrokenVideo`.

    `body` is the span of the copy without any blank frames and title cards at its ends.
    """
    if copy.checksum == keeper.checksum:
        return Placement(0, 1)
    for ours, theirs in product(copy.tracks, keeper.tracks):
        overlay = _overlay(ours, theirs, body)
        twins = None if overlay is None else _telling_twins(ours, theirs, overlay)
        if overlay is None or twins is None:
            continue
        our_frames = frames_at(copy.file, ours.times[twins[:, 0]].tolist())
        their_frames = frames_at(keeper.file, theirs.times[twins[:, 1]].tolist())
        if all(
            _frames_agree(ours.bars.cut_from(our_frame), theirs.bars.cut_from(their_frame), overlay)
            for our_frame, their_frame in zip(our_frames, their_frames, strict=True)
        ):
            return overlay.placement if has_sound_of(keeper.file, copy.file, overlay.placement.offset) else None
    return None


def _shown_at(track: Track, times: np.ndarray) -> np.ndarray:
    return (track.times.searchsorted(times + 1e-6) - 1).clip(min=0)


def _overlay(copy: Track, keeper: Track, body: tuple[float, float]) -> _Overlay | None:
    """Return the place and orientation in which the copy's motion fits best, if it fits into the keeper at all."""
    our_times = np.arange(body[0], min(body[1], copy.end), _GRID)
    their_times = np.arange(-_SLACK, keeper.end + _SLACK, _GRID)
    if not 1 < len(our_times) <= len(their_times):
        return None
    ours = copy.greys[_shown_at(copy, our_times)].float()
    theirs = keeper.greys[_shown_at(keeper, their_times)].float()
    coarse = [F.avg_pool2d(greys.view(-1, SIDE, SIDE), 2).flatten(1) for greys in (ours, theirs)]
    fit = best_fit(coarse[0], coarse[1], orientations(SIDE // 2))
    offset = float(their_times[fit.start] - our_times[0])
    overhang = max(-offset, copy.end + offset - keeper.end)
    if fit.correlation < _LEAST_CORRELATION or overhang > _LONGEST_CARD:
        return None
    ours = ours[:, orientations(SIDE)[fit.order]]
    theirs = theirs[fit.start : fit.start + len(ours)]
    gain = float((ours.std() / theirs.std()).clamp(*_GAINS))
    still_difference = (ours - gain * theirs).median(0).values
    return _Overlay(Placement(offset, fit.correlation), fit.order, gain, still_difference)


def _telling_twins(copy: Track, keeper: Track, overlay: _Overlay) -> np.ndarray | None:
    """Return None unless what moves agrees. Else (N, 2) frames of both to look at: the worst twins, and some others."""
    times = copy.times + overlay.placement.offset
    frames = np.flatnonzero((times > -_GRID) & (times < keeper.end))
    if not len(frames):
        return None
    order = orientations(SIDE)[overlay.orientation]
    blocks = np.split(frames, range(_FRAMES_AT_ONCE, len(frames), _FRAMES_AT_ONCE))
    found = [_twins(copy.greys[block][:, order], times[block], keeper, overlay) for block in blocks]
    twins, squares, peaks = (np.concatenate(parts) for parts in zip(*found, strict=True))

    # A last sliver of time counts to the stretch before it, as its few frames may have no twins.
    elapsed = times[frames] - times[frames[0]]
    buckets = np.minimum(elapsed // _BUCKET, max(elapsed[-1] // _BUCKET - 1, 0))
    by_error = np.lexsort((squares, buckets))
    best = by_error[np.unique(buckets[by_error], return_index=True)[1]]
    motion = float(copy.greys[frames[best]].float().var(0, correction=0).mean().sqrt())
    if motion < _LEAST_MOTION or math.sqrt(squares[best].mean()) > _UNEXPLAINED * motion:
        return None
    worst = best[np.argsort(-peaks[best])[:_MOMENTS_OF_EACH_KIND]]
    spread = best[np.linspace(0, len(best) - 1, _MOMENTS_OF_EACH_KIND).astype(int)]
    chosen = np.union1d(worst, spread)
    return np.stack([frames[chosen], twins[chosen]], 1)


def _twins(
    greys: Tensor, times: np.ndarray, keeper: Track, overlay: _Overlay
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For frames at these times of the keeper: its most similar nearby frames, and the mean square and top errors."""
    expected = greys.float() - overlay.still_difference
    first = _shown_at(keeper, times - _NEARBY)
    last = np.minimum(_shown_at(keeper, times + _NEARBY) + 1, len(keeper.times) - 1)
    candidates = np.minimum(first + np.arange((last - first).max() + 1)[:, None], last)
    squares = torch.stack([(expected - overlay.gain * keeper.greys[row]).square().mean(1) for row in candidates])
    twins = candidates[squares.argmin(0).numpy(), np.arange(len(times))]
    peaks = (expected - overlay.gain * keeper.greys[twins]).abs().amax(1)
    return twins, squares.amin(0).numpy(), peaks.numpy()


def _frames_agree(copy: Tensor, keeper: Tensor, overlay: _Overlay) -> bool:
    copy = oriented(copy, overlay.orientation)
    # The greys of a track stretch from black to white, as RGB does.
    keeper = (overlay.gain * keeper + overlay.still_difference.mean()).round().clamp(0, 255).byte()
    height, width = np.minimum(copy.shape[1:], keeper.shape[1:]).tolist()
    scale = min(1, _LONGEST_COMPARED / max(height, width))
    size = max(1, round(scale * width)), max(1, round(scale * height))
    first, second = (to_pil_image(frame).resize(size, Image.Resampling.BICUBIC) for frame in (keeper, copy))
    inside = (_RIM, _RIM, size[0] - _RIM, size[1] - _RIM) if min(size) > 8 * _RIM else None
    return pictures_agree(first.crop(inside), second.crop(inside), _FOR_FRAMES)
