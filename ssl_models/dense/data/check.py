"""What check_data adds for dense labels: each one is read as its task, and its values are counted."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.checking.check import Checks, Finding, Report, inspect_image, ranking
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import MISSING
from ssl_models.data.sources.folders import suffix
from ssl_models.data.sources.label_names import likely_masks, suggests_masks
from ssl_models.data.sources.path_lists import CLASS_TABLE_COLUMN
from ssl_models.data.splits.index_files import LabelCells
from ssl_models.dense.data.benchmarks import BenchmarkFolder
from ssl_models.dense.data.dense_images import DenseImages
from ssl_models.dense.data.sources import DenseSource, UsersOwn, choose_tasks, open_dense_source
from ssl_models.dense.data.survey import constant_labels, extremes, stored_value, stretching
from ssl_models.dense.labels.files import UnusableLabels, check_palettes
from ssl_models.dense.labels.index import TABLE_SEPARATOR
from ssl_models.dense.tasks import Task, kind_of, parse_tasks

log = logging.getLogger(__name__)

_MOST_SHOWN = 5


class _Seen(NamedTuple):
    """One label."""

    extremes: set[float]
    pixels: dict[int, int]
    """Of each class."""
    problem: str | None = None
    stretched: str | None = None


def dense_checks(data: DataConfig, texts: Sequence[str], dataset: str | None) -> Checks:
    location = str(data.data)

    @cache
    def source() -> DenseSource:
        return open_dense_source(location, "--data", dataset, data)

    def open_splits() -> Mapping[str, Callable[[], DenseImages]]:
        return source().splits(choose_tasks(texts or _implied_tasks(source(), location), source(), location))

    def label_cells(images: DenseImages) -> LabelCells:
        return index_cells(images, source())

    return Checks(
        open_splits,
        inspect_sample,
        summarize=summarize_labels,
        describe=describe_labels,
        cut=DenseImages.tiled,
        label_cells=label_cells,
    )


def index_cells(images: DenseImages, source: DenseSource) -> LabelCells:
    """Return a column for each task, named as --tasks looks for it, and one for the tables of classes."""
    columns = {}
    found = source.found if isinstance(source, UsersOwn) else None
    sources = source.chosen_sources(images.tasks) if isinstance(source, UsersOwn) else {}
    for task, labels in images.maps.items():
        cells = []
        for place in labels.places.tolist():
            if place == MISSING:
                cells.append("")
            else:
                cells.append(found.cell(sources[task], labels.files.name(place)) if found else labels.files.name(place))
        columns[task.source.casefold()] = cells
    if found is not None and found.table_files:
        columns[CLASS_TABLE_COLUMN] = [TABLE_SEPARATOR.join(found.table_files)] * len(images)
    return columns


def has_dense_labels(data: DataConfig) -> bool:
    """Whether a folder or column is named like a task, and pairs with images."""
    location = str(data.data)
    try:
        source = open_dense_source(location, "--data", None, data)
        if not isinstance(source, UsersOwn):
            return True
        # A table's column of that name holds classes.
        names = set(source.sources) - ({"label", "labels"} if source.found.kind == "column" else set())
        if not any(kind_of(name) or suggests_masks(name) for name in names):
            return False
        tasks = parse_tasks(_implied_tasks(source, location))
        if not tasks:
            return False
        splits = source.splits(tasks)
        files = [labels.files for labels in splits[min(splits)]().maps.values() if len(labels.files)]
    except UnusableLabels:
        return True
    except UserError:  # A class folder named mask has no image for its files.
        return False
    return any(map(kind_of, names)) or suffix(files[0].name(0)) not in ("jpg", "jpeg")


def _implied_tasks(source: DenseSource, location: str) -> list[str]:
    """Return the tasks that the labels' folders or columns imply by their names. A benchmark needs none."""
    if isinstance(source, BenchmarkFolder):
        return []
    texts = {name: name for name in source.sources if kind_of(name)}
    masks = likely_masks(set(source.sources) - texts.keys())
    if "classes" not in map(kind_of, texts) and len(masks) == 1:
        texts[masks[0]] = f"segmentation:source={masks[0]}"
    unknown = [name for name in source.sources if name not in texts]
    if unknown:
        log.info(f"{', '.join(unknown)} in {location} are not checked. If they are labels, declare them with --tasks.")
    return list(texts.values())


