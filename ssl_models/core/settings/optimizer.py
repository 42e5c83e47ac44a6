"""The optimizer's settings. A method's subclass adds only its own defaults, and what its schedule needs."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import filled, require_range

ADAPTIVE = ("adam", "adamw")
USUAL_MOMENTUM, USUAL_WEIGHT_DECAY = 0.9, 1e-4
TOO_HIGH_FOR_ADAM = 0.05


def _by_square_root(learning_rate: float, batch_size: int | None) -> float:
    """The base that gives `learning_rate` at a batch of 256, and grows only as the square root of a larger one."""
    return float(f"{learning_rate * min(256 / (batch_size or 256), 1) ** 0.5:.2g}")


class Grouping(NamedTuple):
    """How an optimizer treats different parameters."""

    learning_rates: dict[str, float]
    """The peak "learning_rate", and any others by name, such as "backbone_learning_rate" and "bias_learning_rate"."""
    weight_decay: float
    scales_with_batch: bool = False
    """Then the learning rates are those for a batch of 256."""
    layer_decay: float = 1.0
    no_decay_on_biases: bool = False
    """Whether biases, norms and position embeddings go without weight decay and LARS's scaling."""
    lars_trust: float | None = None
    lars_eps: float = 0.0
    lars_clip: bool = False
    heads_first: float = 0.0
    """The share of the run in which the learning rates whose names begin with "backbone_" are 0."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer and its learning-rate schedule."""

    optimizer: Literal["lars", "sgd", "adam", "adamw"] = "adamw"
    """LARS, SGD with momentum, Adam or AdamW."""

    momentum: float | None = None
    """The momentum of SGD and LARS, or Adam's beta1. Unset: 0.9."""

    weight_decay: float | None = USUAL_WEIGHT_DECAY
    """Of every parameter. AdamW applies it to the weights directly, and the others through the gradient."""

    warmup_epochs: float | None = 0
    """Length of the linear warm-up. If the run is no longer than this, a tenth of the run."""

    cuts_long_warmup: tyro.conf.Suppress[bool] = True
    """Part of a stored run's schedule, which a resume keeps."""

    def __post_init__(self) -> None:
        require_range(self, "weight_decay", "warmup_epochs", low=0)
        require_range(self, "momentum", low=0, high=1)
        if self.momentum == 1 and self.optimizer in ADAPTIVE:
            raise UserError(f"--momentum is 1; for {self.optimizer} it must be below 1.")

    @property
    def decay(self) -> float:
        return USUAL_WEIGHT_DECAY if self.weight_decay is None else self.weight_decay

    def grouping(self) -> Grouping:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class BackboneOptimizerConfig(OptimizerConfig):
    """The optimizer and its learning-rate schedule."""

    backbone_learning_rate: float | None = None
    """The backbone's learning rate, in the unit of the main one. 0 freezes the backbone, and its BatchNorm statistics
    too. Unset: the main one."""

    layer_decay: float = 1.0
    """Each layer of the backbone learns at this share of the next layer's learning rate, such as 0.75."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "backbone_learning_rate", low=0)
        require_range(self, "layer_decay", low=0, high=1, above=True)

    @property
    def freezes_backbone(self) -> bool:
        return self.backbone_learning_rate == 0

    def check_frozen(self, drop_path: float | None) -> None:
        decays = self.layer_decay not in (1, type(self).layer_decay)
        for name, is_used in {"--drop-path": drop_path, "--layer-decay": decays}.items():
            if is_used and self.freezes_backbone:
                raise UserError(f"{name} has no effect on a backbone that --backbone-learning-rate 0 freezes.")

    def learning_rates_with(self, learning_rate: float | None) -> dict[str, float]:
        learning_rates = {"learning_rate": learning_rate, "backbone_learning_rate": self.backbone_learning_rate}
        return {name: learning_rate for name, learning_rate in learning_rates.items() if learning_rate is not None}


@dataclass(frozen=True, kw_only=True)
class PretrainingOptimizerConfig(BackboneOptimizerConfig):
    """The optimizer. Each learning rate is the peak for a batch of 256, and is scaled by batch size / 256."""

    usual_learning_rates: ClassVar[dict[str, float]] = {"lars": 4.0, "sgd": 0.03}
    usual_adam_learning_rate: ClassVar[float] = 5e-4
    usual_weight_decay: ClassVar[float] = 1e-5

    optimizer: Literal["lars", "sgd", "adam", "adamw"] | None = None  # type: ignore[assignment]
    """Unset: adamw with --weights, else lars. SGD decays every parameter; the others spare biases and norms. A change
    to or from Adam or AdamW drops a recipe's learning rates and weight decay."""

    base_learning_rate: float | None = None
    """The main learning rate. Unset: 4 for LARS, 0.03 for SGD; for Adam and AdamW 5e-4, or 2e-3 with --weights."""

    backbone_learning_rate: float | None = None
    """The backbone's learning rate, in the unit of the main one. 0 freezes the backbone, and its BatchNorm statistics
    too. Unset: the main one, or a tenth of it with --weights."""

    heads_first: float | None = None
    """Share of the run in which only the heads learn. The backbone then warms up for as long again. Unset: 0.1 with
    --weights, else 0."""

    weight_decay: float | None = None
    """AdamW applies it to the weights directly, and the others through the gradient. Unset: 0.04 for AdamW, else
    1e-5."""

    lars_trust: float | None = None
    """LARS scales a layer's gradient to this share of its weights' norm. Unset: 0.001."""

    lars_clip: bool = False
    """Take LARS's factor as the layer's learning rate, but no more than the scheduled one, as solo-learn does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "base_learning_rate", low=0)
        require_range(self, "lars_trust", low=0, above=True)
        require_range(self, "heads_first", low=0, high=0.5)

    @property
    def is_adam_wanted(self) -> bool:
        """Adam or AdamW is named, or else nothing is given that only suits LARS."""
        if self.optimizer is not None:
            return self.optimizer in ADAPTIVE
        return not self.settings_for_lars()

    def settings_for_lars(self) -> list[str]:
        """Return the names of the settings whose values suit only LARS or SGD."""
        rates = ("base_learning_rate", "backbone_learning_rate")
        names = [name for name in rates if (getattr(self, name) or 0) >= TOO_HIGH_FOR_ADAM]
        if self.base_learning_rate == 0:
            names.append("base_learning_rate")
        return names + [name for name in ("lars_trust", "lars_clip") if getattr(self, name)]

    def for_trained_weights(self, batch_size: int | None) -> Self:
        """With the defaults that do them no harm."""
        learning_rate = (
            _by_square_root(2e-3, batch_size) if self.base_learning_rate is None else self.base_learning_rate
        )
        waits = None if self.freezes_backbone else 0.1
        return filled(
            self,
            optimizer="adamw",
            base_learning_rate=learning_rate,
            backbone_learning_rate=float(f"{learning_rate / 10:g}"),
            heads_first=waits,
        )

    def resolved(self, batch_size: int | None = None) -> Self:
        """With the defaults that depend on the choice of optimizer."""
        name = self.optimizer or "lars"
        return filled(
            self,
            optimizer=name,
            base_learning_rate=self.usual_learning_rates.get(name)
            or _by_square_root(self.usual_adam_learning_rate, batch_size),
            momentum=USUAL_MOMENTUM,
            weight_decay=0.04 if name == "adamw" else self.usual_weight_decay,
            lars_trust=0.001 if name == "lars" else None,
        )

    def grouping(self) -> Grouping:
        own = self.resolved()
        if own.heads_first:
            own = filled(own, backbone_learning_rate=own.base_learning_rate)
        return Grouping(
            learning_rates=own.learning_rates_with(own.base_learning_rate),
            weight_decay=own.decay,
            scales_with_batch=True,
            layer_decay=own.layer_decay,
            no_decay_on_biases=own.optimizer != "sgd",
            lars_trust=own.lars_trust,
            lars_eps=1e-8,
            lars_clip=own.lars_clip,
            heads_first=own.heads_first or 0,
        )


@dataclass(frozen=True, kw_only=True)
class CosineOptimizerConfig(PretrainingOptimizerConfig):
    """The optimizer. Each learning rate is the peak for a batch of 256, and is scaled by batch size / 256."""

    warmup_epochs: float = 5
    """Length of the linear warm-up. If the run is no longer than this, a tenth of the run."""

    warmup_multiplier: float = 100
    """The learning rate starts and ends at the peak divided by this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "warmup_multiplier", low=1)


@dataclass(frozen=True, kw_only=True)
class AdamwOptimizerConfig(CosineOptimizerConfig):
    """The optimizer. Each learning rate is the peak for a batch of 256, and is scaled by batch size / 256."""

    usual_adam_learning_rate: ClassVar[float] = 2e-3

    optimizer: Literal["lars", "sgd", "adam", "adamw"] = "adamw"
    """SGD decays every parameter; the others spare biases and norms. A change to or from Adam or AdamW drops a recipe's
    learning rates and weight decay."""

    base_learning_rate: float | None = None
    """The main learning rate. Unset: 2e-3 for Adam and AdamW, 4 for LARS, 0.03 for SGD."""
