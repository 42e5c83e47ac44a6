"""The groups of settings that the pretraining methods share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ssl_models.config.fields import FREE, refuse_unused, require_range
from ssl_models.config.optimizer import ADAPTIVE, PretrainingOptimizerConfig
from ssl_models.config.shared import BackboneConfig, DataConfig, TrainingConfig
from ssl_models.errors import UserError


@dataclass(frozen=True, kw_only=True)
class PretrainingDataConfig(DataConfig):
    """Where the images come from."""

    decode_on_device: bool = False
    """Let the GPU decode the plain JPEGs that fit the canvas, when the workers cannot keep up."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.streaming and self.decode_on_device:
            raise UserError("--decode-on-device cannot take a stream. Leave out either it or --streaming.")


@dataclass(frozen=True, kw_only=True)
class PretrainingBackboneConfig(BackboneConfig):
    """The network being trained."""

    drop_path: float = 0.0
    """Stochastic depth: the chance that a sample skips the backbone's last block, and less for earlier ones."""

    freeze_batch_norm: bool = False
    """The backbone's BatchNorm keeps and uses the statistics of --weights, so accumulation changes nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "drop_path", low=0, high=0.9)


@dataclass(frozen=True, kw_only=True)
class MonitorConfig:
    """The evaluations made during training."""

    # The two sizes are fixed for a run because its last scores are compared with its first.
    eval_samples: int = 2000
    """The most evaluation images used."""

    knn_bank_size: int = 20_000
    """The most training images that k-NN compares them with."""

    eval_batch_size: int = field(default=128, metadata=FREE)
    """Images that one device embeds at once."""

    def __post_init__(self) -> None:
        require_range(self, "eval_samples", "knn_bank_size", "eval_batch_size", low=1)


@dataclass(frozen=True, kw_only=True)
class PretrainingConfig(TrainingConfig):
    """What every script has that pretrains a backbone on images."""

    data: PretrainingDataConfig = field(default_factory=PretrainingDataConfig)
    backbone: PretrainingBackboneConfig = field(default_factory=PretrainingBackboneConfig)
    optimizer: PretrainingOptimizerConfig = field(default_factory=PretrainingOptimizerConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        """A learning rate for LARS is thousands of times too high for Adam."""
        if (flags.get("optimizer") in ADAPTIVE) == (recipe.get("optimizer") in ADAPTIVE):
            return {}
        return {"optimizer": [x for x in recipe if x.endswith(("learning_rate", "weight_decay", "lars_trust"))]}

    def check_together(self) -> None:
        self.optimizer.check_frozen(self.backbone.drop_path)
        if self.optimizer.optimizer != "lars":
            refuse_unused(self.optimizer, "lars_trust", "--optimizer lars")


@dataclass(frozen=True, kw_only=True)
class ViewChangesConfig:
    """What may happen to a view after its crop."""

    flip_probability: float = 0.5
    """Chance that a view is mirrored."""

    jitter_probability: float = 0.8
    """Chance that a view's brightness, contrast, saturation and hue are changed."""

    greyscale_probability: float = 0.2
    """Chance that a view loses its colour."""

    blur_probabilities: tuple[float, ...] = ()
    """Chance of a blur in each kind of view."""

    solarize_probability: float = 0.2
    """Chance that the second view's bright values are inverted."""

    def __post_init__(self) -> None:
        require_range(
            self, *(f"{name}_probability" for name in ("flip", "jitter", "greyscale", "solarize")), low=0, high=1
        )
        if not all(0 <= chance <= 1 for chance in self.blur_probabilities):
            raise UserError(f"--blur-probabilities is {self.blur_probabilities}; each must be between 0 and 1.")


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig(ViewChangesConfig):
    """The random changes to each of two views."""

    crop_area: tuple[float, float] = (0.08, 1.0)
    """Smallest and largest share of the image's area in a view."""

    blur_probabilities: tuple[float, float] = (1.0, 0.1)
    """Chance of a blur in the first view and in the second."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "crop_area", low=0, high=1, above=True)
