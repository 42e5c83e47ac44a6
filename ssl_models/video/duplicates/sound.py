"""Whether one video has the sound of another. The same pictures may come with another language or other music."""

from contextlib import suppress
from typing import Any

import numpy as np

from ssl_models.video.extraction.decoding import open_video

_RATE = 8000
_HOP = 400
"""Samples between two spectra, each of which covers twice as many."""
_BANDS = 40
_SILENCE = 1e-3
"""Of the full scale."""
_LARGEST_LAG = 6
"""Hops by which the sound of two copies may lie differently against their pictures."""
_STRETCH = 200
"""Hops that are judged together."""
_LEAST_COSINE = 0.85


def has_sound_of(keeper: str, copy: str, offset: float) -> bool:
    """Whether each sound track of the file `copy` is in `keeper`, `offset` seconds later. Raises `BrokenVideo`."""
    wanted = [spectra for spectra in _tracks(copy) if spectra.max(initial=0) > _SILENCE]
    offered = _tracks(keeper) if wanted else []
    hops = round(offset * _RATE / _HOP)
    lags = range(hops - _LARGEST_LAG, hops + _LARGEST_LAG + 1)
    return all(any(_agree(spectra, other, lag) for other in offered for lag in lags) for spectra in wanted)


def _agree(spectra: np.ndarray, other: np.ndarray, lag: int) -> bool:
    """Whether each stretch of `spectra` that is not quiet has the shape of `other`, `lag` hops later."""
    first = max(0, -lag)
    last = min(len(spectra), len(other) - lag)
    if last - first < len(spectra) / 2:
        return False
    ours = spectra[first:last]
    theirs = other[first + lag : last + lag]
    quiet = np.square(ours).mean() / 100
    count = max(1, len(ours) // _STRETCH)
    for our_part, their_part in zip(np.array_split(ours, count), np.array_split(theirs, count), strict=True):
        least = _LEAST_COSINE * np.linalg.norm(our_part) * np.linalg.norm(their_part)
        if np.square(our_part).mean() > quiet and np.vdot(our_part, their_part) <= least:
            return False
    return True


def _tracks(file: str) -> list[np.ndarray]:
    with open_video(file) as (container, _):
        count = len(container.streams.audio)
    tracks = []
    for number in range(count):
        with open_video(file) as (container, _):
            tracks.append(_spectra(container, container.streams.audio[number]))
    return tracks


def _spectra(container: Any, stream: Any) -> np.ndarray:
    """Return (hops, bands): the amplitudes of a track's mono mix."""
    import av

    resampler = av.AudioResampler("flt", "mono", _RATE, frame_size=_HOP)
    window = np.hanning(2 * _HOP) / _HOP
    before = np.zeros(_HOP, np.float32)
    spectra = []
    for packet in container.demux(stream):
        with suppress(av.FFmpegError, ValueError):  # A damaged packet, or one of another layout, is passed over.
            blocks = [block for frame in packet.decode() for block in resampler.resample(frame)]
            for samples in (block.to_ndarray()[0] for block in blocks if block.samples == _HOP):
                powers = np.abs(np.fft.rfft(window * np.concatenate([before, samples]))[1:]) ** 2
                spectra.append(np.sqrt(powers.reshape(_BANDS, -1).sum(1)))
                before = samples
    return np.array(spectra, np.float32).reshape(-1, _BANDS)
