"""The settings of train_multitask."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DEMO_SHAPES, DataConfig
from ssl_models.core.settings.fields import FREE, UNUSED, flag, refuse_unused, require_range
from ssl_models.core.settings.optimizer import BackboneOptimizerConfig, Grouping
from ssl_models.core.settings.training import BackboneConfig, RunConfig, TrainingConfig
from ssl_models.methods.multitask.sections import flatten_sections
from ssl_models.methods.multitask.spec import STRIDE

METHODS = {"multi_decoder": "Multi-decoder", "pgt": "PGT", "tit": "TIT"}
RECIPES = Path(__file__).with_name("recipes")
_OF_THE_ARCHITECTURE = ("prompts", "adapter", "decoder")
ONLY_WITH = {
    "down_ratio": ("adapter", "plain", "mix"),
    "reduction_ratio": ("adapter", "mix"),
    **{
        f"decoder_{name}": ("decoder", "prompt")
        for name in ("prompts", "depths", "heads", "window", "mlp_ratio", "drop_path", "dropout", "attention_dropout")
    },
    "task_vector_size": ("decoder", "gate"),
    "task_map_channels": ("decoder", "gate"),
}
"""Settings that need another one to have one of some values."""


@dataclass(frozen=True, kw_only=True)
class DenseDataConfig(DataConfig):
    """The images and their labels."""

    data: str | None = field(default=None, metadata=FREE)
    """A folder or archive of images with their labels, as it was downloaded or exported, or a table with a column for
    each task. Unset: the built-in demo."""

    tasks: tuple[str, ...] = ()
    """Each as NAME or NAME:OPTION=VALUE,... such as `rooms:classes=13,ignore=255 depth:weight=2 normals`. The
    options: kind (classes, parts, saliency, edges, normals, depth), source, weight, priority, classes, first, ignore,
    table, class_weights, dice, scale, unit, max_depth, positive_weight, tolerance, rescale. Unset: all of a
    benchmark's."""

    dataset: Literal["nyud", "pascalcontext"] | None = None
    """The benchmark in --data. Unset: known by its folders."""

    image_column: str | None = field(default=None, metadata=FREE)
    """The column, folder or file ending of the images. Unset: found by its name."""

    canvas_size: int | None = None
    """Images with a longer side than this are shrunk, with their labels, for training and for scores. Unset:
    --tile-size, else 16/7 of the image size's longer side."""

    label_column: tyro.conf.Suppress[str | None] = field(default=None, metadata=UNUSED)
    streaming: tyro.conf.Suppress[bool] = field(default=False, metadata=UNUSED)