def inspect_sample(images: DenseImages, index: int) -> Finding:
    if (finding := inspect_image(images, index)).size is None:
        return finding
    seen = {}
    for task in (task for task, files in images.maps.items() if files.places[index] != MISSING):
        try:
            label = images.label(task, index, finding.size[::-1])
        except BrokenImage as error:
            return finding._replace(problem=str(error))
        except UserError as error:
            seen[task.name] = _Seen(set(), {}, str(error))
        else:
            counts = _class_counts(label) if task.has_classes else {}
            name, size = images.maps[task].files.name(images.maps[task].places[index]), finding.size[::-1]
            stretched = None if label.shape[:2] == size else stretching(name, label.shape, size)
            seen[task.name] = _Seen(extremes(label), counts, None, stretched)
    return finding._replace(more=seen)


def _class_counts(label: np.ndarray) -> dict[int, int]:
    classes, pixels = np.unique(label[~np.isnan(label)], return_counts=True)
    return dict(zip(classes.astype(int).tolist(), pixels.tolist(), strict=True))


def summarize_labels(images: DenseImages, findings: Sequence[Finding], others: Sequence[DenseImages]) -> Report:
    """`others` are the splits before it, whose palettes must agree with its own."""
    return {"tasks": {task.name: _of_task(task, images, findings, others) for task in images.tasks}}


def _of_task(task: Task, images: DenseImages, findings: Sequence[Finding], others: Sequence[DenseImages]) -> Report:
    seen = {at: x.more[task.name] for at, x in enumerate(findings) if task.name in (x.more or ())}
    values, pixels = {value for own in seen.values() for value in own.extremes}, Counter[int]()
    for own in seen.values():
        pixels.update(own.pixels)
    wrong = [{"file": images.name(at), "reason": own.problem} for at, own in seen.items() if own.problem]
    problems = [constant_labels(task, values)] if len(values) < 2 and len(seen) > len(wrong) else []
    try:
        check_palettes(
            *(x.maps[task].files for x in (*others, images) if task.has_classes and not task.full_legend.by_colour)
        )
    except UserError as error:
        problems.append(str(error))
    return {
        "kind": task.kind,
        "labels": len(seen),
        "range": [stored_value(task, end(values)) for end in (min, max)] if values else [],
        "pixels": {task.full_legend.classes[at].name: pixels[at] for at in sorted(pixels)},
        "stretched": [own.stretched for own in seen.values() if own.stretched],
        "wrong": wrong,
        "problems": problems,
    }


def describe_labels(report: Report) -> Iterator[str]:
    for name, task in report.get("tasks", {}).items():
        span = ", from {:.4g} to {:.4g}".format(*task["range"]) if task["range"] else ""
        yield f"  {name} ({task['kind']}): {task['labels']:,} labels{span}"
        if task["pixels"]:
            yield f"    pixels of {len(task['pixels']):,} classes: {ranking(task['pixels'])}"
        if stretched := task["stretched"]:
            yield f"    {stretched[0]}" + f" So are {len(stretched) - 1:,} more." * (len(stretched) > 1)
        yield from (f"    {entry['reason']}" for entry in task["wrong"][:_MOST_SHOWN])
        if len(task["wrong"]) > _MOST_SHOWN:
            yield f"    {len(task['wrong']) - _MOST_SHOWN:,} more labels are wrong. --json lists them all."
        yield from (f"    {problem}" for problem in task["problems"])
