"""What check_data adds for dense labels: each one is read as its task, and its values are counted."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.checking.check import Checks
from ssl_models.data.checking.findings import Finding, inspect_image
from ssl_models.data.checking.reports import Report, ranking
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.sources.folders import suffix
from ssl_models.data.sources.label_names import likely_masks, suggests_masks
from ssl_models.data.sources.paired_files import AmbiguousLayout
from ssl_models.data.sources.path_lists import CLASS_TABLE_COLUMN
from ssl_models.data.splits.index_files import LabelCells
from ssl_models.dense.data.benchmarks import BenchmarkFolder
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.sources import DenseSource, choose_tasks, open_dense_source
from ssl_models.dense.data.survey import constant_labels_message, extremes, stored_value, stretched_label_message
from ssl_models.dense.data.user_data import UserData
from ssl_models.dense.labels.files import UnusableLabels
from ssl_models.dense.labels.opening import TABLE_SEPARATOR
from ssl_models.dense.labels.palettes import check_palettes
from ssl_models.dense.tasks import Task, kind_of, parse_tasks

log = logging.getLogger(__name__)

_WRONG_LABELS_SHOWN = 5


class _LabelFinding(NamedTuple):
    """What reading one label showed."""

    extremes: set[float]
    class_pixels: dict[int, int]
    problem: str | None = None
    """Why it does not suit its task."""
    stretched: str | None = None
    """A message, if it has another size than its image."""


def dense_checks(data: DataConfig, texts: Sequence[str], dataset: str | None) -> Checks:
    """Return the checks of the tasks that --tasks gives as `texts`, or else of those that the labels' names imply."""
    location = str(data.data)

    @cache
    def source() -> DenseSource:
        return open_dense_source(location, "--data", dataset, data)

    def split_openers() -> Mapping[str, Callable[[], DenseImages]]:
        tasks = choose_tasks(texts or _implied_tasks(source(), location), source(), location)
        return source().splits(tasks)

    def label_cells(images: DenseImages) -> LabelCells:
        return _index_cells(images, source())

    return Checks(
        split_openers,
        inspect_sample,
        summarize=summarize_labels,
        describe=describe_labels,
        cut=DenseImages.tiled,
        label_cells=label_cells,
    )


def has_dense_labels(data: DataConfig) -> bool:
    """Return whether the data has a folder or column that is named like a task, and whose files pair with images."""
    location = str(data.data)
    try:
        source = open_dense_source(location, "--data", None, data)
        return not isinstance(source, UserData) or _pairs_labels_with_images(source, location)
    except (UnusableLabels, AmbiguousLayout):
        return True
    except UserError:  # A class folder named mask has no image for its files.
        return False


def inspect_sample(images: DenseImages, value_map: ValueMap | None, index: int) -> Finding:
    """Read an image and each of its labels. The finding's `more` has what each label showed, by its task's name."""
    finding = inspect_image(images, value_map, index)
    if finding.size is None:
        return finding
    width, height = finding.size
    label_findings = {}
    for task, files in images.maps.items():
        if files.has_label(index):
            try:
                label_findings[task.name] = _inspect_label(images, task, index, (height, width))
            except BrokenImage as error:
                return finding._replace(problem=str(error))
    return finding._replace(more=label_findings)


def summarize_labels(images: DenseImages, findings: Sequence[Finding], others: Sequence[DenseImages]) -> Report:
    """Return a report on each task of a split. `others` are the splits before it, whose palettes must agree."""
    return {"tasks": {task.name: _summarize_task(task, images, findings, others) for task in images.tasks}}


def describe_labels(report: Report) -> Iterator[str]:
    """Yield the lines that check_data prints for the report of `summarize_labels`."""
    for name, task in report.get("tasks", {}).items():
        span = ", from {:.4g} to {:.4g}".format(*task["range"]) if task["range"] else ""
        yield f"  {name} ({task['kind']}): {task['labels']:,} labels{span}"
        if task["pixels"]:
            yield f"    pixels of {len(task['pixels']):,} classes: {ranking(task['pixels'])}"
        if task["stretched"]:
            first, *others = task["stretched"]
            yield f"    {first} So are {len(others):,} more." if others else f"    {first}"
        for entry in task["wrong"][:_WRONG_LABELS_SHOWN]:
            yield f"    {entry['reason']}"
        if len(task["wrong"]) > _WRONG_LABELS_SHOWN:
            yield f"    {len(task['wrong']) - _WRONG_LABELS_SHOWN:,} more labels are wrong. --json lists them all."
        for problem in task["problems"]:
            yield f"    {problem}"


