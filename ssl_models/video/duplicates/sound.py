"""Whether one video has the sound of another. The same pictures may come with another language or other music.

Sound is compared as coarse spectrograms of shape (hops, bands), where a hop is a twentieth of a second.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from ssl_models.video.extraction.decoding import open_video

_SAMPLE_RATE = 8000
_HOP_SAMPLES = 400
"""The samples between two spectra, each of which covers twice as many."""
_BANDS = 40
_SILENCE = 1e-3
"""A track is silent if no amplitude exceeds this share of the full scale."""
_LARGEST_LAG_HOPS = 6
"""How differently the sound of two copies may lie against their pictures."""
_STRETCH_HOPS = 200
"""The length of the stretches that are judged one by one."""
_QUIET_RATIO = 100
"""A stretch is not judged if the whole track has at least this many times its mean power."""
_LEAST_COSINE = 0.85


def has_sound_of(keeper: str, copy: str, offset: float) -> bool:
    """Return whether each audible sound track of the file `copy` is in the file `keeper`, `offset` seconds later.

    Raise `BrokenVideo` if either cannot be opened.
    """
    copy_tracks = [track for track in _spectrograms(copy) if track.max(initial=0) > _SILENCE]
    if not copy_tracks:
        return True
    keeper_tracks = _spectrograms(keeper)
    expected_lag = round(offset * _SAMPLE_RATE / _HOP_SAMPLES)
    lags = range(expected_lag - _LARGEST_LAG_HOPS, expected_lag + _LARGEST_LAG_HOPS + 1)

    def is_in_keeper(track: np.ndarray) -> bool:
        return any(_tracks_agree(track, keeper_track, lag) for keeper_track in keeper_tracks for lag in lags)

    return all(is_in_keeper(track) for track in copy_tracks)


def _tracks_agree(copy: np.ndarray, keeper: np.ndarray, lag: int) -> bool:
    """Return whether each stretch of `copy` that is not quiet has the shape of `keeper`, `lag` hops later.

    The two must overlap for at least half of the copy.
    """
    start = max(0, -lag)
    stop = min(len(copy), len(keeper) - lag)
    if stop - start < len(copy) / 2:
        return False
    copy = copy[start:stop]
    keeper = keeper[start + lag : stop + lag]

    quiet_power = np.square(copy).mean() / _QUIET_RATIO
    stretch_count = max(1, len(copy) // _STRETCH_HOPS)
    stretches = zip(np.array_split(copy, stretch_count), np.array_split(keeper, stretch_count), strict=True)
    for copy_stretch, keeper_stretch in stretches:
        is_audible = np.square(copy_stretch).mean() > quiet_power
        least_product = _LEAST_COSINE * np.linalg.norm(copy_stretch) * np.linalg.norm(keeper_stretch)
        if is_audible and np.vdot(copy_stretch, keeper_stretch) <= least_product:
            return False
    return True


def _spectrograms(file: str) -> list[np.ndarray]:
    """Return the spectrogram of each of a file's sound tracks."""
    with open_video(file) as (container, _):
        track_count = len(container.streams.audio)
    spectrograms = []
    for number in range(track_count):
        # Reading a track takes the container to its end, so each track opens the file again.
        with open_video(file) as (container, _):
            spectrograms.append(_spectrogram(container, container.streams.audio[number]))
    return spectrograms


def _spectrogram(container: Any, stream: Any) -> np.ndarray:
    """Return the (hops, bands) amplitudes of the mono mix of one PyAV audio stream."""
    import av

    resampler = av.AudioResampler("flt", "mono", _SAMPLE_RATE, frame_size=_HOP_SAMPLES)
    window = np.hanning(2 * _HOP_SAMPLES) / _HOP_SAMPLES
    previous_hop = np.zeros(_HOP_SAMPLES, np.float32)
    spectra = []
    for packet in container.demux(stream):
        with suppress(av.FFmpegError, ValueError):  # A damaged packet, or one of another layout, is passed over.
            blocks = [block for frame in packet.decode() for block in resampler.resample(frame)]
            for block in blocks:
                if block.samples == _HOP_SAMPLES:
                    hop = block.to_ndarray()[0]
                    spectra.append(_band_amplitudes(window * np.concatenate([previous_hop, hop])))
                    previous_hop = hop
    return np.array(spectra, np.float32).reshape(-1, _BANDS)


def _band_amplitudes(samples: np.ndarray) -> np.ndarray:
    """Return the amplitude of windowed samples in each of the equally wide bands, without the constant part."""
    powers = np.abs(np.fft.rfft(samples)[1:]) ** 2
    return np.sqrt(powers.reshape(_BANDS, -1).sum(1))
