"""How pixels are prepared for a backbone. Stored with its weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

Interpolation = Literal["bicubic", "bilinear"]
PreprocessingName = Literal["imagenet", "masked_faces", "vggface2"]


def canvas_for(image_size: int) -> int:
    """The longest side that images keep: 512 for crops of 224, which leaves a fifth of an image its full detail."""
    return round(image_size * 16 / 7)


@dataclass(frozen=True, kw_only=True)
class ValueMap:
    """How the values that files store become channels in 0..1, for data other than 8-bit photos."""

    kind: str
    """The files' type: "float", or an integer one such as "uint16"."""
    stored_bands: int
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
    example: str = field(default="", compare=False, repr=False)
    """A file that it was found from, for messages. It is not stored."""

    def stretched_to(self, low: tuple[float, ...], high: tuple[float, ...]) -> "ValueMap":
        """The same input from files in other units."""
        scales = [(d - c) / (b - a) for a, b, c, d in zip(self.low, self.high, low, high, strict=True)]
        mean = tuple(c + (x - a) * scale for x, a, c, scale in zip(self.mean, self.low, low, scales, strict=True))
        std = tuple(x * scale for x, scale in zip(self.std, scales, strict=True))
        return self if (low, high) == (self.low, self.high) else replace(self, low=low, high=high, mean=mean, std=std)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """An antialiased resize of the centre of an image, then standardisation of its channels in 0..1."""

    image_size: int
    crop_share: float = 1.0
    """Share of the shorter side that the centre crop keeps."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: Interpolation = "bicubic"
    crop_mode: Literal["center", "squash"] = "center"
    """As in timm: "squash" keeps that share of each side, and so changes the aspect."""
    values: ValueMap | None = None
    """None for 8-bit RGB photos."""
    as_photos: bool = False
    """Whether the weights were trained on every file as the 8-bit picture that a viewer shows, whatever it stored."""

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

    def with_pixels_of(self, other: "Preprocessing") -> "Preprocessing":
        return replace(self, mean=other.mean, std=other.std, values=other.values)

    def taking(self, values: ValueMap) -> "Preprocessing":
        """For such data. They get the mean and spread that photos had for the network: for most, 0 and 1."""
        if self.values and self.values.bands == values.bands:
            return replace(self, values=values)
        photos, own = Preprocessing, Preprocessing if self.values else self
        shift, scale = (fmean(own.mean) - fmean(photos.mean)) / fmean(photos.std), fmean(own.std) / fmean(photos.std)
        each = list(zip(values.low, values.high, values.mean, values.std, strict=True))
        mean = tuple((centre + shift * spread - low) / (high - low) for low, high, centre, spread in each)
        std = tuple(scale * spread / (high - low) for low, high, _, spread in each)
        return replace(self, mean=mean, std=std, values=values, as_photos=False)

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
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
