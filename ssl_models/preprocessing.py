"""How pixels are prepared for a backbone. Stored with its weights."""

from dataclasses import dataclass, replace
from typing import Literal

Interpolation = Literal["bicubic", "bilinear"]
PreprocessingName = Literal["imagenet", "masked_faces", "vggface2"]


def canvas_for(image_size: int) -> int:
    """The longest side that images keep: 512 for crops of 224, which leaves a fifth of an image its full detail."""
    return round(image_size * 16 / 7)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """An antialiased resize of the centre of an image, then standardisation of its RGB values in 0..1."""

    image_size: int
    crop_share: float = 1.0
    """Share of the shorter side that the centre crop keeps."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    interpolation: Interpolation = "bicubic"
    crop_mode: Literal["center", "squash"] = "center"
    """As in timm: "squash" keeps that share of each side, and so changes the aspect."""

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