@dataclass(frozen=True, kw_only=True)
class DenseViewsConfig:
    """The training views. Evaluation only pads."""

    image_size: tuple[int, ...] | None = None
    """Height and width of a view, or one number for both; multiples of 32. Unset: the benchmark's, or the images'
    usual size, up to 512."""

    zoom_range: tuple[float, float] = (0.5, 2.0)
    """An image is enlarged by a factor from this range before the crop, and its depth is divided by it."""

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
        require_range(self, *(f"{x}_probability" for x in ("flip", "vertical_flip", "turn", "colour")), low=0, high=1)
        require_range(self, "largest_class_share", low=0, high=1, above=True)
        size = self.image_size
        if size is not None and (len(size) not in (1, 2) or any(x % STRIDE or not 0 < x <= 4096 for x in size)):
            raise UserError(
                f"--image-size is {' '.join(map(str, size))}; give one or two multiples of {STRIDE}, up to 4,096."
            )


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(BackboneConfig):
    """The encoder."""

    backbone: str | None = None
    """swin_t, swin_s, swin_b, swin_l, or swin_narrow for CPUs. The multi-decoder also takes any of timm's with a
    feature pyramid. Unset: that of --weights, else resnet18 for the multi-decoder and swin_t for the others."""

    weights: str | None = None
    """The weights to start from: a pretraining or multi-task run, a safetensors file, a timm name or a Hub id."""

    pretrained: bool = False
    """Start from timm's ImageNet weights for --backbone: for a Swin those of ImageNet-22k. They are downloaded."""

    drop_path: float | None = None
    """The chance that a sample skips a branch of the last block, and less for earlier ones. Unset: 0.3 for a Swin,
    else 0."""

    whole_patches: tyro.conf.Suppress[bool] = True
    """Part of a stored run's network, which a resume keeps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "drop_path", low=0, high=0.9)


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig:
    """How the network tells its tasks apart."""

    architecture: Literal["multi_decoder", "pgt", "tit"] = "multi_decoder"
    """One encoding and a decoder for each task; or one decoder, and an encoding for each task by prompts (PGT) or by
    adapters (TIT)."""

    prompts: int | None = None
    """Learned tokens for each task in each block of the encoder. Unset: 10 for PGT, else 0."""

    adapter: Literal["none", "plain", "mix"] | None = None
    """Two in each block of the encoder: wholly the task's own, or mostly shared. Unset: mix for TIT, else none."""

    down_ratio: int | None = None
    """An adapter is this many times narrower than its block. Unset: 4."""

    reduction_ratio: int | None = None
    """The mix adapter's factors are this many times narrower again. Unset: 2."""

    decoder: Literal["fusion", "prompt", "gate"] | None = None
    """Fusion alone, or followed by PGT's blocks or TIT's gate. Unset: the architecture's own."""

    decoder_width: int | None = None
    """Channels of the decoder. Unset: those of a Swin's first stage; for other backbones 96."""

    decoder_prompts: int | None = None
    """As --prompts, in the prompt decoder. Unset: 10, or 0 in a multi-decoder."""

    decoder_depths: tuple[int, ...] | None = None
    """Blocks in each stage of the prompt decoder. Unset: 2 2."""

    decoder_heads: tuple[int, ...] | None = None
    """Attention heads in each of those stages. Unset: 6 3 or, where 6 does not divide the width, heads of 16 and
    32 channels."""

    decoder_window: int | None = None
    """Side of its attention windows. Unset: 7."""

    decoder_mlp_ratio: float | None = None
    """Its MLPs are this many times wider than its blocks. Unset: 4."""

    decoder_drop_path: float | None = None
    """As --drop-path, for its first block, falling to 0 at the last. Unset: 0.1."""

    decoder_dropout: float | None = None
    """Dropout after its attention and in its MLPs. Unset: 0."""

    decoder_attention_dropout: float | None = None
    """Dropout of its attention weights. Unset: 0."""

    task_vector_size: int | None = None
    """Length of each task's learned vector in the gate decoder. Unset: 64."""

    task_map_channels: int | None = None
    """Channels of the map that the gate decoder makes of that vector. Unset: 16."""

    head: Literal["transpose", "base"] | None = None
    """Two transposed convolutions and a 1x1 one; or a 1x1 convolution and a bilinear enlargement, which learns sooner.
    Unset: transpose for a Swin, as published, else base."""

    task_statistics: bool | None = None
    """Keep the running statistics of PGT's and TIT's BatchNorm apart for each task. The authors keep one average, which
    scores worse. Unset: apart."""

    def __post_init__(self) -> None:
        require_range(self, "prompts", "decoder_prompts", low=0, high=256)
        require_range(self, "down_ratio", "reduction_ratio", "task_vector_size", "task_map_channels", low=1, high=1024)
        require_range(self, "decoder_width", low=4, high=4096)
        require_range(self, "decoder_window", low=2, high=32)
        require_range(self, "decoder_mlp_ratio", low=0.25, high=16)
        require_range(self, "decoder_drop_path", "decoder_dropout", "decoder_attention_dropout", low=0, high=0.9)
        for name in ("decoder_depths", "decoder_heads"):
            if (values := getattr(self, name)) is not None and not (values and all(0 < x <= 64 for x in values)):
                raise UserError(f"{flag(name)} is {values}; give one or more numbers from 1 to 64.")

    def parts(self) -> dict[str, Any]:
        """The prompts, adapter and decoder, as given or as the architecture has them."""
        usual = {"pgt": (10, "none", "prompt"), "tit": (0, "mix", "gate")}.get(self.architecture, (0, "none", "fusion"))
        given = ((name, getattr(self, name)) for name in _OF_THE_ARCHITECTURE)
        return {name: own if value is None else value for (name, value), own in zip(given, usual, strict=True)}

    def check_parts(self) -> None:
        parts = self.parts()
        for name, (part, *values) in ONLY_WITH.items():
            if parts[part] not in values:
                refuse_unused(self, name, f"{flag(part)} {' or '.join(values)}")
        if self.architecture != "multi_decoder":
            if parts["decoder"] == "fusion":
                raise UserError(f"--architecture {self.architecture} needs --decoder prompt or gate, and not fusion.")
        elif self.task_statistics is not None:
            raise UserError("The multi-decoder has a BatchNorm for each task. Leave out --task-statistics.")
        elif parts["prompts"] or self.decoder_prompts or parts["adapter"] != "none" or parts["decoder"] == "gate":
            raise UserError(
                "The multi-decoder encodes once for all tasks, so it takes no --prompts, --decoder-prompts, --adapter "
                "or --decoder gate. Leave them out, or choose --architecture pgt or tit."
            )


