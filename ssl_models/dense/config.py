"""The settings of densely labelled data, and of scoring and applying a network that is trained on it."""

from dataclasses import dataclass, field
from typing import Literal

import tyro

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.core.settings.fields import FREE, UNUSED, refuse_unused, require_range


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

    neighbour_slices: bool | None = None
    """Give the network each slice of a volume between its two neighbours, as three channels. Unset: as --weights take
    slices, else yes."""

    label_column: tyro.conf.Suppress[str | None] = field(default=None, metadata=UNUSED)
    streaming: tyro.conf.Suppress[bool] = field(default=False, metadata=UNUSED)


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
class DenseEvaluationConfig:
    """The settings of evaluate_multitask."""

    weights: str
    """A run of train_multitask or an imported checkpoint: its folder, its best/, a checkpoint or a safetensors file."""

    data: str | None = None
    """Labelled images, as train_multitask takes them. Their validation or test split is scored, else all of them,
    but never an image that the run was trained on. Unset, or the run's own --data: those that it was evaluated on."""

    eval_data: str | None = None
    """Images to score in place of those of --data."""

    eval_split: str | None = None
    """The split to score. Unset: the first of validation, val, valid and test."""

    dataset: Literal["nyud", "pascalcontext"] | None = None
    """The benchmark in --data. Unset: known by its folders, or by the network's tasks."""

    image_column: str | None = None
    """The column, folder or file ending of the images. Unset: found by its name."""

    name_pattern: str | None = None
    """A regular expression that is searched for in each path. Its named groups group and split give those."""

    exclude: tuple[str, ...] = ()
    """Leave out the files and folders that match any of these globs, such as '*.png' or drafts."""

    canvas_size: int | None = None
    """Images with a longer side than this are shrunk, with their labels. Unset: as in training."""

    as_photos: bool | None = None
    """For weights that do not say how they read dark files of more than 8 bits: as a viewer does, or each scaled by its
    own range."""

    single_task: tuple[str, ...] = ()
    """For delta-m: single-task runs, which are scored on the same images, or JSON files with scores such as
    semseg_mIoU."""

    odsf: bool = True
    """Score edges by odsF, which takes seconds for each image and core."""

    edge_suppression: bool = True
    """Thin the predicted edges by non-maximum suppression before odsF, as the papers do."""

    edge_tolerance: float | None = None
    """How far an edge may lie from the true one, as a share of the image's diagonal. Unset: the task's own."""

    output_dir: str | None = None
    """Also write every prediction into this folder, and a picture of each task's worst images."""

    worst: int | None = None
    """How many images that picture shows beside their labels. Unset: 8."""

    json: str | None = None
    """Also write the scores to this file."""

    batch_size: int = 4
    """Images scored at once, over all processes. It changes no score."""

    num_workers: int | None = None
    """Decoding workers for each process. Unset: from the device and the number of cores."""

    max_broken_share: float = 0.01
    """Stop once more than this share of the images has proved unreadable. Ten files are always tolerated."""

    def __post_init__(self) -> None:
        require_range(self, "batch_size", low=1)
        require_range(self, "worst", low=0, high=64)
        if self.output_dir is None:
            refuse_unused(self, "worst", "--output-dir")
        require_range(self, "canvas_size", low=8, high=8192)
        require_range(self, "edge_tolerance", low=0, high=0.05, above=True)
        if not self.odsf and self.adjusts_edges:
            raise UserError("--edge-tolerance and --no-edge-suppression have no effect with --no-odsf.")

    @property
    def adjusts_edges(self) -> bool:
        """Whether a flag changes how odsF is computed."""
        return self.edge_tolerance is not None or not self.edge_suppression

    @property
    def single_task_files(self) -> list[str]:
        """The entries of --single-task that are JSON files of scores."""
        return [location for location in self.single_task if location.lower().endswith(".json")]

    @property
    def single_task_runs(self) -> list[str]:
        """The entries of --single-task that are networks to score."""
        return [location for location in self.single_task if location not in self.single_task_files]


@dataclass(frozen=True, kw_only=True)
class PredictionConfig:
    """The settings of predict_multitask."""

    weights: str
    """A run of train_multitask or an imported checkpoint: its folder, its best/, a checkpoint or a safetensors file."""

    data: str
    """One image, or images of any sizes in any form that the pretraining scripts take."""

    output_dir: str | None = None
    """Where the predictions are written. Unset: runs/predictions-DATA."""

    tasks: tuple[str, ...] = ()
    """Predict only these. Unset: all."""

    split: str | None = None
    """Take only this split. Unset: all of them."""

    image_column: str | None = None
    """The column of a table that holds the images. Unset: found by its type or name."""

    name_pattern: str | None = None
    """A regular expression that is searched for in each path. Its named groups label, group and split give those."""

    exclude: tuple[str, ...] = ()
    """Leave out the files and folders that match any of these globs, such as '*.png' or drafts."""

    canvas_size: int | None = None
    """An image with a longer side than this is shrunk for the network, and its predictions are enlarged again.
    Unset: as in training."""

    tile_size: int | None = None
    """Predict a whole scene from overlapping tiles of this side; 0 does not. Unset: as in training."""

    as_photos: bool | None = None
    """For weights that do not say how they read dark files of more than 8 bits: as a viewer does, or each scaled by its
    own range."""

    probabilities: bool = False
    """For GeoTIFFs, also write each class's probability as a band of a GeoTIFF."""

    pictures: bool = True
    """Also draw each image beside its predictions, and with each mask laid over it."""

    num_workers: int | None = None
    """Threads that decode and write for each process. Unset: one for each core, up to 8."""

    max_broken_share: float = 0.01
    """Stop once more than this share of the images has proved unreadable. Ten files are always tolerated."""

    def __post_init__(self) -> None:
        require_range(self, "canvas_size", low=8, high=8192)
        require_range(self, "num_workers", low=0, high=256)
        if self.tile_size:
            require_range(self, "tile_size", low=8, high=8192)
        require_range(self, "max_broken_share", low=0, high=1)
