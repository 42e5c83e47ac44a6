"""The settings of train_multitask."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DEMO_SHAPES
from ssl_models.core.settings.fields import build, refuse_unused, require_range
from ssl_models.core.settings.optimizer import BackboneOptimizerConfig, Grouping, lapsing_with_muon
from ssl_models.core.settings.training import BackboneConfig, RunConfig, TrainingConfig
from ssl_models.core.settings.yaml_files import read_settings
from ssl_models.dense.config import DenseDataConfig, DenseMonitorConfig
from ssl_models.methods.multitask.architecture import METHODS, PART_NAMES, REQUIRED_PART, ArchitectureConfig
from ssl_models.methods.multitask.sections import flatten_sections
from ssl_models.methods.multitask.spec import STRIDE

RECIPES = Path(__file__).with_name("recipes")
"""The folder of the YAML files that --config can name."""

_MAX_IMAGE_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class DenseViewsConfig:
    """The training views. Evaluation only pads."""

    image_size: tuple[int, ...] | None = None
    """Height and width of a view, or one number for both; multiples of 32. Unset: the benchmark's, or the images'
    usual size, up to 512."""

    zoom_range: tuple[float, float] | None = None
    """An image is enlarged by a factor from this range before the crop, and its depth is divided by it. Unset: 0.5 2
    for photos, and 0.8 1.25 for scans and other files, whose scale hardly varies."""

    largest_class_share: float = 0.75
    """Draw a crop again, up to ten times, while one class of the first classes task covers this share. 1 never does."""

    flip_probability: float | None = None
    """Of a mirror image, which negates the normals' x. Unset: 0.5, or 0 where a class such as left_arm has no partner
    to be swapped with."""

    swap_sides: bool = True
    """In a mirror image, swap the classes whose names differ only in their side, such as left_arm and right_arm."""

    vertical_flip_probability: float = 0.0
    """Of a mirror image top to bottom, which negates the normals' y."""

    turn_probability: float = 0.0
    """Of a quarter turn to either side."""

    normals_y: Literal["up", "down"] | None = None
    """Where the normals' y points in an image. Turning them needs it."""

    colour_probability: float = 0.5
    """Of each change of brightness, contrast, saturation and hue, or for data other than 8-bit photos, of a gain and an
    offset for each channel."""

    def __post_init__(self) -> None:
        require_range(self, "zoom_range", low=0.05, high=16)
        probabilities = ("flip_probability", "vertical_flip_probability", "turn_probability", "colour_probability")
        require_range(self, *probabilities, low=0, high=1)
        require_range(self, "largest_class_share", low=0, high=1, above=True)
        if self.image_size is None:
            return
        are_sides_valid = all(side % STRIDE == 0 and 0 < side <= _MAX_IMAGE_SIDE for side in self.image_size)
        if len(self.image_size) not in (1, 2) or not are_sides_valid:
            given = " ".join(map(str, self.image_size))
            raise UserError(
                f"--image-size is {given}; give one or two multiples of {STRIDE}, up to {_MAX_IMAGE_SIDE:,}."
            )


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(BackboneConfig):
    """The encoder."""

    backbone: str | None = None
    """swin_t, swin_s, swin_b, swin_l, or swin_narrow for CPUs. The multi-decoder also takes any of timm's with a
    feature pyramid, and ViTs. Unset: that of --weights; else for the multi-decoder DINOv2's ViT-S/14, or resnet18 with
    --no-pretrained; and swin_t for the others."""

    weights: str | None = None
    """The weights to start from: a pretraining or multi-task run, a safetensors file, a timm name or a Hub id."""

    pretrained: bool | None = None
    """Start from the published weights of --backbone, which are downloaded; for a Swin, those of ImageNet-22k.
    --no-pretrained starts from random weights. Unset: yes, if it has any and there are no --weights."""

    encoder_zoom: float | None = None
    """A ViT sees the images enlarged by this factor. Unset: as in --weights, else as much as gives a view 8 patches
    along its shorter side."""

    trained_blocks: int | Literal["all"] | None = None
    """Only this many of the backbone's last blocks learn. What lies before them costs no backward pass. Unset: a third
    of those of a ViT with trained weights, else all."""

    drop_path: float | None = None
    """The chance that a sample skips a branch of the last block, and less for earlier ones. Unset: 0.3 for a Swin,
    else 0."""

    whole_patches: tyro.conf.Suppress[bool] = True
    """Part of a stored run's network, which a resume keeps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "drop_path", low=0, high=0.9)
        require_range(self, "encoder_zoom", low=0.25, high=16)
        if self.trained_blocks != "all":
            require_range(self, "trained_blocks", low=1)


@dataclass(frozen=True, kw_only=True)
class DenseOptimizerConfig(BackboneOptimizerConfig):
    """The optimizer and its schedule."""

    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """AdamW, Adam, SGD with momentum, or Muon."""

    learning_rate: float | None = None
    """The peak learning rate; it is not scaled by the batch size. Unset: 1e-4 for a Swin with trained weights, 2e-3
    for a ViT with them, else 5e-4; for SGD and Muon 20 times that."""

    backbone_learning_rate: float | None = None
    """The backbone's learning rate. 0 freezes the backbone, and its BatchNorm statistics too. Unset: the main one, or a
    tenth of it for a ViT with trained weights."""

    heads_first: float | None = None
    """Share of the run in which the backbone does not learn. It then warms up for as long again. Unset: 0.1 for a ViT
    with trained weights, else 0."""

    schedule: Literal["poly", "cosine"] = "poly"
    """Poly falls at each step, with a power of 0.9. Cosine changes once an epoch, as in the published recipes."""

    warmup_epochs: float = 0
    """Length of the linear warm-up. If the run is no longer than this, a tenth of the run."""

    decay_steps: int | None = None
    """The step at which the poly schedule would reach 0. Unset: the run's last."""

    task_weighting: Literal["fixed", "uncertainty", "famo"] = "fixed"
    """Each task's own weight, or weights that follow the losses, whatever their units. FAMO takes one more forward
    pass in each step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "learning_rate", "decay_steps", low=0, above=True)
        require_range(self, "heads_first", low=0, high=0.5)

    def grouping(self) -> Grouping:
        """Return the learning rates and weight decay of the optimizer's parameter groups."""
        learning_rates = self.learning_rates_with(self.learning_rate)
        if self.heads_first and self.learning_rate:  # The backbone can wait only if it has a learning rate of its own.
            learning_rates.setdefault("backbone_learning_rate", self.learning_rate)
        return Grouping(learning_rates, self.decay, layer_decay=self.layer_decay, heads_first=self.heads_first or 0)


