"""Checking a data set: open its splits, read every file, report on each split, and fail if anything is wrong."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ssl_models.core.errors import UserError
from ssl_models.core.outputs import write_report
from ssl_models.core.preprocessing import Preprocessing, ValueMap
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.checking.contact_sheet import SIDE, draw_sheet
from ssl_models.data.checking.findings import Finding, inspect_all, inspect_image
from ssl_models.data.checking.reports import (
    Report,
    report_lines,
    summarize_copies,
    summarize_files,
    summarize_groups,
)
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.index import WHOLE
from ssl_models.data.pixels.channel_report import describe_channels
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.sources.opening import open_source, refuse_table_settings
from ssl_models.data.sources.split_names import training_split
from ssl_models.data.sources.tiles import tiled
from ssl_models.data.splits.index_files import LabelCells, write_index

log = logging.getLogger(__name__)


class Checks(NamedTuple):
    """What is particular to checking one kind of data: images, images with dense labels, or videos."""

    open: Callable[[], Mapping[str, Callable[[], Any]]]
    """Gives, for each split, a function that opens it."""
    inspect: Callable[[Any, ValueMap | None, int], Finding]
    """Reads the file of a split at an index, and decodes it by a mapping of values."""
    unit: str = "images"
    """What the files are: "images" or "videos"."""
    summarize: Callable[[Any, Sequence[Finding], Sequence[Any]], Report] = lambda *_: {}
    """Gives further entries of a split's report, from the split, its findings and the splits before it."""
    describe: Callable[[Report], Iterable[str]] = lambda _: ()
    """Gives the lines of text for those entries."""
    cut: Callable[[Any, int], Any] = tiled
    """Gives a split's tiles, for a --tile-size."""
    label_cells: Callable[[Any], LabelCells] = lambda _: {}
    """Gives the further columns of a split's index."""


def image_checks(data: DataConfig) -> Checks:
    """Return the checks of images without dense labels."""

    def split_openers() -> Mapping[str, Callable[[], Any]]:
        # The index and the groups are those of whole files, so `run_checks` cuts the tiles later.
        source = open_source(str(data.data), replace(data, tile_size=None))
        refuse_table_settings(data, source)
        return source.splits

    return Checks(split_openers, inspect_image)


def run_checks(
    checks: Checks,
    data: DataConfig,
    split: str | None,
    workers: int,
    json: Path | None,
    sheet: Path | None = None,
    index: Path | None = None,
) -> None:
    """Report on a data set, and then raise a `UserError` if anything in it is broken or wrong.

    Args:
        checks: What is particular to this kind of data.
        data: Where the data are, and how to read them.
        split: The one split to check. Unset: all of them.
        workers: How many processes read the files.
        json: Where to write the reports.
        sheet: Where to draw a contact sheet.
        index: Where to write the index.
    """
    location = str(data.data)
    are_images = checks.unit == "images"
    preprocessing = None
    with _recording_messages() as notes:
        splits = _open_splits(checks, split, location)
        if index is not None:
            _write_index(index, splits, checks)
        groups = {name: summarize_groups(images) if are_images else {} for name, images in splits.items()}
        if data.tile_size:
            splits = {name: checks.cut(images, data.tile_size) for name, images in splits.items()}
        if are_images:
            preprocessing = _fit_and_draw(splits, data, sheet)

    value_map = preprocessing.reading if preprocessing else None
    findings = {
        name: inspect_all(partial(checks.inspect, images, value_map), len(images), workers, checks.unit)
        for name, images in splits.items()
    }
    copies = summarize_copies(splits, findings)

    reports: dict[str, Report] = {}
    earlier_splits: list[Images] = []
    for name, images in splits.items():
        report = summarize_files(_with_sole_class(images, splits.values()), findings[name], checks.unit)
        report |= copies[name] | groups[name]
        if preprocessing:
            report["channels"] = describe_channels(images, preprocessing)
        report |= checks.summarize(images, findings[name], earlier_splits)
        report["notes"] = notes
        title = f"{location} ({name})" if name else location
        log.info("\n".join([title, *report_lines(report, checks.unit), *checks.describe(report)]))
        reports[name or "all"] = report
        earlier_splits.append(images)

    if preprocessing and sheet:
        log.info(f"Drew {sheet}.")
    elif preprocessing and preprocessing.values:
        log.info("To see what a network would see, add --contact-sheet FILE.png.")
    write_report(json, reports)
    _refuse_problems(reports.values(), checks.unit)


def _open_splits(checks: Checks, split: str | None, location: str) -> dict[str, Images]:
    """Open the split that is asked for, or else all of them."""
    openers = checks.open()
    is_one_split = split is not None or WHOLE in openers
    names = [training_split(openers, split, location)] if is_one_split else sorted(openers)
    return {name: openers[name]() for name in names}


def _write_index(file: Path, splits: Mapping[str, Images], checks: Checks) -> None:
    with_label_cells = {
        name: (_with_sole_class(images, splits.values()), checks.label_cells(images)) for name, images in splits.items()
    }
    rows = write_index(file, with_label_cells)
    log.info(f"Wrote the index of {rows:,} images to {file}. It works as --data.")


def _fit_and_draw(splits: Mapping[str, Images], data: DataConfig, sheet: Path | None) -> Preprocessing:
    """Return the preprocessing that a run would find from the training split, or else from the first one.

    With a `sheet`, draw what a network would see of that split.
    """
    training_splits = [images for name, images in splits.items() if "train" in name.lower()]
    images = training_splits[0] if training_splits else next(iter(splits.values()))
    preprocessing = fit_to_data(Preprocessing(image_size=SIDE), images, data.pixels, shows_channels=False)
    if sheet:
        draw_sheet(images, preprocessing, sheet)
    return preprocessing


def _with_sole_class(images: Images, splits: Iterable[Images]) -> Images:
    """Return a split with the classes of the other splits, if those label all its images.

    A split of only one class has no classes of its own, and so gets that class as the other splits name it.
    """
    classes = sorted({name for split in splits if split is not images for name in split.classes})
    labels = images.labels_in(classes)
    if (labels == UNLABELLED).any():
        return images
    return replace(images, labels=labels, classes=classes)


def _refuse_problems(reports: Collection[Report], unit: str) -> None:
    broken_files = sum(len(report["broken"]) for report in reports)
    tasks = [task for report in reports for task in report.get("tasks", {}).values()]
    label_problems = sum(len(task["wrong"]) + len(task["problems"]) for task in tasks)
    sentences = []
    if broken_files:
        sentences.append(f"{broken_files:,} {unit.removesuffix('s')}(s) cannot be read, and would be left out.")
    if label_problems:
        sentences.append(f"The labels have {label_problems:,} problem(s), which would stop a run.")
    if sentences:
        remedy = "Fix or remove those files, or adjust --tasks." if label_problems else "Fix or remove those files."
        raise UserError(" ".join([*sentences, remedy]))


class _MessageList(logging.Handler):
    """Keeps the text of each message that is logged."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def _recording_messages() -> Iterator[list[str]]:
    """Give a list that collects what is logged inside the block, such as which files were ignored and why."""
    handler = _MessageList()
    logger = logging.getLogger("ssl_models")
    logger.addHandler(handler)
    try:
        yield handler.messages
    finally:
        logger.removeHandler(handler)
