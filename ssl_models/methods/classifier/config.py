"""The settings of train_classifier.py."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.core.settings.fields import FREE, UNUSED, filled, flag, flatten, require_range
from ssl_models.core.settings.optimizer import TOO_HIGH_FOR_ADAM, BackboneOptimizerConfig, Grouping
from ssl_models.core.settings.training import RunConfig, TrainingConfig
from ssl_models.evaluation.network_config import NetworkConfig

RECIPES = Path(__file__).with_name("recipes")
DEFAULT_WEIGHTS = "facebook/dinov2-small"
NO_SEPARATOR = "off"

_LEARNING_RATES = {"adamw": 1e-3, "muon": 0.02, "sgd": 0.05}
_WEIGHT_DECAYS = {"adamw": 0.01, "muon": 0.0, "sgd": 0.0}


@dataclass(frozen=True, kw_only=True)
class LabelledDataConfig(DataConfig):
    """Where the images and their labels come from."""

    data: str | None = field(default=None, metadata=FREE)
    """Labelled images: a folder for each class, or any other form that the training scripts take. Images without a
    label are left out. Unset: the built-in demo."""

    eval_data: str | None = field(default=None, metadata=FREE)
    """Labelled images for the final scores. Unset: the validation or test split of --data, else images held out."""

    validation_share: float = 0.2
    """Share of the training images, in whole groups and at most 1,000, that choose the epoch and calibrate the
    confidences. With 0 the last epoch is delivered."""

    labels_per_class: int | None = None
    """Learn from at most this many images of each class, which --seed draws."""

    subset: str | None = field(default=None, metadata=FREE)
    """Learn only from the images that this text file names, such as SimCLR's 1percent.txt."""

    label_separator: str | None = None
    """What stands between an image's classes in one cell, or off if each cell is one class. Unset: ; or |."""

    streaming: tyro.conf.Suppress[bool] = field(default=False, metadata=UNUSED)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "validation_share", low=0, high=0.5)
        require_range(self, "labels_per_class", low=1)
        if self.label_separator not in (None, NO_SEPARATOR) and len(self.label_separator or "") != 1:
            raise UserError(f"--label-separator is {self.label_separator!r}; give one character, or {NO_SEPARATOR}.")


