"""The groups of settings that mean the same in every script."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ssl_models.config.fields import FREE, flatten, refuse_unused, require_range
from ssl_models.errors import UserError
from ssl_models.preprocessing import canvas_for

DEMO_DATA = "builtin:digits"
LENGTHS = ("epochs", "max_steps")
"""The two settings that give a run's length."""


def is_demo(location: str | None) -> bool:
    return location is None or location.startswith("builtin:")


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """Where the samples come from, whatever they are."""

    # The paths are free because a resume compares the data itself, wherever it has moved.
    data: str | None = field(default=None, metadata=FREE)
    """A folder, a zip or tar archive, a text list of paths, Parquet files, a saved data set, WebDataset shards or a
    Hub id. Unset: the built-in demo."""

    eval_data: str | None = field(default=None, metadata=FREE)
    """Images to evaluate on. Unset: the validation or test split of --data, else images held out of it."""

    holdout_share: float = 0.05
    """Share of the images kept out of training when there is nothing else to evaluate on: at most 1,000 images, and
    none if that would be fewer than 20."""

    num_workers: int | None = field(default=None, metadata=FREE)
    """Decoding workers for each process. Unset: from the device and the number of cores."""

    max_broken_share: float = field(default=0.01, metadata=FREE)
    """Stop once more than this share of the images has proved unreadable. Ten files are always tolerated."""

    def __post_init__(self) -> None:
        require_range(self, "holdout_share", low=0, high=0.5)
        require_range(self, "max_broken_share", low=0, high=1)
        require_range(self, "num_workers", low=0, high=256)


@dataclass(frozen=True, kw_only=True)
class PixelsConfig:
    """How stored values become the input. What is unset comes from the weights, or else is found from the data."""

    bands: tuple[int, ...] = field(default=(), metadata={"one_by_one": True})
    """The bands that become the network's channels, counted from 1. Unset: all."""

    value_range: tuple[float, ...] = ()
    """LOW HIGH: values beyond these are clipped. Give one pair for all channels, or one for each."""

    mean: tuple[float, ...] = ()
    """For all channels or for each: in stored units, or as shares of the range if all lie in 0..1."""

    std: tuple[float, ...] = ()
    """The standard deviation, given in the same way."""

    nodata: float | None = None
    """A value that marks a pixel without data, beside NaN and what a GeoTIFF or DICOM file declares."""

    colour: bool | None = None
    """The three channels are red, green and blue, so pictures show them so, and pretraining may change their hue.
    Unset: as the files say."""

    as_photos: bool = field(default=False, metadata=FREE)
    """Read every file as the 8-bit RGB picture that a viewer shows, whatever it stores."""

    def __post_init__(self) -> None:
        ends = self.value_range
        if len(ends) % 2 or not all(-1e30 < low < high < 1e30 for low, high in zip(ends[::2], ends[1::2], strict=True)):
            raise UserError(f"--value-range is {' '.join(map(str, ends))}. Give LOW HIGH, the lower one first.")
        if not all(1 <= band <= 1024 for band in self.bands) or len(self.bands) > 1024:
            raise UserError(f"--bands is {' '.join(map(str, self.bands))}. They count from 1, up to 1,024.")
        if not all(abs(x) < 1e30 for x in self.mean) or not all(0 < x < 1e30 for x in self.std):
            raise UserError("--mean must be finite, and --std finite and above 0.")
        if self.nodata is not None and not abs(self.nodata) <= 1e30:
            raise UserError("NaN, infinity and values beyond 1e30 always count as no data. Leave out --nodata.")
        if self.as_photos and self.maps_values:
            raise UserError("--as-photos leaves no use for --bands, --value-range, --nodata or --colour.")

    @property
    def maps_values(self) -> bool:
        return bool(self.bands or self.value_range) or self.nodata is not None or self.colour is not None


