"""The architecture of a video encoder, which is stored with its weights. This module imports no torch."""

from dataclasses import dataclass
from typing import Any, Literal

DEFAULT_SIZES: dict[str, dict[str, Any]] = {
    "transformer": {
        "layers": 1,
        "heads": 8,
        "feedforward_width": 2048,
        "mlp": False,
        "identity_start": True,
        "dropout": 0.2,
    },
    "lstm": {"layers": 2, "output_width": 1024, "dropout": 0.2},
    "gru": {"layers": 2, "output_width": 1024, "dropout": 0.2},
    "netvlad": {"clusters": 256, "output_width": 1024, "normalize_input": True, "dropout": 0.5},
    "nextvlad": {
        "clusters": 64,
        "groups": 8,
        "expansion": 2,
        "output_width": 1024,
        "normalize_input": True,
        "dropout": 0.5,
    },
}
"""The settings that each encoder has, with the authors' values but for `identity_start`."""


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """All that is needed to rebuild an encoder. `VideoEncoderConfig` explains the sizes; one that it lacks is 0."""

    encoder: str
    frame_width: int
    """The number of values in a frame's features."""
    features: str | None = None
    """The `identity` of the features that it takes, which tells stores apart. None where that is not known."""
    layers: int = 0
    heads: int = 0
    feedforward_width: int = 0
    mlp: bool = False
    identity_start: bool = False
    output_width: int = 0
    clusters: int = 0
    groups: int = 0
    expansion: int = 0
    normalize_input: bool = False
    dropout: float = 0.0

    @property
    def width(self) -> int:
        """The number of values in a video's vector."""
        return self.output_width or self.frame_width

    @property
    def keeps_time(self) -> bool:
        """Whether its frame-level output has a row for each frame. A VLAD's has one for each cluster."""
        return not self.clusters


LossName = Literal["infonce", "circle_paper", "circle_reference"]
