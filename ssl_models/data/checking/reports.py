"""The report on a split: its entries as --json holds them, and its lines of text."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ssl_models.data.checking.findings import Finding
from ssl_models.data.formats.rasters import MAX_BANDS
from ssl_models.data.images import ALONE, UNLABELLED, Images
from ssl_models.data.pixels.channel_report import channel_lines
from ssl_models.data.splits.patients import groups_of

Report = dict[str, Any]
"""The report on one split, or some of its entries."""

_MAX_NAMES_IN_FULL = 20
_NAMES_AT_EACH_END = 5


def summarize_files(images: Images, findings: Sequence[Finding], unit: str) -> Report:
    """Return the entries on a split's counts, classes, sizes and broken files. `unit` is what the files are."""
    label_counts = Counter(images.labels.tolist())
    sizes = [finding.size for finding in findings if finding.size]
    broken = [
        {"file": images.name(index), "reason": finding.problem}
        for index, finding in enumerate(findings)
        if finding.problem
    ]
    return {
        unit: len(images),
        "total_bytes": int(images.store.byte_sizes(images.rows).sum()),
        "classes": {name: label_counts[label] for label, name in enumerate(images.classes) if label_counts[label]},
        "unlabelled": label_counts[UNLABELLED],
        "width": _min_median_max([width for width, _ in sizes]),
        "height": _min_median_max([height for _, height in sizes]),
        "broken": broken,
    }


def summarize_groups(images: Images) -> Report:
    """Return the entries on how many groups a hold-out would keep whole, and what they are."""
    groups = groups_of(images)
    if groups is None or (groups.codes == ALONE).all():
        return {}
    return {"groups": len(np.setdiff1d(groups.codes, [ALONE])), "group_kind": groups.kind}


def summarize_copies(splits: Mapping[str, Images], findings: Mapping[str, Sequence[Finding]]) -> dict[str, Report]:
    """Return each split's entries on how many of its files repeat another of it, and which other splits hold too."""
    # For each checksum, the splits that hold it, each with the index of its first such file.
    holders: dict[str, dict[str, int]] = defaultdict(dict)
    for split in splits:
        for index, finding in enumerate(findings[split]):
            if finding.checksum:
                holders[finding.checksum].setdefault(split, index)

    reports: dict[str, Report] = {}
    for split, images in splits.items():
        repeated = 0
        shared = defaultdict(list)
        for index, finding in enumerate(findings[split]):
            for holder, first_index in holders.get(finding.checksum, {}).items():
                if holder != split:
                    shared[holder].append({"file": images.name(index), "same_as": splits[holder].name(first_index)})
                elif first_index != index:
                    repeated += 1
        reports[split] = {"repeated": repeated, "shared": dict(shared)}
    return reports


def report_lines(report: Report, unit: str) -> Iterator[str]:
    """Yield the indented lines of text for the entries that all kinds of data have."""
    yield f"  {report[unit]:,} {unit}, {report['total_bytes'] / 1e6:,.1f} MB, {len(report['broken']):,} unreadable"
    for extent, measure in (("width", "pixels"), ("height", "pixels"), ("length", "seconds")):
        if report.get(extent):
            smallest, median, largest = report[extent]
            yield f"  {extent}: {smallest:,} to {largest:,} {measure}, median {median:,}"
    yield from channel_lines(report.get("channels", ()), MAX_BANDS)
    yield from _class_lines(report, unit)
    if "groups" in report:
        yield f"  {report['groups']:,} {report['group_kind']}, which a hold-out keeps whole"
    if report["repeated"]:
        yield f"  {report['repeated']:,} repeat another file of it, byte for byte"
    for other_split, copies in report["shared"].items():
        example = copies[0]
        yield f"  {len(copies):,} are also in {other_split}, such as {example['file']}, which is {example['same_as']}"
    for damaged in report.get("damaged", ()):
        yield f"  damaged, and read in part: {damaged['file']}: {damaged['reason']}"
    for broken in report["broken"]:
        yield f"  cannot read {broken['file']}: {broken['reason']}"


def ranking(counts: Mapping[str, int]) -> str:
    """Return the names with their counts, the commonest first. Of a long list only the two ends are named."""
    entries = [f"{name} ({count:,})" for name, count in Counter(counts).most_common()]
    if len(entries) > _MAX_NAMES_IN_FULL:
        entries = [*entries[:_NAMES_AT_EACH_END], "...", *entries[-_NAMES_AT_EACH_END:]]
    return ", ".join(entries)


def _class_lines(report: Report, unit: str) -> Iterator[str]:
    if not report["classes"]:
        if "tasks" not in report:
            yield "  no classes"
        return
    singular, plural = ("class", "classes") if unit == "images" else ("folder", "folders")
    yield f"  {len(report['classes']):,} {plural}: {ranking(report['classes'])}"
    if report["unlabelled"]:
        yield f"  {report['unlabelled']:,} {unit} have no {singular}"


def _min_median_max(numbers: Sequence[int]) -> list[int]:
    if not numbers:
        return []
    return np.quantile(numbers, [0, 0.5, 1], method="lower").tolist()
