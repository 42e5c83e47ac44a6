"""The settings of Barlow Twins."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ssl_models.config.fields import flag, refuse_unused, require_range
from ssl_models.config.pretraining import AugmentationConfig, MonitorConfig, PretrainingConfig
from ssl_models.config.shared import BackboneConfig
from ssl_models.errors import UserError
from ssl_models.preprocessing import PreprocessingName

RECIPES = Path(__file__).parent / "recipes"
_WIDEST = 65_536


@dataclass(frozen=True, kw_only=True)
class TwinsConfig:
    """The two images whose embeddings should agree."""

    pairs: Literal["views", "one_per_identity", "disjoint"] = "views"
    """Two views of one image, or two images of one identity (its folder, or --label-column). In an epoch an identity
    with n images gives one pair, or n // 2 disjoint ones."""

    image_size: int = 224
    """Side of a view, in pixels."""

    preprocessing: PreprocessingName | None = None
    """The mean, deviation and resizing: ImageNet's; the masked-face program's; or BGR in 0..255, as VGGFace2's weights
    expect. Unset: that of --weights, else imagenet."""

    augment: bool = True
    """Without it, the images of an identity pair are only resized."""

    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)

    def __post_init__(self) -> None:
        require_range(self, "image_size", low=8, high=2048)
        if self.pairs == "views" and not self.augment:
            raise UserError("With --no-augment two views would be the same. Add --pairs disjoint or one_per_identity.")


@dataclass(frozen=True, kw_only=True)
class TwinBackboneConfig(BackboneConfig):
    """The network being trained."""

    drop_path: float = 0.0
    """Stochastic depth: the chance that a sample skips the backbone's last block, and less for earlier ones."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "drop_path", low=0, high=0.9)


@dataclass(frozen=True, kw_only=True)
class BarlowTwinsModelConfig:
    """The projector and the loss."""

    projector_widths: tuple[int, ...] = (2048, 2048, 2048)
    """The width after each of the projector's layers."""

    off_diagonal_weight: float = 0.0051
    """Lambda: the weight of redundancy between dimensions, against invariance."""

    freeze_batch_norm: bool = False
    """The backbone's BatchNorm keeps and uses the statistics of --weights, so accumulation changes nothing."""

    def __post_init__(self) -> None:
        require_range(self, "off_diagonal_weight", low=0)
        if not self.projector_widths or not all(1 <= width <= _WIDEST for width in self.projector_widths):
            raise UserError(f"--projector-widths is {self.projector_widths}; give one or more from 1 to {_WIDEST:,}.")


@dataclass(frozen=True, kw_only=True)
class RatesConfig:
    """The optimizer. Each rate is the peak for a batch of 256, and is scaled by batch size / 256."""

    optimizer: Literal["lars", "sgd"] = "lars"
    """SGD leaves out LARS's scaling of the weights' gradients. Neither decays biases and norms."""

    base_learning_rate: float | None = None
    """The rate of the weights. Unset: 1 for LARS, 0.0048 for SGD."""

    bias_learning_rate: float = 0.0048
    """The rate of the biases and of the norms' scales."""

    backbone_learning_rate: float | None = None
    """The rate of the backbone's weights. 0 freezes all of the backbone, its statistics too. Unset: as the others."""

    momentum: float = 0.9
    """Share of the optimizer's velocity kept at each step."""

    weight_decay: float = 1e-6
    """L2 penalty, added to the weights' gradient."""

    lars_trust: float | None = None
    """LARS scales a layer's gradient to this share of its weights' norm. Unset: 0.001."""

    warmup_epochs: float | None = None
    """Length of the linear warm-up from zero. Unset: 10, but at most a tenth of the run."""

    def __post_init__(self) -> None:
        rates = (f"{name}_learning_rate" for name in ("base", "bias", "backbone"))
        require_range(self, *rates, "weight_decay", "warmup_epochs", low=0)
        require_range(self, "lars_trust", low=0, above=True)
        require_range(self, "momentum", low=0, high=1)
        if self.optimizer != "lars":
            refuse_unused(self, "lars_trust", "--optimizer lars")

    @property
    def weight_rate(self) -> float:
        default = 1.0 if self.optimizer == "lars" else 0.0048
        return default if self.base_learning_rate is None else self.base_learning_rate

    @property
    def trust(self) -> float | None:
        return (self.lars_trust or 0.001) if self.optimizer == "lars" else None

    @property
    def freezes_backbone(self) -> bool:
        return self.backbone_learning_rate == 0


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(MonitorConfig):
    """The evaluations made during training."""

    validate_every_epochs: int = 1
    """Epochs between validation losses, the lowest of which decides the weights in best/. 0 takes none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "validate_every_epochs", low=0)


@dataclass(frozen=True, kw_only=True)
class BarlowTwinsConfig(PretrainingConfig):
    backbone: TwinBackboneConfig = field(default_factory=TwinBackboneConfig)
    views: TwinsConfig = field(default_factory=TwinsConfig)
    model: BarlowTwinsModelConfig = field(default_factory=BarlowTwinsModelConfig)
    optimizer: RatesConfig = field(default_factory=RatesConfig)
    monitor: ValidationConfig = field(default_factory=ValidationConfig)

    def check_together(self) -> None:
        for setting in fields(AugmentationConfig):
            if not self.views.augment and getattr(self.views.augmentation, setting.name) != setting.default:
                raise UserError(f"{flag(setting.name)} has no effect with --no-augment. Leave out one of the two.")
        if self.views.pairs != "views" and self.monitor.knn_bank_size != MonitorConfig.knn_bank_size:
            raise UserError("--knn-bank-size has no effect on identities, which are matched among themselves.")
        if self.optimizer.freezes_backbone and self.backbone.drop_path:
            raise UserError("--drop-path has no effect on a backbone that --backbone-learning-rate 0 freezes.")

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        return {} if flags.get("augment") else {"augment": [setting.name for setting in fields(AugmentationConfig)]}
