"""Whether the files of a data set are on one scale of values, so that one range can serve them all."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ssl_models.data.pixels.pixel_samples import Seen
from ssl_models.data.pixels.shares import known_values
from ssl_models.data.pixels.stretching import TAIL, neighbour_correlation, undeclared_marker

_MOST_STRAYS = 0.1
_OTHER_LEVEL = 2
"""Files of another type or depth whose usual level differs by more than this factor are on another scale."""
_FAR_DIMMER = 8
_MOST_DIM = 0.05
_CLEAR_CORRELATION = 0.5
_CLEAR_CONTRAST = 0.5


def without_strays(seen: Sequence[Seen], nodata: float | None) -> list[Seen]:
    """Leave out the files with other bands or on another declared scale than the commonest, if there are only a few."""
    usual = _of_the_usual_scale(seen, nodata)
    return usual if len(usual) >= (1 - _MOST_STRAYS) * len(seen) else list(seen)


def why_scales_differ(seen: Sequence[Seen], nodata: float | None) -> str | None:
    """Return the reason why each of these files, which have the same bands, should be scaled by itself."""
    if len(_of_the_usual_scale(seen, nodata)) < len(seen):
        return "their types or bit depths differ"
    if all(sample.raster.has_units for sample in seen):
        return None
    values = [_values(sample, nodata) for sample in seen]
    levels: dict[int, float] = defaultdict(float)
    for sample, own in zip(seen, values, strict=True):
        levels[sample.scene] = max(levels[sample.scene], _level(own))
    top = _level(np.concatenate(values))
    # Open water and an empty field of view are dim on any scale. What tells of another one is a whole, dim picture.
    dim = [
        sample
        for sample, own in zip(seen, values, strict=True)
        if _FAR_DIMMER * levels[sample.scene] < top and _is_clear_picture(own)
    ]
    if len(dim) <= _MOST_DIM * len(seen):
        return None
    return f"{dim[0].name} reaches {levels[dim[0].scene]:.4g}, and others {top:.4g}"


def _of_the_usual_scale(seen: Sequence[Seen], nodata: float | None) -> list[Seen]:
    forms = [(sample.raster.kind, sample.raster.bands, sample.raster.bits) for sample in seen]
    counts = Counter(forms)
    if len(counts) == 1:
        return list(seen)
    levels = defaultdict(list)
    for form, sample in zip(forms, seen, strict=True):
        levels[form].append(_level(_values(sample, nodata)))
    usual = counts.most_common(1)[0][0]

    def is_like_the_usual(form: tuple[str, int, int | None]) -> bool:
        low, high = sorted([np.median(levels[form]), np.median(levels[usual])])
        is_of_like_type = (form[0] == "uint8") == (usual[0] == "uint8")
        return form[1] == usual[1] and is_of_like_type and bool(high <= _OTHER_LEVEL * low)

    alike = set(filter(is_like_the_usual, counts))
    return [sample for form, sample in zip(forms, seen, strict=True) if form in alike]


def _values(sample: Seen, nodata: float | None) -> np.ndarray:
    """(N, 2, bands) neighbours, of those that have data. Opacity is no part of them."""
    raster = sample.raster
    bands = tuple(range(1, raster.bands + 1 - raster.has_alpha))
    values = known_values(raster, bands, nodata, has_opacity=False)
    marker = undeclared_marker(values)
    return values[~(np.isnan(values) | (values == marker)).any((1, 2))]


def _level(values: np.ndarray) -> float:
    """The largest magnitude, but for a few hot pixels."""
    return float(np.quantile(np.abs(values), 1 - TAIL)) if values.size else 0.0


def _is_clear_picture(values: np.ndarray) -> bool:
    if not values.size:
        return False
    first, last = np.quantile(values, [TAIL, 1 - TAIL], axis=(0, 1))
    has_contrast = last - first > _CLEAR_CONTRAST * _level(values)
    return bool((has_contrast & (neighbour_correlation(values) > _CLEAR_CORRELATION)).any())
