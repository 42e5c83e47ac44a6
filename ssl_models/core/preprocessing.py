"""How pixels are prepared for a backbone. Stored with its weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

Interpolation = Literal["bicubic", "bilinear"]
PreprocessingName = Literal["imagenet", "masked_faces", "vggface2"]
Crop = Literal["whole", "centre"]

ANY_KIND = "any type"
_PHOTO_MEAN = (0.485, 0.456, 0.406)
_PHOTO_STD = (0.229, 0.224, 0.225)


def canvas_for(image_size: int) -> int:
    """The longest side that images keep: 512 for crops of 224, which leaves a fifth of an image its full detail."""
    return round(image_size * 16 / 7)


@dataclass(frozen=True, kw_only=True)
class ValueMap:
    """How the values that files store become channels in 0..1, for data other than 8-bit photos."""

    kind: str
    """The files' type: "float", or an integer one such as "uint16". With ANY_KIND, the range holds in every type."""
    stored_bands: int
    """0 for any number that includes `bands`."""
    bands: tuple[int, ...]
    """Each channel's band, counted from 1."""
    low: tuple[float, ...]
    """The stored value that becomes 0 in each channel. Those beyond `low` and `high` are clipped."""
    high: tuple[float, ...]
    mean: tuple[float, ...]
    """Of the data, as stored. It takes the place of a pixel without data."""
    std: tuple[float, ...]
    nodata: float | None = None
    """Marks such a pixel, beside NaN and what a file declares."""
    has_opacity: bool = False
    """Then a 0 in the last stored band does too."""
    is_colour: bool = False
    bits: int | None = None
    """How many bits the files say that they use, where they say so."""
    scales_each_file: bool = False
    """Whether each file's own range is first stretched to `usual_range`, as files on different scales need."""
    folds_bands: bool = False
    """Whether the three channels show all bands of a file, however many it has."""
    example: str = field(default="", compare=False, repr=False)
    """A file that it was found from, for messages. It is not stored."""

    @classmethod
    def like_photos(cls, bands: tuple[int, ...], low: float, high: float) -> "ValueMap":
        """For any file with these bands. `low` is black, `high` is white, and the statistics are those of photos."""
        count = len(bands)
        return cls(
            kind=ANY_KIND,
            stored_bands=0,
            bands=bands,
            low=(low,) * count,
            high=(high,) * count,
            mean=(low + fmean(_PHOTO_MEAN) * (high - low),) * count,
            std=(fmean(_PHOTO_STD) * (high - low),) * count,
        )

    @classmethod
    def folding(cls) -> "ValueMap":
        """For any file at all, which it turns into red, green and blue by that file's own range."""
        return replace(cls.like_photos((1, 2, 3), 0, 1), is_colour=True, scales_each_file=True, folds_bands=True)

    @property
    def usual_range(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The ends of the part of each channel's range that lies within three standard deviations of its mean."""
        channels = list(zip(self.low, self.high, self.mean, self.std, strict=True))
        starts = tuple(max(low, mean - 3 * std) for low, _, mean, std in channels)
        ends = tuple(min(high, mean + 3 * std) for _, high, mean, std in channels)
        return starts, ends

    def stretched_to(self, low: tuple[float, ...], high: tuple[float, ...]) -> "ValueMap":
        """The same input from files in other units."""
        scales = [(d - c) / (b - a) for a, b, c, d in zip(self.low, self.high, low, high, strict=True)]
        mean = tuple(c + (x - a) * scale for x, a, c, scale in zip(self.mean, self.low, low, scales, strict=True))
        std = tuple(x * scale for x, scale in zip(self.std, scales, strict=True))
        return self if (low, high) == (self.low, self.high) else replace(self, low=low, high=high, mean=mean, std=std)


AS_A_VIEWER = replace(ValueMap.like_photos((1, 2, 3), 0, 255), kind="as a viewer shows it", is_colour=True)
"""Tells the decoder to give the 8-bit RGB that a viewer shows, even where that is nearly black. It is never stored."""


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """An antialiased resize of an image or its centre, then standardisation of its channels in 0..1."""

    image_size: int
    crop_share: float = 1.0
    """Share of the shorter side that the centre crop keeps."""
    mean: tuple[float, ...] = _PHOTO_MEAN
    std: tuple[float, ...] = _PHOTO_STD
    interpolation: Interpolation = "bicubic"
    crop_mode: Literal["center", "squash"] = "center"
    """As in timm: "squash" keeps that share of each side, and so changes the aspect."""
    values: ValueMap | None = None
    """None for 8-bit RGB photos. Any other file is then shown as one, by its own range."""
    as_photos: bool = False
    """Whether the weights were trained on every file as an 8-bit photo, whatever it stored."""
    as_a_viewer: bool = False
    """Whether --as-photos asked for that. A file of more bits is then not scaled by its own range, however dark."""
    crop: Crop | None = None
    """The choice from which `crop_share` and `crop_mode` follow. None where they are the weights' authors'."""

    def __post_init__(self) -> None:
        # A config may hold whole numbers, such as a mean of [0, 0, 0], which would make tensors of integers.
        object.__setattr__(self, "mean", tuple(map(float, self.mean)))
        object.__setattr__(self, "std", tuple(map(float, self.std)))

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def is_colour(self) -> bool:
        return self.values is None or self.values.is_colour

    @property
    def reading(self) -> ValueMap | None:
        """What the decoder is given."""
        return AS_A_VIEWER if self.as_a_viewer else self.values

    def with_pixels_of(self, other: "Preprocessing") -> "Preprocessing":
        """For a network that is trained further from one with the `other` preprocessing."""
        is_asked = other.as_a_viewer
        return replace(
            self, mean=other.mean, std=other.std, values=other.values, as_photos=is_asked, as_a_viewer=is_asked
        )

    def with_crop(self, crop: Crop | None) -> "Preprocessing":
        """Return it for the whole image or its centre. Without a `crop` it keeps its choice, or else is whole."""
        crop = crop or self.crop or "whole"
        if crop == "whole":
            return replace(self, crop=crop, crop_share=1.0, crop_mode="squash")
        if self.crop == "whole" and not self.face_name:
            return replace(self, crop=crop, crop_share=self.for_size(self.image_size).crop_share, crop_mode="center")
        return replace(self, crop=crop)

    def taking(self, values: ValueMap) -> "Preprocessing":
        """For such data. They get the mean and spread that photos had for the network: for most, 0 and 1."""
        if self.values and self.values.bands == values.bands:
            return replace(self, values=values)
        photos, own = Preprocessing, Preprocessing if self.values else self
        shift, scale = (fmean(own.mean) - fmean(photos.mean)) / fmean(photos.std), fmean(own.std) / fmean(photos.std)
        each = list(zip(values.low, values.high, values.mean, values.std, strict=True))
        mean = tuple((centre + shift * spread - low) / (high - low) for low, high, centre, spread in each)
        std = tuple(scale * spread / (high - low) for low, high, _, spread in each)
        return replace(self, mean=mean, std=std, values=values, as_photos=False, as_a_viewer=False)

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        for name in ("as_a_viewer", "crop"):
            if not stored[name]:
                del stored[name]
        if values := stored.pop("values"):
            stored["values"] = {name: x for name, x in values.items() if name != "example"}
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        def with_tuples(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {name: tuple(x) if isinstance(x, list) else x for name, x in entries.items()}

        values = stored.get("values")
        return cls(**with_tuples({**stored, "values": values and ValueMap(**with_tuples(values))}))

    @classmethod
    def for_size(cls, image_size: int) -> "Preprocessing":
        """ImageNet's convention; small images have no margin to spare and are kept whole."""
        return cls(image_size=image_size, crop_share=0.875 if image_size > 64 else 1.0)

    @classmethod
    def named(cls, name: PreprocessingName, image_size: int) -> "Preprocessing":
        return cls.for_size(image_size) if name == "imagenet" else replace(_FOR_FACES[name], image_size=image_size)

    @property
    def face_name(self) -> PreprocessingName | None:
        return next((name for name, known in _FOR_FACES.items() if known.mean == self.mean), None)


_WHOLE_FACE = Preprocessing(image_size=244, interpolation="bilinear", crop_mode="squash")
_FOR_FACES: dict[PreprocessingName, Preprocessing] = {
    "masked_faces": replace(_WHOLE_FACE, mean=(0.5360, 0.4703, 0.4324), std=(0.2720, 0.2469, 0.2537)),
    # Values in 0..255 less their means. VGGFace2's BGR order is folded into the first convolution, so that every
    # stored network takes RGB.
    "vggface2": replace(_WHOLE_FACE, mean=(131.0912 / 255, 103.8827 / 255, 91.4953 / 255), std=(1 / 255,) * 3),
}
