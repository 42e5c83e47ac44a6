"""Reading every file of a data set as training would, and the report on it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssl_models.core.console import with_progress
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import write_report
from ssl_models.core.preprocessing import Preprocessing
from ssl_models.core.settings.data import DataConfig
from ssl_models.data.checking.contact_sheet import SIDE, draw_sheet
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.formats.rasters import MAX_BANDS
from ssl_models.data.images import ALONE, UNLABELLED, Images, checksum
from ssl_models.data.index import WHOLE
from ssl_models.data.pixels.channel_report import channel_lines, describe_channels
from ssl_models.data.pixels.levels import decode_as
from ssl_models.data.pixels.value_survey import fit_to_data
from ssl_models.data.sources.opening import open_source, refuse_table_settings
from ssl_models.data.sources.split_names import training_split
from ssl_models.data.sources.tiles import tiled
from ssl_models.data.splits.index_files import LabelCells, write_index
from ssl_models.data.splits.patients import groups_of
from ssl_models.data.workers import in_parallel

log = logging.getLogger(__name__)

_CANVAS = 512
_MOST_NAMED = 20

Report = dict[str, Any]
"""Of one split, as --json holds it."""


class Finding(NamedTuple):
    """What reading one image or video showed."""

    checksum: str = ""
    size: tuple[int, int] | None = None
    """Width and height."""
    problem: str | None = None
    """Why it cannot be read."""
    more: Any = None
    """What its kind of data adds."""


class Checks(NamedTuple):
    """What is particular to one kind of data."""

    open: Callable[[], Mapping[str, Callable[[], Any]]]
    """Gives, for each split, a function that opens it."""
    inspect: Callable[[Any, int], Finding]
    unit: str = "images"
    summarize: Callable[[Any, Sequence[Finding], Sequence[Any]], Report] = lambda *_: {}
    """Adds to a split's report, given its findings and the splits before it."""
    describe: Callable[[Report], Iterable[str]] = lambda _: ()
    cut: Callable[[Any, int], Any] = tiled
    """From a split and --tile-size to its tiles."""
    label_cells: Callable[[Any], LabelCells] = lambda _: {}
    """From a split to the further columns of its index."""


def image_checks(data: DataConfig) -> Checks:
    def open_splits() -> Mapping[str, Callable[[], Any]]:
        refuse_table_settings(data, source := open_source(str(data.data), replace(data, tile_size=None)))
        return source.splits

    return Checks(open_splits, inspect_image)


def run_checks(
    checks: Checks,
    data: DataConfig,
    split: str | None,
    workers: int,
    json: Path | None,
    sheet: Path | None = None,
    index: Path | None = None,
) -> None:
    """Report on `split` or on all of them, and then raise a `UserError` if anything is broken or wrong."""
    location, preprocessing = str(data.data), None
    with noting_messages() as notes:
        splits = checks.open()
        names = [training_split(splits, split, location)] if split is not None or WHOLE in splits else sorted(splits)
        opened = {name: splits[name]() for name in names}
        if index is not None:
            _write_index(index, opened, checks)
        groups = {name: describe_groups(images) for name, images in opened.items() if checks.unit == "images"}
        if data.tile_size:
            opened = {name: checks.cut(images, data.tile_size) for name, images in opened.items()}
        if checks.unit == "images":
            first = opened[next((name for name in names if "train" in name.lower()), names[0])]
            preprocessing = fit_to_data(Preprocessing(image_size=SIDE), first, data.pixels, shows_channels=False)
            opened = {name: own.read_as(preprocessing.reading) for name, own in opened.items()}
            if sheet:
                draw_sheet(first, preprocessing, sheet)
    unit, parts = checks.unit, list(opened.values())
    found = {x: (own, inspect_all(partial(checks.inspect, own), len(own), workers, unit)) for x, own in opened.items()}
    reports, copies = dict[str, Report](), find_copies(found)
    for number, (name, (own, findings)) in enumerate(found.items()):
        report = summarize(with_sole_class(own, parts), findings, unit) | copies[name] | groups.get(name, {})
        report |= {"channels": describe_channels(own, preprocessing)} if preprocessing else {}
        reports[name or "all"] = report = report | checks.summarize(own, findings, parts[:number]) | {"notes": notes}
        title = f"{location} ({name})" if name else location
        log.info("\n".join([title, *describe(report, unit), *checks.describe(report)]))
    if preprocessing and (sheet or preprocessing.values):
        log.info(f"Drew {sheet}." if sheet else "To see what a network would see, add --contact-sheet FILE.png.")
    write_report(json, reports)
    _refuse_problems(reports.values(), unit)


def _write_index(file: Path, splits: Mapping[str, Images], checks: Checks) -> None:
    parts = {
        name: (with_sole_class(images, splits.values()), checks.label_cells(images)) for name, images in splits.items()
    }
    log.info(f"Wrote the index of {write_index(file, parts):,} images to {file}. It works as --data.")


def describe_groups(images: Images) -> Report:
    """Return how many groups a hold-out would keep whole, and what they are."""
    groups = groups_of(images)
    if groups is None or (groups.codes == ALONE).all():
        return {}
    return {"groups": len(np.setdiff1d(groups.codes, [ALONE])), "group_kind": groups.kind}


