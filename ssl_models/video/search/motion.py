"""Where one video lies in another, by what changes in them over time.

What stands still is left out, since it is the same in all that one fixed camera records.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.video.search.collection import Collection

_NEARLY_ALL = 0.95
"""This share of the part's frames must resemble their counterparts."""


class Fit(NamedTuple):
    """Where a part lies in a whole."""

    start: int
    """The row of the whole at which the part begins."""
    order: int
    """Which of the permutations fits best."""
    correlation: float


def best_fit(part: Tensor, whole: Tensor, orders: Tensor | None = None) -> Fit:
    """Slide (T, D) along (U, D), where T <= U, and return the place where their changes correlate best.

    `orders` are (N, D) permutations of the part's columns, each of which is tried.
    """
    length = len(part)
    start_count = len(whole) - length + 1
    part = part - part.mean(0)
    whole = whole - whole.mean(0)
    # The product with the whole at every start is a cross-correlation, which the FFT makes cheap.
    part_spectrum = torch.fft.rfft(part, len(whole), 0).conj()
    whole_spectrum = torch.fft.rfft(whole, dim=0)
    columns = [slice(None)] if orders is None else list(orders)
    spectra = torch.stack([(part_spectrum[:, order] * whole_spectrum).sum(1) for order in columns])
    products = torch.fft.irfft(spectra, len(whole))[:, :start_count]

    def window_sums(values: Tensor) -> Tensor:
        sums = F.pad(values.double().cumsum(0), (0, 0, 1, 0))
        return sums[length:] - sums[:start_count]

    variations = (window_sums(whole.square()) - window_sums(whole).square() / length).sum(1)
    part_variation = part.square().sum()
    # Where the whole stands still, rounding must not pass for agreement.
    variations = variations.clamp(min=part_variation / 100)
    correlations = products / (variations * part_variation).sqrt().clamp(min=1e-9)
    order, start = divmod(int(correlations.argmax()), start_count)
    return Fit(start, order, float(correlations[order, start]))


def fit_by_features(
    collection: Collection, part: int, whole: int, least_correlation: float
) -> tuple[float, float] | None:
    """Return the seconds at which the stored video `whole` shows all of `part`, and their correlation, or None."""
    part_rows, part_times = collection.frames(part)
    whole_rows, whole_times = collection.frames(whole)
    informative = part_rows.any(1).nonzero()[:, 0].tolist()
    if len(informative) < 2:
        return None
    part_rows = part_rows[informative[0] : informative[-1] + 1].cpu()
    whole_rows = whole_rows.cpu()
    # Two videos are seldom sampled at the same moments, so the part may stick out by a frame at each end.
    padded = torch.cat([whole_rows[:1], whole_rows, whole_rows[-1:]])
    if len(part_rows) > len(padded):
        return None
    start, _, correlation = best_fit(part_rows, padded)
    aligned = torch.arange(len(part_rows)) + start
    nearby = [(part_rows * padded[(aligned + step).clamp(0, len(padded) - 1)]).sum(1) for step in (-1, 0, 1)]
    cosines = torch.stack(nearby).amax(0)[part_rows.any(1)]
    resembling_share = (cosines > cosines.median() / 2).float().mean()
    if correlation < least_correlation or resembling_share < _NEARLY_ALL:
        return None
    return float(whole_times[max(start - 1, 0)] - part_times[informative[0]]), correlation
