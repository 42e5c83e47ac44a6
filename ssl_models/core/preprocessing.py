"""Describe how pixels are prepared for a backbone. The description is stored with its weights.

A `ValueMap` turns what a file stores into channels in 0..1. A `Preprocessing` then resizes and standardises those.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

Interpolation = Literal["bicubic", "bilinear"]
PreprocessingName = Literal["imagenet", "masked_faces", "vggface2"]
Crop = Literal["whole", "centre"]

DEFAULT_IMAGE_SIZE = 224
"""The side of a network's input, where neither a flag nor its weights give one."""

ANY_KIND = "any type"
"""The `kind` of a `ValueMap` whose range holds for files of every type."""

# ImageNet's statistics of red, green and blue in 0..1.
_PHOTO_MEAN = (0.485, 0.456, 0.406)
_PHOTO_STD = (0.229, 0.224, 0.225)

_IMAGENET_CROP_SHARE = 224 / 256
_LARGEST_SMALL_IMAGE = 64
"""Images up to this side have no margin to spare, and are kept whole."""


def canvas_for(image_size: int) -> int:
    """Return the longest side that images keep: 512 for crops of 224, so a fifth of an image has its full detail."""
    return round(image_size * 16 / 7)


@dataclass(frozen=True, kw_only=True)
class ValueMap:
    """How the values that files store become channels in 0..1, for data other than 8-bit photos."""

    kind: str
    """The files' type: "float", or an integer one such as "uint16". With ANY_KIND, the range holds in every type."""

    stored_bands: int
    """The number of bands in a file, or 0 for any number that includes `bands`."""

    bands: tuple[int, ...]
    """Each channel's band, counted from 1."""

    low: tuple[float, ...]
    """The stored value that becomes 0 in each channel. Lower ones are clipped."""

    high: tuple[float, ...]
    """The stored value that becomes 1 in each channel. Higher ones are clipped."""

    mean: tuple[float, ...]
    """Each channel's mean, in stored units. It takes the place of a pixel without data."""

    std: tuple[float, ...]
    """Each channel's standard deviation, in stored units."""

    nodata: float | None = None
    """A value that marks a pixel without data, beside NaN and what a file declares."""

    has_opacity: bool = False
    """Whether the last stored band is an opacity, in which 0 also marks a pixel without data."""

    is_colour: bool = False
    """Whether the channels are red, green and blue."""

    bits: int | None = None
    """How many bits the files say that they use, where they say so."""

    scales_each_file: bool = False
    """Whether each file's own range is first stretched to `usual_range`, as files on different scales need."""

    folds_bands: bool = False
    """Whether the three channels show all bands of a file, however many it has."""

    is_window: bool = False
    """Whether the user gave the range, which may then clip much on purpose, as a window on CT does."""

    is_for_volumes: bool = False
    """Whether it was found from the slices of volumes."""

    has_neighbours: bool = False
    """Whether the three channels of a slice are the slice before it, itself, and the one after."""

    example: str = field(default="", compare=False, repr=False)
    """A file that the map was found from, for messages. It is not stored."""

    true_colour: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """The red, green and blue one among many `bands`, if known. RGB weights start there. It is not stored."""

    @classmethod
    def like_photos(cls, bands: tuple[int, ...], low: float, high: float) -> "ValueMap":
        """Return a map for any file with these bands, with `low` as black, `high` as white and photos' statistics."""
        channels = len(bands)
        mean = low + fmean(_PHOTO_MEAN) * (high - low)
        std = fmean(_PHOTO_STD) * (high - low)
        return cls(
            kind=ANY_KIND,
            stored_bands=0,
            bands=bands,
            low=(low,) * channels,
            high=(high,) * channels,
            mean=(mean,) * channels,
            std=(std,) * channels,
        )

    @classmethod
    def folding(cls) -> "ValueMap":
        """Return a map for any file at all, which turns it into red, green and blue by that file's own range."""
        return replace(cls.like_photos((1, 2, 3), 0, 1), is_colour=True, scales_each_file=True, folds_bands=True)

    @property
    def usual_range(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The lower and the upper ends of the part of each channel's range within three deviations of its mean."""
        channels = list(zip(self.low, self.high, self.mean, self.std, strict=True))
        lower_ends = tuple(max(low, mean - 3 * std) for low, _, mean, std in channels)
        upper_ends = tuple(min(high, mean + 3 * std) for _, high, mean, std in channels)
        return lower_ends, upper_ends

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are stored, and that identify the map."""
        stored = asdict(self)
        del stored["example"], stored["true_colour"]
        for name in ("is_for_volumes", "has_neighbours"):
            if not stored[name]:
                del stored[name]
        return stored

    def stretched_to(self, low: tuple[float, ...], high: tuple[float, ...]) -> "ValueMap":
        """Return the map that gives the same input from files in other units, whose range is `low` to `high`."""
        if (low, high) == (self.low, self.high):
            return self
        means = []
        stds = []
        channels = zip(self.low, self.high, self.mean, self.std, low, high, strict=True)
        for old_low, old_high, old_mean, old_std, new_low, new_high in channels:
            scale = (new_high - new_low) / (old_high - old_low)
            means.append(new_low + (old_mean - old_low) * scale)
            stds.append(old_std * scale)
        return replace(self, low=low, high=high, mean=tuple(means), std=tuple(stds))


AS_A_VIEWER = replace(ValueMap.like_photos((1, 2, 3), 0, 255), kind="as a viewer shows it", is_colour=True)
"""Tells the decoder to give the 8-bit RGB that a viewer shows, even where that is nearly black. It is never stored."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """An antialiased resize of an image or its centre, then standardisation of its channels in 0..1."""

    image_size: int
    """Side of the network's input, in pixels."""

    crop_share: float = 1.0
    """Share of the shorter side that the centre crop keeps."""

    mean: tuple[float, ...] = _PHOTO_MEAN
    """What is subtracted from each channel in 0..1."""

    std: tuple[float, ...] = _PHOTO_STD
    """What each channel is then divided by."""

    interpolation: Interpolation = "bicubic"

    crop_mode: Literal["center", "squash"] = "center"
    """As in timm: "squash" keeps `crop_share` of each side, and so changes the aspect."""

    values: ValueMap | None = None
    """How stored values become channels. None is for 8-bit RGB photos, and shows any other file by its own range."""

    as_photos: bool = False
    """Whether the weights were trained on every file as an 8-bit photo, whatever it stored."""

    as_a_viewer: bool = False
    """Whether --as-photos asked for that. A file of more bits is then not scaled by its own range, however dark."""

    crop: Crop | None = None
    """The choice from which `crop_share` and `crop_mode` follow. None where the weights' authors have set those."""

    def __post_init__(self) -> None:
        # A config may hold whole numbers, such as a mean of [0, 0, 0], which would make tensors of integers.
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))

    @classmethod
    def for_size(cls, image_size: int) -> "Preprocessing":
        """Return ImageNet's convention: a centre crop of 7/8, except for small images, which are kept whole."""
        crop_share = _IMAGENET_CROP_SHARE if image_size > _LARGEST_SMALL_IMAGE else 1.0
        return cls(image_size=image_size, crop_share=crop_share)

    @classmethod
    def named(cls, name: PreprocessingName, image_size: int) -> "Preprocessing":
        """Return the preprocessing that --preprocessing names."""
        if name == "imagenet":
            return cls.for_size(image_size)
        return replace(_FOR_FACES[name], image_size=image_size)

    @property
    def channels(self) -> int:
        """The number of channels that the network takes."""
        return len(self.mean)

    @property
    def is_colour(self) -> bool:
        """Whether the channels are red, green and blue."""
        return self.values is None or self.values.is_colour

    @property
    def reading(self) -> ValueMap | None:
        """The map that the decoder is given."""
        return AS_A_VIEWER if self.as_a_viewer else self.values

    @property
    def face_name(self) -> PreprocessingName | None:
        """The name of the preprocessing for faces that has this one's mean, or None if none has."""
        return next((name for name, for_faces in _FOR_FACES.items() if for_faces.mean == self.mean), None)

    def with_pixels_of(self, other: "Preprocessing") -> "Preprocessing":
        """Return a copy that reads and standardises values as `other` does, to train its network further."""
        # Files are read as photos from here on only if a user asked for that.
        return replace(
            self,
            mean=other.mean,
            std=other.std,
            values=other.values,
            as_photos=other.as_a_viewer,
            as_a_viewer=other.as_a_viewer,
        )

    def with_crop(self, crop: Crop | None) -> "Preprocessing":
        """Return a copy for the whole image or its centre. Without a `crop` it keeps its choice, or else is whole."""
        crop = crop or self.crop or "whole"
        if crop == "whole":
            return replace(self, crop=crop, crop_share=1.0, crop_mode="squash")
        if self.crop == "whole" and not self.face_name:  # Faces are never cropped.
            centre_share = self.for_size(self.image_size).crop_share
            return replace(self, crop=crop, crop_share=centre_share, crop_mode="center")
        return replace(self, crop=crop)

    def taking(self, values: ValueMap) -> "Preprocessing":
        """Return a copy for data with this map.

        The data gets the mean and the spread that photos had for the network, which for most networks are 0 and 1.
        """
        if self.values and self.values.bands == values.bands:
            return replace(self, values=values)

        # How far the network's standardisation of photos lies from ImageNet's, in units of ImageNet's deviation.
        mean_for_photos = _PHOTO_MEAN if self.values else self.mean
        std_for_photos = _PHOTO_STD if self.values else self.std
        shift = (fmean(mean_for_photos) - fmean(_PHOTO_MEAN)) / fmean(_PHOTO_STD)
        scale = fmean(std_for_photos) / fmean(_PHOTO_STD)

        channels = list(zip(values.low, values.high, values.mean, values.std, strict=True))
        means = tuple((mean + shift * std - low) / (high - low) for low, high, mean, std in channels)
        stds = tuple(scale * std / (high - low) for low, high, _, std in channels)
        return replace(self, mean=means, std=stds, values=values, as_photos=False, as_a_viewer=False)

    def with_neighbours(self) -> "Preprocessing":
        """Return a copy that gives a slice of one channel together with its two neighbours."""
        assert self.values is not None
        of_channels: dict[str, Any] = {
            name: 3 * getattr(self.values, name) for name in ("bands", "low", "high", "mean", "std")
        }
        values = replace(self.values, has_neighbours=True, **of_channels)
        return replace(self, mean=3 * self.mean, std=3 * self.std, values=values)

    def to_json(self) -> dict[str, Any]:
        """Return the fields as they are stored. `as_a_viewer`, `crop` and `values` are left out unless they are set."""
        stored = asdict(self)
        for name in ("as_a_viewer", "crop"):
            if not stored[name]:
                del stored[name]
        del stored["values"]
        if self.values:
            stored["values"] = self.values.to_json()
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        """Return the preprocessing whose `to_json` gave `stored`."""
        arguments = _with_tuples(stored)
        if arguments.get("values"):
            arguments["values"] = ValueMap(**_with_tuples(arguments["values"]))
        return cls(**arguments)


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a JSON object with tuples in place of its lists."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


_WHOLE_FACE = Preprocessing(image_size=244, interpolation="bilinear", crop_mode="squash")
_FOR_FACES: dict[PreprocessingName, Preprocessing] = {
    "masked_faces": replace(_WHOLE_FACE, mean=(0.5360, 0.4703, 0.4324), std=(0.2720, 0.2469, 0.2537)),
    # Values in 0..255 less their means. VGGFace2's BGR order is folded into the first convolution, so that every
    # stored network takes RGB.
    "vggface2": replace(_WHOLE_FACE, mean=(131.0912 / 255, 103.8827 / 255, 91.4953 / 255), std=(1 / 255,) * 3),
}
