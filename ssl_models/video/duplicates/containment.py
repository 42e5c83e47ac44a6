"""Whether one video's file, the keeper, holds all that another does, the copy.

The tests go from cheap to costly:
1. The copy's motion is slid along the keeper's, to find the offset and orientation at which they fit best.
2. Each frame of the copy is paired with its twin, the most similar frame of the keeper at about that time. What moves
   must agree throughout.
3. A few twins are compared as whole pictures.
4. The keeper must have the copy's sound.
"""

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
from ssl_models.video.duplicates.footage import TRACK_SIDE, Footage, Track, orientations, oriented
from ssl_models.video.duplicates.sound import has_sound_of
from ssl_models.video.extraction.decoding import frames_at
from ssl_models.video.search.motion import best_fit

_GRID_SECONDS = 0.1
"""The step between the moments at which two videos are laid over each other."""
_SLACK_SECONDS = 0.5
"""How far a copy may stick out at each end of the keeper."""
_LONGEST_CARD_SECONDS = 10
"""How far a copy may stick out where it shows only blank frames or a title card."""
_LEAST_CORRELATION = 0.5
_GAIN_RANGE = (0.75, 1.33)
"""How far the contrast may differ, as it does when a converter mistakes the range of levels."""

_TWIN_SEARCH_SECONDS = 0.15
"""How far before and after its expected time a frame's twin is looked for."""
_BUCKET_SECONDS = 0.5
"""In each stretch of this length, one frame must have a twin. At another frame rate not all have."""
_LEAST_MOTION = 0.5
"""In grey levels. With less motion, the videos may be any two stretches of one still scene."""
_MOST_UNEXPLAINED_SHARE = 0.35
"""The largest share of the motion that may differ."""
_FRAMES_AT_ONCE = 8192

_FRAME_TOLERANCE = Tolerance(overall=0.8, local=12, colour=30, least_detail=2)
_MOMENTS_OF_EACH_KIND = 3
"""So many of the worst twins are compared as whole pictures, and so many more that are spread over the video."""
_LONGEST_COMPARED_SIDE = 640
_RIM_PIXELS = 2
"""The edge of a frame that is not compared, because a bar may have bled into it."""


class Placement(NamedTuple):
    """Where a copy lies in its keeper."""

    offset: float
    """How many seconds later the keeper shows what the copy does."""
    correlation: float
    """How well their motion agrees there, at most 1."""


class _Overlay(NamedTuple):
    """How to lay the copy over the keeper: its cells are about `gain` times the keeper's, plus `still_difference`."""

    placement: Placement
    orientation: int
    """How the copy must be turned and mirrored to lie as the keeper does."""
    gain: float
    still_difference: Tensor
    """(cells,) the part of the difference that does not change over time."""


class _Twins(NamedTuple):
    """For each of N frames of the copy, the most similar nearby frame of the keeper. Errors are in grey levels."""

    keeper_frames: np.ndarray
    mean_squared_errors: np.ndarray
    peak_errors: np.ndarray


def locate(copy: Footage, keeper: Footage, body: tuple[float, float]) -> Placement | None:
    """Return where `keeper` has all of `copy`, or None if it does not. Raise `BrokenVideo` if either cannot be read.

    `body` is the start and end, in seconds, of the copy without any blank frames and title cards at its ends.
    """
    if copy.checksum == keeper.checksum:
        return Placement(offset=0, correlation=1)
    for copy_track, keeper_track in product(copy.tracks, keeper.tracks):
        overlay = _best_overlay(copy_track, keeper_track, body)
        if overlay is None:
            continue
        times = _times_to_inspect(copy_track, keeper_track, overlay)
        if times is None:
            continue
        copy_times, keeper_times = times
        frame_pairs = zip(frames_at(copy.file, copy_times), frames_at(keeper.file, keeper_times), strict=True)
        if all(
            _frames_agree(copy_track.bars.cut_from(copy_frame), keeper_track.bars.cut_from(keeper_frame), overlay)
            for copy_frame, keeper_frame in frame_pairs
        ):
            return overlay.placement if has_sound_of(keeper.file, copy.file, overlay.placement.offset) else None
    return None


