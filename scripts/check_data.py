"""Read every file of a data set ahead of a long run: images, their dense labels, or videos.

python scripts/check_data.py --data FOLDER

It reports each split's counts, sizes, channels and classes, what is ignored, broken files, wrong or constant labels,
and files that two splits share. The status is 1 if a file cannot be read or a label is wrong.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ssl_models.core.console import is_main_process, quietly
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import check_report
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.data import DataConfig, is_demo
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.training.command.running import run_command

Kind = Literal["images", "dense", "videos"]


@dataclass(frozen=True, kw_only=True)
class CheckConfig:
    """The settings of check_data.py."""

    data: str
    """Whatever a training script takes as --data, or videos."""

    kind: Kind | None = None
    """Unset: videos if most files are, dense with --tasks or beside a folder such as masks or depth, else images."""

    tasks: tuple[str, ...] = ()
    """The dense labels, as train_multitask takes them. Unset: those whose names imply their kind."""

    dataset: Literal["nyud", "pascalcontext"] | None = None
    """The benchmark in --data, where it holds both."""

    split: str | None = None
    """Check only this split. Unset: all of them."""

    image_column: str | None = None
    """The column of a table, or the folder beside dense labels, with the images. Unset: found by its type or name."""

    label_column: str | None = None
    """The column of a table that holds the labels. Unset: found by its type or name."""

    name_pattern: str | None = None
    """A regular expression that is searched for in each path. Its named groups label, group and split give those."""

    exclude: tuple[str, ...] = ()
    """Leave out the files and folders that match any of these globs, such as '*.png' or drafts."""

    index: Path | None = None
    """Write a CSV file with each sample's path, label, split, group and label files. It works as --data."""

    num_workers: int | None = None
    """Decoding processes. Unset: one for each core."""

    json: Path | None = None
    """Also write the report to this file."""

    contact_sheet: Path | None = None
    """Draw a few images, their random views and their channels into this PNG file."""

    tile_size: int | None = None
    """Check the tiles of this side, as training would cut them."""

    pixels: PixelsConfig = field(default_factory=PixelsConfig)

    def __post_init__(self) -> None:
        if is_demo(self.data):
            refuse_unused(self, "index", "your own files as --data")
        if self.kind in ("images", "videos") and (self.tasks or self.dataset):
            raise UserError(f"--tasks and --dataset have no effect with --kind {self.kind}. Leave them out.")


def main(config: CheckConfig) -> None:
    """Find out what kind of data these are, and run the checks for that kind."""
    from ssl_models.data.checking.check import image_checks, run_checks
    from ssl_models.data.checking.contact_sheet import check_sheet
    from ssl_models.dense.data.check import dense_checks
    from ssl_models.training.machine.cores import cores_per_process
    from ssl_models.video.extraction.check import video_checks

    check_report(config.json)
    check_sheet(config.contact_sheet)
    data = DataConfig(
        data=config.data,
        image_column=config.image_column,
        label_column=config.label_column,
        name_pattern=config.name_pattern,
        exclude=config.exclude,
        num_workers=config.num_workers,
        tile_size=config.tile_size,
        pixels=config.pixels,
    )

    kind = config.kind or find_kind(config, data)
    refuse_flags_of_other_kinds(config, kind)
    if kind == "videos":
        checks = video_checks(config.data)
    elif kind == "dense":
        checks = dense_checks(data, config.tasks, config.dataset)
    else:
        checks = image_checks(data)

    workers = cores_per_process() if data.num_workers is None else data.num_workers
    index = config.index.expanduser() if config.index else None
    run_checks(checks, data, config.split, workers, json=config.json, sheet=config.contact_sheet, index=index)


def find_kind(config: CheckConfig, data: DataConfig) -> Kind:
    """Return the kind of data that the flags imply, or else the one that the files suggest."""
    from ssl_models.data.sources.folders import suffix, walk
    from ssl_models.data.sources.shaping import Exclusion
    from ssl_models.dense.data.check import has_dense_labels
    from ssl_models.video.extraction.check import are_mostly_videos

    if config.tasks or config.dataset:
        return "dense"
    with quietly():  # The checks open the data again, and say the same then.
        path = Path(config.data).expanduser()
        names = walk(path, Exclusion(config.exclude).leaves_out) if path.is_dir() else [path.name]
        if are_mostly_videos([suffix(name) for name in names]):
            return "videos"
        if config.label_column is None and has_dense_labels(data):
            return "dense"
        return "images"


def refuse_flags_of_other_kinds(config: CheckConfig, kind: Kind) -> None:
    """Refuse the flags that would have no effect on this kind of data."""
    if kind != "images":
        refuse_unused(config, "label_column", "--kind images")
    if kind == "videos":
        for name in ("image_column", "name_pattern", "index", "contact_sheet", "tile_size"):
            refuse_unused(config, name, "images as --data")
        if config.pixels != PixelsConfig() or config.exclude:
            raise UserError("--exclude and the settings of pixel values have no effect on videos. Leave them out.")


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(CheckConfig, sys.argv[1:], __doc__), resumable=False)