def _index_cells(images: DenseImages, source: DenseSource) -> LabelCells:
    """Return an index file's column for each task, named as --tasks looks for it, and one for the tables of classes."""
    columns = {}
    chosen_sources = source.chosen_sources(images.tasks) if isinstance(source, UserData) else {}
    for task, labels in images.maps.items():
        cells = [""] * len(images)
        for image in labels.labelled_images().tolist():
            name = labels.name(image)
            cells[image] = source.index.cell(chosen_sources[task], name) if isinstance(source, UserData) else name
        columns[task.source.casefold()] = cells
    if isinstance(source, UserData) and source.index.table_files:
        columns[CLASS_TABLE_COLUMN] = [TABLE_SEPARATOR.join(source.index.table_files)] * len(images)
    return columns


def _pairs_labels_with_images(source: UserData, location: str) -> bool:
    names = set(source.sources)
    if source.index.kind == "column":
        names -= {"label", "labels"}  # A table's column of that name holds each image's class.
    if not any(kind_of(name) or suggests_masks(name) for name in names):
        return False
    tasks = parse_tasks(_implied_tasks(source, location))
    if not tasks:
        return False
    splits = source.splits(tasks)
    images = splits[min(splits)]()
    if any(map(kind_of, names)):
        return True
    # Where a name only hints at masks, JPEG files are more likely photos.
    files = next(labels.files for labels in images.maps.values() if len(labels.files))
    return suffix(files.name(0)) not in ("jpg", "jpeg")


def _implied_tasks(source: DenseSource, location: str) -> list[str]:
    """Return the tasks that the labels' folders or columns imply by their names. A benchmark needs none."""
    if isinstance(source, BenchmarkFolder):
        return []
    text_of_source = {name: name for name in source.sources if kind_of(name)}
    masks = likely_masks(set(source.sources) - text_of_source.keys())
    if "classes" not in map(kind_of, text_of_source) and len(masks) == 1:
        text_of_source[masks[0]] = f"segmentation:source={masks[0]}"
    unknown = [name for name in source.sources if name not in text_of_source]
    if unknown:
        log.info(f"{', '.join(unknown)} in {location} are not checked. If they are labels, declare them with --tasks.")
    return list(text_of_source.values())


def _inspect_label(images: DenseImages, task: Task, index: int, image_size: tuple[int, int]) -> _LabelFinding:
    try:
        label = images.label(task, index, image_size)
    except UserError as error:
        return _LabelFinding(set(), {}, problem=str(error))
    stretched = None
    if label.shape[:2] != image_size:
        stretched = stretched_label_message(images.maps[task].name(index), label.shape, image_size)
    class_pixels = _count_classes(label) if task.has_classes else {}
    return _LabelFinding(extremes(label), class_pixels, stretched=stretched)


def _count_classes(label: np.ndarray) -> dict[int, int]:
    classes, pixels = np.unique(label[~np.isnan(label)], return_counts=True)
    return dict(zip(classes.astype(int).tolist(), pixels.tolist(), strict=True))


def _summarize_task(
    task: Task, images: DenseImages, findings: Sequence[Finding], others: Sequence[DenseImages]
) -> Report:
    labels: dict[int, _LabelFinding] = {
        index: finding.more[task.name] for index, finding in enumerate(findings) if task.name in (finding.more or ())
    }
    values: set[float] = set()
    class_pixels: Counter[int] = Counter()
    for label in labels.values():
        values |= label.extremes
        class_pixels.update(label.class_pixels)
    wrong = [{"file": images.name(index), "reason": label.problem} for index, label in labels.items() if label.problem]

    problems = []
    if len(values) < 2 and len(labels) > len(wrong):
        problems.append(constant_labels_message(task, values))
    if task.has_classes and not task.full_legend.by_colour:
        try:
            check_palettes(*(split.maps[task].files for split in (*others, images)))
        except UserError as error:
            problems.append(str(error))
    return {
        "kind": task.kind,
        "labels": len(labels),
        "range": [stored_value(task, min(values)), stored_value(task, max(values))] if values else [],
        "pixels": {task.full_legend.classes[index].name: class_pixels[index] for index in sorted(class_pixels)},
        "stretched": [label.stretched for label in labels.values() if label.stretched],
        "wrong": wrong,
        "problems": problems,
    }
