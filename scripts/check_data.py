"""Read every file of a data set ahead of a long run: images, their dense labels, or videos.

python scripts/check_data.py --data FOLDER

It reports each split's counts, sizes and classes, what is ignored, broken files, wrong or constant labels, and files
that two splits share. The status is 1 if a file cannot be read or a label is wrong.
"""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ssl_models.config.command_line import parse_flags
from ssl_models.config.fields import refuse_unused
from ssl_models.config.shared import DataConfig
from ssl_models.console import is_main_process
from ssl_models.errors import UserError
from ssl_models.outputs import check_report, write_report
from ssl_models.training.command import run_command

log = logging.getLogger("ssl_models.check_data")


@dataclass(frozen=True, kw_only=True)
class CheckConfig:
    data: str
    """Whatever a training script takes as --data, or videos."""

    kind: Literal["images", "dense", "videos"] | None = None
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

    num_workers: int | None = None
    """Decoding processes. Unset: one for each core."""

    json: Path | None = None
    """Also write the report to this file."""

    def __post_init__(self) -> None:
        if self.kind in ("images", "videos") and (self.tasks or self.dataset):
            raise UserError(f"--tasks and --dataset have no effect with --kind {self.kind}. Leave them out.")


def main(config: CheckConfig) -> None:
    from ssl_models.data import check
    from ssl_models.data.splits import WHOLE, training_split
    from ssl_models.methods.multitask.data.check import describe_labels, inspect_sample, summarize_labels
    from ssl_models.methods.tca.extraction.check import inspect_video, summarize_videos
    from ssl_models.training.hardware import cores_per_process

    check_report(config.json)
    data = DataConfig(**{x: getattr(config, x) for x in ("data", "image_column", "label_column", "num_workers")})
    kind = config.kind or find_kind(config)
    with check.noting_messages() as notes:
        splits = open_data(config, data, kind)
        is_one = config.split is not None or WHOLE in splits
        names = [training_split(splits, config.split, config.data)] if is_one else sorted(splits)
        opened = {name: splits[name]() for name in names}

    unit = "videos" if kind == "videos" else "images"
    inspect: Any = {"images": check.inspect_image, "dense": inspect_sample, "videos": inspect_video}[kind]
    workers = cores_per_process() if data.num_workers is None else data.num_workers
    found = {x: (own, check.inspect_all(partial(inspect, own), len(own), workers, unit)) for x, own in opened.items()}
    reports, copies = dict[str, check.Report](), check.find_copies(found)
    for number, (split, (own, findings)) in enumerate(found.items()):
        report = check.summarize(check.with_sole_class(own, opened.values()), findings, unit) | copies[split]
        if kind == "dense":
            report |= summarize_labels(own, findings, list(opened.values())[:number])
        elif kind == "videos":
            report |= summarize_videos(own, findings)
        reports[split or "all"] = report | {"notes": notes}
        title = f"{config.data} ({split})" if split else config.data
        log.info("\n".join([title, *check.describe(report, unit), *describe_labels(report)]))
    write_report(config.json, reports)

    broken = sum(len(report["broken"]) for report in reports.values())
    wrong = sum(
        len(x["wrong"] + x["problems"]) for report in reports.values() for x in report.get("tasks", {}).values()
    )
    problems = [f"{broken:,} {unit[:-1]}(s) cannot be read, and would be left out."] * bool(broken)
    if problems := problems + [f"The labels have {wrong:,} problem(s), which would stop a run."] * bool(wrong):
        raise UserError(f"{' '.join(problems)} Fix or remove those files{', or adjust --tasks' * bool(wrong)}.")


def find_kind(config: CheckConfig) -> str:
    from ssl_models.console import quietly
    from ssl_models.data.decode import SUFFIXES
    from ssl_models.data.folders import suffix, walk
    from ssl_models.methods.multitask.data.check import open_for_check
    from ssl_models.methods.multitask.data.sources import open_dense_source
    from ssl_models.methods.multitask.tasks import kind_of
    from ssl_models.methods.tca.features.videos import VIDEO_SUFFIXES

    if config.tasks or config.dataset:
        return "dense"
    with quietly(), suppress(UserError):
        path = Path(config.data).expanduser()
        endings = list(map(suffix, walk(path) if path.is_dir() else [path.name]))
        if sum(x in VIDEO_SUFFIXES for x in endings) >= max(1, sum(x in SUFFIXES for x in endings)):
            return "videos"
        source = open_dense_source(config.data, "--data", None, config.image_column)
        # A table's column of that name holds classes. A class folder named mask has no image for its files.
        names = set(source.sources) - (set() if {*endings} & SUFFIXES else {"label", "labels"})
        if config.label_column is None and any(map(kind_of, names)):
            splits = open_for_check(source, (), config.data)
            splits[min(splits)]()
            return "dense"
    return "images"


def open_data(config: CheckConfig, data: DataConfig, kind: str) -> Mapping[str, Callable[[], Any]]:
    """For each split, a function that opens it."""
    from ssl_models.data.sources import open_source, refuse_table_settings
    from ssl_models.methods.multitask.data.check import open_for_check
    from ssl_models.methods.multitask.data.sources import open_dense_source
    from ssl_models.methods.tca.extraction.check import open_video_files

    if kind == "images":
        refuse_table_settings(data, source := open_source(config.data, data))
        return source.splits
    refuse_unused(config, "label_column", "--kind images")
    if kind == "videos":
        refuse_unused(config, "image_column", "images as --data")
        return open_video_files(config.data)
    labelled = open_dense_source(config.data, "--data", config.dataset, config.image_column)
    return open_for_check(labelled, config.tasks, config.data)


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(CheckConfig, sys.argv[1:], __doc__), resumable=False)
