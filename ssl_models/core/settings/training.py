"""The groups of settings that mean the same in every script."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import SourceConfig
from ssl_models.core.settings.fields import FREE, UNUSED, flatten, refuse_unused, require_range

LENGTHS = ("epochs", "max_steps")
"""The two settings that give a run's length."""

TrackerName = Literal["wandb", "mlflow", "trackio", "comet_ml", "clearml", "aim", "dvclive", "swanlab", "tensorboard"]

_ALTERNATIVES = (LENGTHS, ("gradient_accumulation_steps", "max_batch_per_device"))
"""Pairs of settings that say the same thing in two ways. A flag for either replaces both in a recipe."""


@dataclass(frozen=True, kw_only=True)
class BackboneConfig:
    """The network being trained."""

    backbone: str | None = None
    """A timm name, or resnet50x2, resnet50_16s, resnext152_32x8d, resnet10_narrow, vit_narrow_patch8 or
    vggface2_resnet50. Unset: that of --weights, else resnet18, or for DINOv2 its ViT-S/14."""

    weights: str | None = None
    """The weights to use or start from: a run's folder, its backbone folder, a safetensors file, a timm name, a Hub
    id, or VGGFace2's .pkl file."""

    small_stem: bool | None = None
    """A 3x3 first convolution of stride 1 and no max-pool, for images of about 32 pixels. Unset: as in --weights,
    else False."""

    output_stride: int | None = None
    """Pixels for each cell of the feature map; lowered by dilation. Unset: follows the image size."""

    def __post_init__(self) -> None:
        require_range(self, "output_stride", low=1, high=64)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Length, batches and numerics."""

    fewest_epochs: ClassVar[int] = 1

    seed: int = 0
    """Decides the first weights, the order of the samples and every random view."""

    epochs: int | None = None
    """Passes over the data; each drops its last short batch. Unset: 100, unless --max-steps is given. Pretraining
    takes fewer from 12,000 images up, and 20 for millions."""

    max_steps: int | None = None
    """Optimizer steps in the whole schedule, in place of --epochs."""

    batch_size: int | None = None
    """Samples in one optimizer step, over all processes and accumulation. Unset: 64, or fewer for tiny data.
    Pretraining takes up to 1,024 for millions of images."""

    gradient_accumulation_steps: int | None = None
    """Micro-batches for each process in a step; BatchNorm sees one at a time. Unset: the fewest that
    respect --max-batch-per-device."""

    max_batch_per_device: int = field(default=256, metadata=FREE)
    """The most samples that one device takes at once when --gradient-accumulation-steps is unset. It is halved for as
    long as the first steps run out of memory."""

    activation_checkpointing: bool = field(default=False, metadata=FREE)
    """Recompute each block's activations in the backward pass: far less memory, more time, and the same result."""

    max_gradient_norm: float | None = None
    """Scale a step's whole gradient down to this L2 norm, if it is larger. Unset: no clipping."""

    gradient_compression: Literal["off", "fp16", "bf16", "powersgd"] = "off"
    """Shrink the gradients that processes exchange, for slow networks."""

    powersgd_rank: int | None = None
    """Rank of PowerSGD's approximation of each gradient. Unset: 4."""

    deterministic: bool = field(default=False, metadata=FREE)
    """Use repeatable GPU kernels in place of the fastest ones."""

    max_nonfinite_steps: int = field(default=10, metadata=FREE)
    """Stop after this many steps in a row were skipped for a non-finite loss or gradient."""

    def __post_init__(self) -> None:
        require_range(self, "seed", low=0, high=2**32 - 1)
        require_range(self, "batch_size", low=2)
        require_range(self, "epochs", low=self.fewest_epochs)
        require_range(self, "max_steps", "gradient_accumulation_steps", "max_batch_per_device", low=1)
        require_range(self, "powersgd_rank", "max_nonfinite_steps", low=1)
        require_range(self, "max_gradient_norm", low=0, above=True)
        if self.gradient_compression != "powersgd":
            refuse_unused(self, "powersgd_rank", "--gradient-compression powersgd")

    @property
    def merges_steps(self) -> bool:
        """Whether each process takes its own step, and Adasum merges them."""
        return False


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """The run's folder, logs and checkpoints."""

    output_dir: str | None = field(default=None, metadata=FREE)
    """Where the run is written; the same command again resumes there. Unset: runs/METHOD-DATA."""

    resume: str | None = field(default=None, metadata=FREE)
    """Continue from this checkpoint folder and not from the newest."""

    extend: bool = field(default=False, metadata=FREE)
    """Let a resumed run take a larger --epochs or --max-steps. The schedules stretch to the new length."""

    log_every_steps: int = field(default=20, metadata=FREE)
    """Steps between log lines, each the mean since the last. Only then does the host wait for the device."""

    eval_every_steps: int | None = field(default=None, metadata=FREE)
    """Steps between evaluations; 0 evaluates only at the start and end. Unset: a tenth of the run, at least 200."""

    save_every_steps: int | None = field(default=None, metadata=FREE)
    """Also save at every multiple of this step."""

    save_every_minutes: float = field(default=15, metadata=FREE)
    """Save when the last checkpoint is this old."""

    keep_last: int = field(default=3, metadata=FREE)
    """How many of the newest checkpoints are kept."""

    keep_every_epochs: int | None = field(default=None, metadata=FREE)
    """Keep a checkpoint permanently at this interval; 0 keeps none. Unset: a tenth of the run, at least 10."""

    log_with: tuple[TrackerName, ...] = field(default=(), metadata=FREE)
    """Also send the settings and logged values to these of Accelerate's trackers. Each needs its own package."""

    tracker_project: str | None = field(default=None, metadata=FREE)
    """The project or experiment in those trackers. Unset: ssl_models."""

    wandb_project: str | None = field(default=None, metadata=FREE)
    """Short for --log-with wandb, with this project."""

    push_to_hub: str | None = field(default=None, metadata=FREE)
    """At the end, upload the weights and their model card to this repository on the Hub, such as your-name/model."""

    hub_public: bool = field(default=False, metadata=FREE)
    """Let that repository be public. Otherwise it is made private, and one that is public already is refused."""

    profile: bool = field(default=False, metadata=FREE)
    """Say early in the run whether data or compute limits it, and write a trace of two steps into its folder."""

    def __post_init__(self) -> None:
        require_range(self, "log_every_steps", "save_every_steps", "keep_last", low=1)
        require_range(self, "eval_every_steps", "keep_every_epochs", low=0)
        require_range(self, "save_every_minutes", low=0, above=True)
        if not self.log_with:
            refuse_unused(self, "tracker_project", "--log-with")
        if self.hub_public and self.push_to_hub is None:
            raise UserError("--hub-public has no effect without --push-to-hub. Add that, or leave it out.")

    @property
    def tracker_projects(self) -> dict[str, str]:
        """The project in each tracker that is asked for. TensorBoard, which every run has, is not among them."""
        projects: dict[str, str] = dict.fromkeys(self.log_with, self.tracker_project or "ssl_models")
        projects.pop("tensorboard", None)
        return projects if self.wandb_project is None else {**projects, "wandb": self.wandb_project}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The settings that every training script has. A method's config adds its own groups.

    A subclass may add a field with a default and a docstring, directly or in a group. It then has a flag, a help text
    and a YAML key.
    """

    data: SourceConfig = field(default_factory=SourceConfig)
    run: RunConfig = field(default_factory=RunConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    chosen: tyro.conf.Suppress[tuple[str, ...]] = field(default=(), metadata=UNUSED)
    """The names of the settings that the user gave, noted before the others are filled in."""

    @property
    def method(self) -> str:
        """The method's name, as its runs store it and as their default folder begins."""
        raise NotImplementedError

    @property
    def trained_sources(self) -> list[str]:
        """The trained weights that the run learns from. No image whose label those have learned is ever scored."""
        settings = flatten(self)
        return [settings[name] for name in ("weights", "teacher") if settings.get(name) is not None]

    @classmethod
    def flatten_file(cls, entries: dict[str, Any], path: Path) -> dict[str, Any]:
        """Return a YAML file's nodes by setting. A method whose files may have sections flattens them here."""
        return entries

    @classmethod
    def upgrade_file(cls, entries: dict[str, Any], version: int) -> dict[str, Any]:
        """Return the nodes of a run's `config.yaml`, which has this format `version`, in today's form."""
        return entries

    @classmethod
    def displaced_by(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Collection[str]:
        """Return the names of the settings in a `recipe` that no longer apply once `flags` lie over it."""
        displaced: list[str] = []
        for alternatives in _ALTERNATIVES:
            if any(flags.get(name) is not None for name in alternatives):
                displaced += alternatives

        values_without_flags = {**flatten(cls()), **recipe}
        for leader, followers in cls.followers(flags, recipe).items():
            if leader in flags and flags[leader] != values_without_flags[leader]:
                displaced += followers
        return displaced

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        """Return, by a setting's name, the settings of a recipe that lapse when a flag changes that one."""
        return {}

    def check_together(self) -> None:
        """Refuse settings that others make pointless.

        Unlike `__post_init__`, this runs only after the flags have displaced what they can in the recipe.
        """