@dataclass(frozen=True, kw_only=True)
class DenseRunConfig(RunConfig):
    """Length, batches and numerics."""

    batch_size: int | None = None
    """Images in one optimizer step, over all processes and accumulation. Unset: 8, or fewer for tiny data."""


@dataclass(frozen=True, kw_only=True)
class MultiTaskConfig(TrainingConfig):
    """All settings of a multi-task run. Each field of each group is a flag, and a subclass may add groups."""

    data: DenseDataConfig = field(default_factory=DenseDataConfig)
    run: DenseRunConfig = field(default_factory=DenseRunConfig)

    views: DenseViewsConfig = field(default_factory=DenseViewsConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    network: ArchitectureConfig = field(default_factory=ArchitectureConfig)
    optimizer: DenseOptimizerConfig = field(default_factory=DenseOptimizerConfig)
    monitor: DenseMonitorConfig = field(default_factory=DenseMonitorConfig)

    @property
    def method(self) -> str:
        """The name under which the run and its weights are stored."""
        return METHODS[self.network.architecture]

    @classmethod
    def flatten_file(cls, entries: dict[str, Any], path: Path) -> dict[str, Any]:
        """Turn a YAML file's sections, and the names that the authors' program uses, into our settings."""
        return flatten_sections(entries, path)

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        """Return, for each flag, the recipe's settings that no longer apply once that flag changes it."""
        backbone_settings = ("decoder_width", "decoder_heads", "output_stride", "small_stem", "encoder_zoom")
        settings_of_learning = ("drop_path", "trained_blocks", "heads_first")
        weights_settings = ["pretrained"]
        if flags.get("weights"):
            weights_settings += ["backbone", *backbone_settings]
        return {
            "architecture": (*PART_NAMES, *REQUIRED_PART, "task_statistics"),
            "adapter": [name for name, required in REQUIRED_PART.items() if required.part == "adapter"],
            "decoder": [name for name, required in REQUIRED_PART.items() if required.part == "decoder"],
            "backbone": backbone_settings,
            "weights": weights_settings,
            "pretrained": ("weights",) if flags.get("pretrained") else (),
            "image_size": ("canvas_size",),
            "optimizer": lapsing_with_muon(recipe, flags),
            "schedule": ("decay_steps",),
            "backbone_learning_rate": settings_of_learning if flags.get("backbone_learning_rate") == 0 else (),
            "eval_every_steps": ("eval_every_epochs",),
            "eval_every_epochs": ("eval_every_steps",),
        }

    def check_together(self) -> None:
        """Refuse settings that contradict each other, or that would have no effect."""
        self.network.check_parts()
        self.optimizer.check_frozen(self.encoder.drop_path)
        if self.optimizer.freezes_backbone:
            refuse_unused(self.encoder, "trained_blocks", "a --backbone-learning-rate above 0")
            refuse_unused(self.optimizer, "heads_first", "a --backbone-learning-rate above 0")
        if self.data.dataset is not None and self.data.data == DEMO_SHAPES:
            raise UserError(f"This recipe is for {self.data.dataset}. Add --data, the folder that its archive is in.")
        if self.encoder.pretrained:
            refuse_unused(self.encoder, "weights", "--no-pretrained")
        if self.optimizer.schedule != "poly":
            refuse_unused(self.optimizer, "decay_steps", "--schedule poly")
        if self.monitor.eval_every_epochs is not None and self.output.eval_every_steps is not None:
            raise UserError("--eval-every-epochs and --eval-every-steps both say when to evaluate. Keep one.")


def read_run_config(folder: Path) -> MultiTaskConfig | None:
    """Return the settings of the run in `folder`, or None if it holds no run."""
    file = folder / "config.yaml"
    if not file.is_file():
        return None
    return build(MultiTaskConfig, read_settings(file, MultiTaskConfig) | {"output_dir": str(folder)})
