"""The settings that say how stored values become a network's input."""

from dataclasses import dataclass, field

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import FREE

_LARGEST_VALUE = 1e30
"""Stored values beyond this count as no data."""

_MOST_BANDS = 1024


@dataclass(frozen=True, kw_only=True)
class PixelsConfig:
    """How stored values become the input. What is unset comes from the weights, or else is found from the data."""

    bands: tuple[int, ...] = field(default=(), metadata={"one_by_one": True})
    """The bands that become the network's channels, counted from 1. Unset: all."""

    value_range: tuple[float, ...] = ()
    """LOW HIGH: values beyond these are clipped. Give one pair for all channels, or one for each."""

    mean: tuple[float, ...] = ()
    """For all channels or for each: in stored units, or as shares of the range if all lie in 0..1."""

    std: tuple[float, ...] = ()
    """The standard deviation, given in the same way."""

    nodata: float | None = None
    """A value that marks a pixel without data, beside NaN and what a GeoTIFF or DICOM file declares."""

    colour: bool | None = None
    """The three channels are red, green and blue, so pictures show them so, and pretraining may change their hue.
    Unset: as the files say."""

    true_colour: tuple[int, ...] = field(default=(), metadata={"one_by_one": True})
    """RED GREEN BLUE: the three among many bands on which RGB weights start. Unset: by the bands' names in a GeoTIFF,
    or 4 3 2 for Sentinel-2's 12 or 13 bands."""

    scales_by_modality: tyro.conf.Suppress[bool] = True
    """Whether the kind of a scan decides an unset --scale-each-file. A resumed run keeps its stored value."""

    # These two may change on a resume, because that compares the mapping that follows from them.
    scale_each_file: bool | None = field(default=None, metadata=FREE)
    """Stretch the range of each file or volume to the input's. Unset: as the weights do; else for embedding, for MRI
    and X-ray, and for files on different scales."""

    as_photos: bool = field(default=False, metadata=FREE)
    """Read every file as the 8-bit RGB picture that a viewer shows, whatever it stores."""

    def __post_init__(self) -> None:
        self._check_value_range()
        if len(self.bands) > _MOST_BANDS or not all(1 <= band <= _MOST_BANDS for band in self.bands):
            raise UserError(f"--bands is {' '.join(map(str, self.bands))}. They count from 1, up to {_MOST_BANDS:,}.")
        if self.true_colour and (len(set(self.true_colour)) != 3 or len(self.true_colour) != 3):
            raise UserError(
                f"--true-colour is {' '.join(map(str, self.true_colour))}. Give three bands: RED GREEN BLUE."
            )
        means_are_finite = all(abs(mean) < _LARGEST_VALUE for mean in self.mean)
        stds_are_positive = all(0 < std < _LARGEST_VALUE for std in self.std)
        if not means_are_finite or not stds_are_positive:
            raise UserError("--mean must be finite, and --std finite and above 0.")
        if self.nodata is not None and not abs(self.nodata) <= _LARGEST_VALUE:  # Written so that NaN is refused too.
            raise UserError("NaN, infinity and values beyond 1e30 always count as no data. Leave out --nodata.")
        if self.as_photos and self.maps_values:
            raise UserError(
                "--as-photos leaves no use for --bands, --true-colour, --value-range, --nodata, --colour or "
                "--scale-each-file."
            )
        if self.scale_each_file and self.value_range:
            raise UserError("--value-range gives all files one range. Leave out either it or --scale-each-file.")

    @property
    def maps_values(self) -> bool:
        """Whether any setting says how stored values become channels. --mean and --std only apply after that."""
        optional_choices = (self.nodata, self.colour, self.scale_each_file)
        return bool(self.bands or self.true_colour or self.value_range) or any(
            choice is not None for choice in optional_choices
        )

    def _check_value_range(self) -> None:
        lows = self.value_range[::2]
        highs = self.value_range[1::2]
        is_in_pairs = len(lows) == len(highs)
        rises = all(-_LARGEST_VALUE < low < high < _LARGEST_VALUE for low, high in zip(lows, highs, strict=False))
        if not is_in_pairs or not rises:
            as_typed = " ".join(map(str, self.value_range))
            raise UserError(f"--value-range is {as_typed}. Give LOW HIGH, the lower one first.")
