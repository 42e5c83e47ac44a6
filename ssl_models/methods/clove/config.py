"""CLoVE's settings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ssl_models.config.fields import refuse_unused, require_range
from ssl_models.config.optimizer import CosineOptimizerConfig
from ssl_models.config.pretraining import PretrainingConfig, ViewChangesConfig
from ssl_models.errors import UserError

RECIPES = Path(__file__).parent / "recipes"


@dataclass(frozen=True, kw_only=True)
class MultiCropConfig(ViewChangesConfig):
    """Two global views and some local ones of each image."""

    image_size: int = 224
    """Side of a global view, in pixels."""

    global_crop_area: tuple[float, float] = (0.2, 1.0)
    """Smallest and largest share of the image's area in a global view."""

    local_crops: int = 6
    """Number of local views; 0 is allowed."""

    local_crop_size: int | None = None
    """Side of a local view. Unset: 3/7 of the image size, to the nearest 8 pixels."""

    local_crop_area: tuple[float, float] = (0.08, 0.3)
    """Smallest and largest share of the image's area in a local view."""

    blur_probabilities: tuple[float, float, float] = (1.0, 0.1, 0.5)
    """Chance of a blur in the first global view, the second, and each local one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "image_size", "local_crop_size", low=8, high=2048)
        require_range(self, "local_crops", low=0, high=256)
        require_range(self, "global_crop_area", "local_crop_area", low=0, high=1, above=True)

    @property
    def local_size(self) -> int:
        return self.local_crop_size or max(8, round(self.image_size * 3 / 7 / 8) * 8)


@dataclass(frozen=True, kw_only=True)
class CloveModelConfig:
    """The heads, the teacher and the loss."""

    projector_width: int = 4096
    """Width of the projector's hidden layer."""

    embedding_size: int = 256
    """Width of each cell's embedding."""

    attention: Literal["standard", "normalized"] = "standard"
    """The predictor's logits: scaled dot products, or cosines divided by a temperature."""

    attention_heads: int = 8
    """Heads of the predictor; they must divide the embedding size."""

    attention_temperature: float | None = None
    """Temperature of normalized attention. Unset: 0.2."""

    attention_dropout: float = 0.0
    """Share of the attention weights dropped in training."""

    teacher_momentum: float = 0.99
    """Share of the teacher kept at the first step; it rises to 1 along a cosine."""

    positive_ratio: float = 0.7
    """Two cells match when their centres are closer than this many cell diagonals."""

    positive_weight: float = 2.0
    """Weight of the matching cells against the negatives."""

    def __post_init__(self) -> None:
        require_range(self, "projector_width", "embedding_size", "attention_heads", low=1)
        require_range(self, "attention_temperature", "positive_ratio", "positive_weight", low=0, above=True)
        require_range(self, "attention_dropout", "teacher_momentum", low=0, high=1)
        if self.attention != "normalized":
            refuse_unused(self, "attention_temperature", "--attention normalized")
        if self.embedding_size % self.attention_heads:
            raise UserError(
                f"--attention-heads is {self.attention_heads}; it must divide --embedding-size {self.embedding_size}."
            )

    @property
    def temperature(self) -> float | None:
        return (self.attention_temperature or 0.2) if self.attention == "normalized" else None


@dataclass(frozen=True, kw_only=True)
class CloveConfig(PretrainingConfig):
    views: MultiCropConfig = field(default_factory=MultiCropConfig)
    model: CloveModelConfig = field(default_factory=CloveModelConfig)
    optimizer: CosineOptimizerConfig = field(default_factory=CosineOptimizerConfig)
