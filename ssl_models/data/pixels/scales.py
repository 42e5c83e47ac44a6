"""Whether the files of a data set are on one scale of values, so that one range can serve them all."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssl_models.data.pixels.pixel_samples import FileSample
from ssl_models.data.pixels.stored_values import bands_without_opacity, known_values
from ssl_models.data.stretching import TAIL, neighbour_correlation, undeclared_marker

_MAX_SHARE_OF_STRAYS = 0.1
_OTHER_LEVEL = 2
"""Files of another type or depth whose usual level differs by more than this factor are on another scale."""
_FAR_DIMMER = 8
"""A scene is dim if the level of the whole data set is more than so many times its own."""
_MAX_SHARE_OF_DIM_FILES = 0.05
_CLEAR_CORRELATION = 0.5
"""In a clear picture, neighbouring pixels are correlated more strongly than this."""
_CLEAR_CONTRAST = 0.5
"""The values of a clear picture span more than this share of its level."""


class _Format(NamedTuple):
    """What a file declares of its values."""

    kind: str
    bands: int
    bits: int | None


def without_strays(samples: Sequence[FileSample], nodata: float | None) -> list[FileSample]:
    """Leave out the files with other bands or on another declared scale than the commonest, if there are only a few."""
    on_common_scale = _on_the_commonest_scale(samples, nodata)
    has_few_strays = len(on_common_scale) >= (1 - _MAX_SHARE_OF_STRAYS) * len(samples)
    return on_common_scale if has_few_strays else list(samples)


def why_scales_differ(samples: Sequence[FileSample], nodata: float | None) -> str | None:
    """Return the reason why each of these files, which have the same bands, should be scaled by itself, or None."""
    if len(_on_the_commonest_scale(samples, nodata)) < len(samples):
        return "their types or bit depths differ"
    if all(sample.raster.has_units for sample in samples):
        return None

    pairs_of_files = [_pairs_with_data(sample, nodata) for sample in samples]
    overall_level = _level(np.concatenate(pairs_of_files))
    scene_levels: dict[int, float] = defaultdict(float)
    for sample, pairs in zip(samples, pairs_of_files, strict=True):
        scene_levels[sample.scene] = max(scene_levels[sample.scene], _level(pairs))

    # Open water and an empty field of view are dim on any scale. What tells of another one is a whole, dim picture.
    dim_pictures = [
        sample
        for sample, pairs in zip(samples, pairs_of_files, strict=True)
        if _FAR_DIMMER * scene_levels[sample.scene] < overall_level and _is_clear_picture(pairs)
    ]
    if len(dim_pictures) <= _MAX_SHARE_OF_DIM_FILES * len(samples):
        return None
    example = dim_pictures[0]
    return f"{example.name} reaches {scene_levels[example.scene]:.4g}, and others {overall_level:.4g}"


def _on_the_commonest_scale(samples: Sequence[FileSample], nodata: float | None) -> list[FileSample]:
    """Return the files of the commonest format, and those of other formats with its bands and about its level."""
    formats = [_Format(sample.raster.kind, sample.raster.bands, sample.raster.bits) for sample in samples]
    counts = Counter(formats)
    if len(counts) == 1:
        return list(samples)
    commonest, _ = counts.most_common(1)[0]
    levels = defaultdict(list)
    for file_format, sample in zip(formats, samples, strict=True):
        levels[file_format].append(_level(_pairs_with_data(sample, nodata)))

    def is_like_the_commonest(file_format: _Format) -> bool:
        lower, higher = sorted([np.median(levels[file_format]), np.median(levels[commonest])])
        # Bytes never share a scale with a wider type, even at a similar level.
        is_of_like_type = (file_format.kind == "uint8") == (commonest.kind == "uint8")
        return file_format.bands == commonest.bands and is_of_like_type and bool(higher <= _OTHER_LEVEL * lower)

    like_formats = set(filter(is_like_the_commonest, counts))
    return [sample for file_format, sample in zip(formats, samples, strict=True) if file_format in like_formats]


def _pairs_with_data(sample: FileSample, nodata: float | None) -> np.ndarray:
    """Return the sample's (N, 2, bands) pairs of neighbours that have data. Opacity is no part of them."""
    raster = sample.raster
    bands = bands_without_opacity(raster.bands, raster.has_alpha)
    pairs = known_values(raster, bands, nodata, has_opacity=False)
    lacks_data = np.isnan(pairs) | (pairs == undeclared_marker(pairs))
    return pairs[~lacks_data.any((1, 2))]


def _level(values: np.ndarray) -> float:
    """Return the largest magnitude, but for a few hot pixels."""
    if not values.size:
        return 0.0
    return float(np.quantile(np.abs(values), 1 - TAIL))


def _is_clear_picture(pairs: np.ndarray) -> bool:
    """Return whether any band of (N, 2, bands) neighbours has both contrast and structure."""
    if not pairs.size:
        return False
    low_tail, high_tail = np.quantile(pairs, [TAIL, 1 - TAIL], axis=(0, 1))
    has_contrast = high_tail - low_tail > _CLEAR_CONTRAST * _level(pairs)
    has_structure = neighbour_correlation(pairs) > _CLEAR_CORRELATION
    return bool((has_contrast & has_structure).any())
