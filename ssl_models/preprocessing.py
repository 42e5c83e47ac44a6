"""How pixels are prepared for a backbone. Stored with its weights."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """A bicubic centre crop of RGB values in 0..1, then standardisation."""

    image_size: int
    crop_share: float = 1.0
    """Share of the shorter side that the centre crop keeps."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    @classmethod
    def for_size(cls, image_size: int) -> "Preprocessing":
        """ImageNet's convention; small images have no margin to spare and are kept whole."""
        return cls(image_size=image_size, crop_share=0.875 if image_size > 64 else 1.0)