@dataclass(frozen=True, kw_only=True)
class ClassifierNetworkConfig(NetworkConfig):
    """The backbone."""

    weights: str | None = DEFAULT_WEIGHTS
    """The backbone to start from: a run's folder, a safetensors file, a timm name or a Hub id. With None, --backbone
    starts from random weights."""

    trained_blocks: int | Literal["all"] | None = None
    """Only this many of the backbone's last blocks are fine-tuned. Unset: a third of them, or all of random weights."""

    freeze_batch_norm: bool | None = None
    """BatchNorm keeps and uses the statistics of --weights. Unset: unless the weights are random."""

    eval_batch_size: int | None = field(default=None, metadata=FREE)
    """Images that one device embeds at once. Unset: 128."""

    features: tyro.conf.Suppress[Literal["backbone", "projector"]] = field(default="backbone", metadata=UNUSED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trained_blocks != "all":
            require_range(self, "trained_blocks", low=1)


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The linear layer, and its loss."""

    balance: float = 0.5
    """How far rare classes are favoured: with 0 each class is as likely as it is among the labels, and with 1 all are
    equally likely."""

    refit_head: bool = True
    """At the end, fit the head again on the features of all labelled images, those for validation included."""

    eval_samples: int = 1000
    """The most images that are scored after each epoch."""

    def __post_init__(self) -> None:
        require_range(self, "balance", low=0, high=1)
        require_range(self, "eval_samples", low=1)


@dataclass(frozen=True, kw_only=True)
class ClassifierViewsConfig:
    """The random view of each image in fine-tuning."""

    crop_area: tuple[float, float] = (0.5, 1.0)
    """Smallest and largest share of the image's area in a view."""

    flip_probability: float = 0.5
    """Chance that a view is mirrored left to right."""

    def __post_init__(self) -> None:
        require_range(self, "crop_area", low=0, high=1, above=True)
        require_range(self, "flip_probability", low=0, high=1)


@dataclass(frozen=True, kw_only=True)
class ClassifierRunConfig(RunConfig):
    """Length, batches and numerics of fine-tuning."""

    fewest_epochs: ClassVar[int] = 0

    epochs: int | None = None
    """Passes of fine-tuning; 0 fits only the head. Unset: from 30 for a few hundred images down to 5."""

    batch_size: int | None = None
    """Images in one optimizer step, over all processes and accumulation. Unset: 32, or fewer for tiny data."""


@dataclass(frozen=True, kw_only=True)
class ClassifierOptimizerConfig(BackboneOptimizerConfig):
    """The optimizer of fine-tuning. Each learning rate is a peak, and is not scaled by the batch size."""

    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    """SGD is that of the published protocols. It starts from a random head, and resizes images bilinearly."""

    learning_rate: float | None = None
    """The head's learning rate. Unset: 1e-3 for AdamW, 0.02 for Muon and 0.05 for SGD."""

    backbone_learning_rate: float | None = None
    """The backbone's learning rate; 0 freezes it. Unset: a tenth of the head's, or for random weights the same."""

    weight_decay: float | None = None
    """Unset: 0.01 for AdamW, else 0."""

    warmup_epochs: float | None = None
    """Length of the linear warm-up. Unset: a tenth of the run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "learning_rate", low=0, above=True)
        for name in ("learning_rate", "backbone_learning_rate"):
            rate = getattr(self, name)
            if self.optimizer == "adamw" and rate is not None and rate >= TOO_HIGH_FOR_ADAM:
                raise UserError(f"{flag(name)} {rate:g} is far too high for AdamW. Lower it, or add --optimizer sgd.")

    def resolved(self) -> Self:
        return filled(self, learning_rate=_LEARNING_RATES[self.optimizer], weight_decay=_WEIGHT_DECAYS[self.optimizer])

    def grouping(self) -> Grouping:
        settings = self.resolved()
        return Grouping(
            learning_rates=settings.learning_rates_with(settings.learning_rate),
            weight_decay=settings.decay,
            layer_decay=settings.layer_decay,
            no_decay_on_biases=settings.optimizer != "sgd",
        )


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(TrainingConfig):
    """The settings of train_classifier.py."""

    data: LabelledDataConfig = field(default_factory=LabelledDataConfig)
    run: ClassifierRunConfig = field(default_factory=ClassifierRunConfig)
    network: ClassifierNetworkConfig = field(default_factory=ClassifierNetworkConfig)
    head: HeadConfig = field(default_factory=HeadConfig)
    views: ClassifierViewsConfig = field(default_factory=ClassifierViewsConfig)
    optimizer: ClassifierOptimizerConfig = field(default_factory=ClassifierOptimizerConfig)

    @property
    def method(self) -> str:
        return "classifier"

    @property
    def fits_first_head(self) -> bool:
        """Whether the head starts fitted to the backbone's features, and not at random."""
        return self.network.weights is not None and self.optimizer.optimizer != "sgd"

    def fine_tuning_settings(self) -> list[str]:
        """Return the names of the settings that only fine-tuning uses, and that differ from their defaults."""
        names = [setting.name for group in (self.optimizer, self.views) for setting in fields(group)]
        names += ["trained_blocks", "freeze_batch_norm", "max_gradient_norm", "activation_checkpointing", "profile"]
        values = flatten(self)
        defaults = flatten(type(self)())
        return [name for name in names if values[name] != defaults[name]]

    def check_together(self) -> None:
        backbone = self.network.backbone
        if self.network.weights == DEFAULT_WEIGHTS and backbone is not None and "dinov2" not in backbone:
            raise UserError(
                f"--backbone {backbone} needs its own --weights, such as a timm name. For random ones, which need "
                "far more labels, add --weights None."
            )
        self.optimizer.check_frozen(drop_path=None)
        if self.optimizer.freezes_backbone and self.network.trained_blocks is not None:
            raise UserError("--trained-blocks has no effect on a backbone that --backbone-learning-rate 0 freezes.")
        if self.run.epochs != 0:
            return
        if self.network.weights is None:
            raise UserError("--epochs 0 fits only a head, which needs the features of trained --weights. Give some.")
        unused = self.fine_tuning_settings()
        if unused:
            raise UserError(f"{flag(unused[0])} has no effect with --epochs 0, which fits only the head. Leave it out.")

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        rates = ["learning_rate", "backbone_learning_rate", "weight_decay"]
        if "weights" not in recipe:
            return {"optimizer": rates}
        return {"optimizer": rates, "weights": ["backbone", "output_stride", "image_size", "canvas_size"]}