@dataclass(frozen=True, kw_only=True)
class DataConfig(SourceConfig):
    """Where the images come from."""

    split: str | None = field(default=None, metadata=FREE)
    """The split of --data to train on. Unset: 'train', or everything where there are no splits."""

    eval_split: str | None = field(default=None, metadata=FREE)
    """The split to evaluate on. Unset: the first of validation, val, valid and test."""

    image_column: str | None = field(default=None, metadata=FREE)
    """The column of a table that holds the images. Unset: found by its type or name."""

    label_column: str | None = field(default=None, metadata=FREE)
    """The column of a table, list or metadata.csv with the classes or identities. Unset: found by type or name."""

    streaming: bool = False
    """Read shards or a Hub data set as a stream, without a copy on disk. Needs --max-steps."""

    canvas_size: int | None = None
    """Images with a longer side than this are shrunk as they are decoded. Unset: --tile-size, else 16/7 of the image
    size."""

    tile_size: int | None = None
    """Cut each image into square tiles of this side, at full resolution, and take those as the samples."""

    cache_in_memory: bool = field(default=False, metadata=FREE)
    """Read the files' bytes into memory once, in each training process."""

    pixels: PixelsConfig = field(default_factory=PixelsConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "canvas_size", "tile_size", low=8, high=8192)
        if self.streaming and self.tile_size:
            raise UserError("--tile-size cannot take a stream. Leave out either it or --streaming.")
        if self.streaming and self.cache_in_memory:
            raise UserError("--cache-in-memory cannot hold a stream. Leave out either it or --streaming.")

    def canvas_for(self, image_size: int) -> int:
        return self.canvas_size or self.tile_size or canvas_for(image_size)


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

    seed: int = 0
    """Decides the first weights, the order of the samples and every random view."""

    epochs: int | None = None
    """Passes over the data; each drops its last short batch. Unset: 100, unless --max-steps is given."""

    max_steps: int | None = None
    """Optimizer steps in the whole schedule, in place of --epochs."""

    batch_size: int | None = None
    """Samples in one optimizer step, over all processes and accumulation. Unset: 64, or fewer for tiny data."""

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
        require_range(self, "epochs", "max_steps", "gradient_accumulation_steps", "max_batch_per_device", low=1)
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

    wandb_project: str | None = field(default=None, metadata=FREE)
    """Also send the settings, logged values and pictures to this Weights & Biases project. Needs wandb."""

    profile: bool = field(default=False, metadata=FREE)
    """Say early in the run whether data or compute limits it, and write a trace of two steps into its folder."""

    def __post_init__(self) -> None:
        require_range(self, "log_every_steps", "save_every_steps", "keep_last", low=1)
        require_range(self, "eval_every_steps", "keep_every_epochs", low=0)
        require_range(self, "save_every_minutes", low=0, above=True)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """What every training script has. A method's config adds its own groups."""

    data: SourceConfig = field(default_factory=SourceConfig)
    run: RunConfig = field(default_factory=RunConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    @classmethod
    def flatten_file(cls, entries: dict[str, Any], path: Path) -> dict[str, Any]:
        """A YAML file's nodes by setting. A method whose files may have sections turns them into settings here."""
        return entries

    @classmethod
    def displaced_by(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Collection[str]:
        """The settings of a `recipe` that no longer apply once `flags` lie over it."""
        alternatives = (LENGTHS, ("gradient_accumulation_steps", "max_batch_per_device"))
        displaced = [name for names in alternatives if any(flags.get(x) is not None for x in names) for name in names]
        before = {**flatten(cls()), **recipe}
        for leader, followers in cls.followers(flags, recipe).items():
            displaced += followers if leader in flags and flags[leader] != before[leader] else ()
        return displaced

    @classmethod
    def followers(cls, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> Mapping[str, Collection[str]]:
        """For a setting, those of a recipe that lapse when a flag changes it."""
        return {}

    def check_together(self) -> None:
        """Refuse settings that others make pointless. This waits until the flags have displaced what they can."""