@dataclass(frozen=True, kw_only=True)
class DenseOptimizerConfig(BackboneOptimizerConfig):
    """The optimizer and its schedule."""

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    """AdamW, Adam, or SGD with momentum."""

    learning_rate: float | None = None
    """The peak learning rate; it is not scaled by the batch size. Unset: 1e-4 for a Swin with trained weights, else
    5e-4; for SGD 20 times that."""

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

    def grouping(self) -> Grouping:
        return Grouping(self.learning_rates_with(self.learning_rate), self.decay, layer_decay=self.layer_decay)


@dataclass(frozen=True, kw_only=True)
class DenseRunConfig(RunConfig):
    """Length, batches and numerics."""

    batch_size: int | None = None
    """Images in one optimizer step, over all processes and accumulation. Unset: 8, or fewer for tiny data."""


@dataclass(frozen=True, kw_only=True)
class DenseMonitorConfig:
    """The evaluations made during training. The weights of the best one are kept in best/."""

    eval_every_epochs: int | None = field(default=None, metadata=FREE)
    """Epochs between evaluations, in place of --eval-every-steps."""

    eval_samples: int | None = None
    """The most evaluation images used. Unset: all."""

    eval_batch_size: int = field(default=4, metadata=FREE)
    """Images that one device scores at once."""

    paper_scores: tyro.conf.Suppress[bool] = False
    """Whether a stored run scores all masks by the papers' rules, which a resume keeps."""

    def __post_init__(self) -> None:
        require_range(self, "eval_every_epochs", "eval_samples", "eval_batch_size", low=1)


@dataclass(frozen=True, kw_only=True)
class MultiTaskConfig(TrainingConfig):
    data: DenseDataConfig = field(default_factory=DenseDataConfig)
    run: DenseRunConfig = field(default_factory=DenseRunConfig)

    views: DenseViewsConfig = field(default_factory=DenseViewsConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    network: ArchitectureConfig = field(default_factory=ArchitectureConfig)
    optimizer: DenseOptimizerConfig = field(default_factory=DenseOptimizerConfig)
    monitor: DenseMonitorConfig = field(default_factory=DenseMonitorConfig)

    @property
    def method(self) -> str:
        return METHODS[self.network.architecture]

    @classmethod
    def flatten_file(cls, entries: dict[str, Any], path: Path) -> dict[str, Any]:
        return flatten_sections(entries, path)

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        of_backbone = ("decoder_width", "decoder_heads", "output_stride", "small_stem")
        return {
            "architecture": (*_OF_THE_ARCHITECTURE, *ONLY_WITH, "task_statistics"),
            **{
                part: [name for name, needs in ONLY_WITH.items() if needs[0] == part] for part in ("adapter", "decoder")
            },
            "backbone": of_backbone,
            "weights": ("pretrained", *(("backbone", *of_backbone) if flags.get("weights") else ())),
            "pretrained": ("weights",) if flags.get("pretrained") else (),
            "image_size": ("canvas_size",),
            "schedule": ("decay_steps",),
            "backbone_learning_rate": ("drop_path",) if flags.get("backbone_learning_rate") == 0 else (),
            "eval_every_steps": ("eval_every_epochs",),
            "eval_every_epochs": ("eval_every_steps",),
        }

    def check_together(self) -> None:
        self.network.check_parts()
        self.optimizer.check_frozen(self.encoder.drop_path)
        if self.data.dataset is not None and self.data.data == DEMO_SHAPES:
            raise UserError(f"This recipe is for {self.data.dataset}. Add --data, the folder that its archive is in.")
        if self.encoder.pretrained:
            refuse_unused(self.encoder, "weights", "--no-pretrained")
        if self.optimizer.schedule != "poly":
            refuse_unused(self.optimizer, "decay_steps", "--schedule poly")
        if None not in (self.monitor.eval_every_epochs, self.output.eval_every_steps):
            raise UserError("--eval-every-epochs and --eval-every-steps both say when to evaluate. Keep one.")