def _refuse_problems(reports: Collection[Report], unit: str) -> None:
    broken = sum(len(report["broken"]) for report in reports)
    wrong = sum(len(x["wrong"] + x["problems"]) for report in reports for x in report.get("tasks", {}).values())
    problems = [f"{broken:,} {unit[:-1]}(s) cannot be read, and would be left out."] * bool(broken)
    problems += [f"The labels have {wrong:,} problem(s), which would stop a run."] * bool(wrong)
    if problems:
        raise UserError(f"{' '.join(problems)} Fix or remove those files{', or adjust --tasks' * bool(wrong)}.")


def inspect_image(images: Images, index: int) -> Finding:
    try:
        content = images.read(index)
        return Finding(checksum(content), decode_as(content, images.values, _CANVAS)[1])
    except BrokenImage as error:
        return Finding(problem=str(error))


def inspect_all(inspect: Callable[[int], Finding], count: int, workers: int, kind: str) -> list[Finding]:
    at_once = 32 if kind == "images" else 1
    parts = (range(start, min(start + at_once, count)) for start in range(0, count, at_once))
    findings = chain.from_iterable(in_parallel(partial(_inspect_part, inspect), parts, workers))
    return list(with_progress(findings, count, f"{kind.capitalize()} read"))


def _inspect_part(inspect: Callable[[int], Finding], indices: range) -> list[Finding]:
    return list(map(inspect, indices))


def with_sole_class(images: Images, splits: Iterable[Images]) -> Images:
    """A split of only one class, with that class as the other splits name it."""
    classes = sorted({name for split in splits if split is not images for name in split.classes})
    labels = images.labels_in(classes)
    return replace(images, labels=labels, classes=classes) if (labels != UNLABELLED).all() else images


def summarize(images: Images, findings: Sequence[Finding], kind: str = "images") -> Report:
    sizes = [finding.size for finding in findings if finding.size]
    width, height = np.quantile(sizes, [0, 0.5, 1], axis=0, method="lower").T.tolist() if sizes else ([], [])
    counts = Counter(images.labels.tolist())
    return {
        kind: len(images),
        "total_bytes": int(images.store.byte_sizes(images.rows).sum()),
        "classes": {name: counts[label] for label, name in enumerate(images.classes) if counts[label]},
        "unlabelled": counts[UNLABELLED],
        "width": width,
        "height": height,
        "broken": [{"file": images.name(at), "reason": x.problem} for at, x in enumerate(findings) if x.problem],
    }


def find_copies(splits: Mapping[str, tuple[Images, Sequence[Finding]]]) -> dict[str, Report]:
    """For each split: how many of its files repeat another of it, and those that other splits hold too."""
    holders: dict[str, dict[str, int]] = defaultdict(dict)
    for split, (_, findings) in splits.items():
        for index, finding in enumerate(findings):
            holders[finding.checksum].setdefault(split, index)
    reports: dict[str, Report] = {}
    for split, (images, findings) in splits.items():
        shared, repeats = defaultdict(list), 0
        for index, finding in enumerate(findings):
            for other, first in holders[finding.checksum].items() if finding.checksum else ():
                repeats += other == split and first != index
                if other != split:
                    shared[other].append({"file": images.name(index), "same_as": splits[other][0].name(first)})
        reports[split] = {"repeated": repeats, "shared": dict(shared)}
    return reports


def describe(report: Report, kind: str) -> Iterator[str]:
    yield f"  {report[kind]:,} {kind}, {report['total_bytes'] / 1e6:,.1f} MB, {len(report['broken']):,} unreadable"
    for name, unit in (("width", "pixels"), ("height", "pixels"), ("length", "seconds")):
        if sizes := report.get(name):
            yield f"  {name}: {sizes[0]:,} to {sizes[2]:,} {unit}, median {sizes[1]:,}"
    yield from channel_lines(report.get("channels", ()), MAX_BANDS)
    if ranked := ranking(report["classes"]):
        yield f"  {len(report['classes']):,} {'classes' if kind == 'images' else 'folders'}: {ranked}"
        if report["unlabelled"]:
            yield f"  {report['unlabelled']:,} {kind} have no {'class' if kind == 'images' else 'folder'}"
    elif "tasks" not in report:
        yield "  no classes"
    if "groups" in report:
        yield f"  {report['groups']:,} {report['group_kind']}, which a hold-out keeps whole"
    if report["repeated"]:
        yield f"  {report['repeated']:,} repeat another file of it, byte for byte"
    for other, files in report["shared"].items():
        yield f"  {len(files):,} are also in {other}, such as {files[0]['file']}, which is {files[0]['same_as']}"
    yield from listing("damaged, and read in part:", report.get("damaged", ()))
    yield from listing("cannot read", report["broken"])


def ranking(counts: Mapping[str, int]) -> str:
    ranked = [f"{name} ({count:,})" for name, count in Counter(counts).most_common()]
    return ", ".join(ranked if len(ranked) <= _MOST_NAMED else [*ranked[:5], "...", *ranked[-5:]])


def listing(words: str, entries: Sequence[Mapping[str, str]]) -> Iterator[str]:
    yield from (f"  {words} {entry['file']}: {entry['reason']}" for entry in entries)


@contextmanager
def noting_messages() -> Iterator[list[str]]:
    """What is said inside, such as which files were ignored and why."""
    notes, handler, logger = list[str](), logging.Handler(), logging.getLogger("ssl_models")
    handler.emit = lambda record: notes.append(record.getMessage())  # type: ignore[method-assign]
    logger.addHandler(handler)
    try:
        yield notes
    finally:
        logger.removeHandler(handler)
