"""VICReg's settings."""

from dataclasses import dataclass, field
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import require_range
from ssl_models.core.settings.optimizer import CosineOptimizerConfig
from ssl_models.core.settings.pretraining import AugmentationConfig, PretrainingConfig

RECIPES = Path(__file__).with_name("recipes")


@dataclass(frozen=True, kw_only=True)
class VicregViewsConfig(AugmentationConfig):
    """Two random views of each image."""

    image_size: int = 224
    """Side of a view, in pixels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "image_size", low=8, high=2048)


@dataclass(frozen=True, kw_only=True)
class VicregModelConfig:
    """The projector and the loss."""

    projector_widths: tuple[int, ...] = (2048, 2048, 2048)
    """The width after each of the projector's layers."""

    invariance_weight: float = 25.0
    """Weight of the mean squared difference between the two views' embeddings."""

    variance_weight: float = 25.0
    """Weight of the amount by which a dimension's standard deviation over the batch falls short of 1."""

    covariance_weight: float = 1.0
    """Weight of the squared covariances between dimensions."""

    def __post_init__(self) -> None:
        require_range(self, "invariance_weight", "variance_weight", "covariance_weight", low=0)
        if not self.projector_widths or not all(1 <= width <= 65_536 for width in self.projector_widths):
            raise UserError(f"--projector-widths is {self.projector_widths}; give one or more from 1 to 65,536.")


@dataclass(frozen=True, kw_only=True)
class VicregConfig(PretrainingConfig):
    """The settings of pretrain_vicreg.py."""

    views: VicregViewsConfig = field(default_factory=VicregViewsConfig)
    model: VicregModelConfig = field(default_factory=VicregModelConfig)
    optimizer: CosineOptimizerConfig = field(default_factory=CosineOptimizerConfig)

    @property
    def method(self) -> str:
        return "VICReg"