def _best_overlay(copy: Track, keeper: Track, body: tuple[float, float]) -> _Overlay | None:
    """Return the offset and orientation in which the copy's motion fits best, or None if it fits nowhere."""
    body_start, body_end = body
    copy_times = np.arange(body_start, min(body_end, copy.end), _GRID_SECONDS)
    keeper_times = np.arange(-_SLACK_SECONDS, keeper.end + _SLACK_SECONDS, _GRID_SECONDS)
    if not 1 < len(copy_times) <= len(keeper_times):
        return None
    copy_greys = copy.greys[copy.frames_shown_at(copy_times)].float()
    keeper_greys = keeper.greys[keeper.frames_shown_at(keeper_times)].float()

    fit = best_fit(_halved(copy_greys), _halved(keeper_greys), orientations(TRACK_SIDE // 2))
    offset = float(keeper_times[fit.start] - copy_times[0])
    overhang = max(-offset, copy.end + offset - keeper.end)
    if fit.correlation < _LEAST_CORRELATION or overhang > _LONGEST_CARD_SECONDS:
        return None

    copy_greys = copy_greys[:, orientations(TRACK_SIDE)[fit.order]]
    keeper_greys = keeper_greys[fit.start : fit.start + len(copy_greys)]
    gain = float((copy_greys.std() / keeper_greys.std()).clamp(*_GAIN_RANGE))
    still_difference = (copy_greys - gain * keeper_greys).median(0).values
    return _Overlay(Placement(offset, fit.correlation), fit.order, gain, still_difference)


def _halved(greys: Tensor) -> Tensor:
    """Return (T, cells) frames of a track with half as many cells each way."""
    return F.avg_pool2d(greys.view(-1, TRACK_SIDE, TRACK_SIDE), 2).flatten(1)


def _times_to_inspect(copy: Track, keeper: Track, overlay: _Overlay) -> tuple[list[float], list[float]] | None:
    """Return the times, in the copy and in the keeper, of the twins to compare as whole pictures.

    Return None unless what moves agrees throughout.
    """
    times_in_keeper = copy.times + overlay.placement.offset
    frames = np.flatnonzero((times_in_keeper > -_GRID_SECONDS) & (times_in_keeper < keeper.end))
    if not len(frames):
        return None
    twins = _find_twins(copy, frames, keeper, overlay)

    best = _best_in_each_bucket(times_in_keeper[frames], twins.mean_squared_errors)
    motion = float(copy.greys[frames[best]].float().var(0, correction=0).mean().sqrt())
    unexplained = math.sqrt(twins.mean_squared_errors[best].mean())
    if motion < _LEAST_MOTION or unexplained > _MOST_UNEXPLAINED_SHARE * motion:
        return None

    worst = best[np.argsort(-twins.peak_errors[best])[:_MOMENTS_OF_EACH_KIND]]
    spread = best[np.linspace(0, len(best) - 1, _MOMENTS_OF_EACH_KIND).astype(int)]
    chosen = np.union1d(worst, spread)
    return copy.times[frames[chosen]].tolist(), keeper.times[twins.keeper_frames[chosen]].tolist()


def _best_in_each_bucket(times: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the position of the lowest error in each short stretch of the rising `times`."""
    elapsed = times - times[0]
    # A last sliver of time counts to the stretch before it, as its few frames may have no twins.
    last_bucket = max(elapsed[-1] // _BUCKET_SECONDS - 1, 0)
    buckets = np.minimum(elapsed // _BUCKET_SECONDS, last_bucket)
    order = np.lexsort((errors, buckets))
    _, first_of_each_bucket = np.unique(buckets[order], return_index=True)
    return order[first_of_each_bucket]


def _find_twins(copy: Track, frames: np.ndarray, keeper: Track, overlay: _Overlay) -> _Twins:
    """Return the twins of these `frames` of the copy. They are found a block at a time, to limit the memory."""
    cell_order = orientations(TRACK_SIDE)[overlay.orientation]
    blocks = []
    for block in np.split(frames, range(_FRAMES_AT_ONCE, len(frames), _FRAMES_AT_ONCE)):
        expected_greys = copy.greys[block][:, cell_order].float() - overlay.still_difference
        times_in_keeper = copy.times[block] + overlay.placement.offset
        blocks.append(_nearest_frames(expected_greys, times_in_keeper, keeper, overlay.gain))
    return _Twins(
        keeper_frames=np.concatenate([twins.keeper_frames for twins in blocks]),
        mean_squared_errors=np.concatenate([twins.mean_squared_errors for twins in blocks]),
        peak_errors=np.concatenate([twins.peak_errors for twins in blocks]),
    )


def _nearest_frames(expected_greys: Tensor, times: np.ndarray, keeper: Track, gain: float) -> _Twins:
    """Return the keeper's frames, near the (N,) `times`, that `gain` brings closest to the (N, cells) greys."""
    first = keeper.frames_shown_at(times - _TWIN_SEARCH_SECONDS)
    last = np.minimum(keeper.frames_shown_at(times + _TWIN_SEARCH_SECONDS) + 1, len(keeper.times) - 1)
    steps = np.arange((last - first).max() + 1)
    candidates = np.minimum(first + steps[:, None], last)  # (steps, N). A shorter window repeats its last frame.
    errors = torch.stack([(expected_greys - gain * keeper.greys[frames]).square().mean(1) for frames in candidates])
    nearest = candidates[errors.argmin(0).numpy(), np.arange(len(times))]
    peak_errors = (expected_greys - gain * keeper.greys[nearest]).abs().amax(1)
    return _Twins(nearest, errors.amin(0).numpy(), peak_errors.numpy())


def _frames_agree(copy: Tensor, keeper: Tensor, overlay: _Overlay) -> bool:
    """Return whether two (3, H, W) uint8 frames without their bars agree, once `overlay` has been applied."""
    copy = oriented(copy, overlay.orientation)
    # The greys of a track stretch from black to white, as RGB does, so the same gain and difference apply.
    keeper = (overlay.gain * keeper + overlay.still_difference.mean()).round().clamp(0, 255).byte()

    height, width = np.minimum(copy.shape[1:], keeper.shape[1:]).tolist()
    scale = min(1, _LONGEST_COMPARED_SIDE / max(height, width))
    size = (max(1, round(scale * width)), max(1, round(scale * height)))
    return pictures_agree(_resized_without_rim(keeper, size), _resized_without_rim(copy, size), _FRAME_TOLERANCE)


def _resized_without_rim(frame: Tensor, size: tuple[int, int]) -> Image.Image:
    """Return a frame as a picture of this (width, height), less its rim. A tiny picture keeps its rim."""
    picture = to_pil_image(frame).resize(size, Image.Resampling.BICUBIC)
    if min(size) <= 8 * _RIM_PIXELS:
        return picture
    return picture.crop((_RIM_PIXELS, _RIM_PIXELS, picture.width - _RIM_PIXELS, picture.height - _RIM_PIXELS))
