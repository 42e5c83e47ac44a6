"""The settings that say where the samples come from."""

import re
from dataclasses import dataclass, field

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import canvas_for
from ssl_models.core.settings.fields import FREE, require_range
from ssl_models.core.settings.pixels import PixelsConfig

DEMO_DATA = "builtin:digits"
DEMO_SHAPES = "builtin:shapes"


def is_demo(location: str | None) -> bool:
    """Return whether a value of --data stands for one of the built-in data sets."""
    return location is None or location.startswith("builtin:")


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """Where the samples come from, whatever they are."""

    # The paths may change on a resume, because that compares the data itself, wherever it has moved.
    data: str | None = field(default=None, metadata=FREE)
    """A folder, a zip or tar archive, a text list of paths, Parquet files, a saved data set, WebDataset shards, a
    URL of Parquet or shards, or a Hub id. Unset: the built-in demo."""

    eval_data: str | None = field(default=None, metadata=FREE)
    """Images to evaluate on. Unset: the validation or test split of --data, else images held out of it."""

    holdout_share: float | None = None
    """Share of the images kept out of training, in whole groups, when there is nothing else to evaluate on; at most
    1,000 images. Unset: 5%, or of a small labelled set up to a fifth."""

    num_workers: int | None = field(default=None, metadata=FREE)
    """Decoding workers for each process. Unset: from the device and the number of cores."""

    max_broken_share: float = field(default=0.01, metadata=FREE)
    """Stop once more than this share of the images has proved unreadable. Ten files are always tolerated."""

    def __post_init__(self) -> None:
        require_range(self, "holdout_share", low=0, high=0.5)
        require_range(self, "max_broken_share", low=0, high=1)
        require_range(self, "num_workers", low=0, high=256)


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

    name_pattern: str | None = field(default=None, metadata=FREE)
    """A regular expression that is searched for in each path. Its named groups label, group and split give those, as
    in '(?P<label>[a-z]+)_[0-9]+[.]jpg'."""

    exclude: tuple[str, ...] = field(default=(), metadata=FREE)
    """Leave out the files and folders that match any of these globs, such as '*.png' or drafts."""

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
        if self.name_pattern is not None:
            _check_name_pattern(self.name_pattern)
        require_range(self, "canvas_size", "tile_size", low=8, high=8192)
        if self.streaming and self.tile_size:
            raise UserError("--tile-size cannot take a stream. Leave out either it or --streaming.")
        if self.streaming and self.cache_in_memory:
            raise UserError("--cache-in-memory cannot hold a stream. Leave out either it or --streaming.")

    def canvas_for(self, image_size: int) -> int:
        """Return the longest side, in pixels, that decoded images keep for views of `image_size`."""
        return self.canvas_size or self.tile_size or canvas_for(image_size)


def _check_name_pattern(pattern: str) -> None:
    """Refuse a --name-pattern that does not compile, or whose named groups are not ones that we read."""
    try:
        group_names = set(re.compile(pattern).groupindex)
    except re.error as error:
        raise UserError(f"--name-pattern {pattern} is no regular expression: {error}.") from None
    if not group_names or not group_names <= {"label", "group", "split"}:
        raise UserError(
            f"--name-pattern {pattern} must have named groups, and only label, group or split, as in "
            "'(?P<label>[a-z]+)_[0-9]+[.]jpg'."
        )
