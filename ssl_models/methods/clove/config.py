"""CLoVE's settings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import refuse_unused, require_range
from ssl_models.core.settings.optimizer import CosineOptimizerConfig
from ssl_models.core.settings.pretraining import MultiCropConfig, PretrainingConfig

METHOD = "CLoVE"
RECIPES = Path(__file__).parent / "recipes"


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
        """The temperature of normalized attention, or None for standard attention."""
        if self.attention != "normalized":
            return None
        return self.attention_temperature or 0.2


@dataclass(frozen=True, kw_only=True)
class CloveOptimizerConfig(CosineOptimizerConfig):
    """The optimizer. Each learning rate is a peak. Except for Muon's, it is scaled by batch size / 256."""

    # At the other methods' rate for Muon, CLoVE's features lose rank and k-NN accuracy.
    default_learning_rates: ClassVar[dict[str, float]] = CosineOptimizerConfig.default_learning_rates | {"muon": 0.05}


@dataclass(frozen=True, kw_only=True)
class CloveConfig(PretrainingConfig):
    """The settings of pretrain_clove.py."""

    views: MultiCropConfig = field(default_factory=MultiCropConfig)
    model: CloveModelConfig = field(default_factory=CloveModelConfig)
    optimizer: CloveOptimizerConfig = field(default_factory=CloveOptimizerConfig)

    @property
    def method(self) -> str:
        return METHOD
