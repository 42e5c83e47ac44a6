"""Reading every image of a data set, as training would."""

import multiprocessing
import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ssl_models.data.decode import BrokenImage, decode
from ssl_models.data.images import UNLABELLED, Images

_CANVAS = 512
_IMAGES_PER_TASK = 32
_images: Images
"""A worker's data set, passed once and not with each task."""

Finding = tuple[int, int] | str
"""An image's stored width and height, or why it cannot be read."""


@dataclass(frozen=True, kw_only=True)
class Report:
    images: int
    total_bytes: int
    classes: dict[str, int]
    unlabelled: int
    width: list[int]
    """Smallest, median and largest; empty if nothing can be read."""
    height: list[int]
    broken: list[dict[str, str]]


def inspect_images(images: Images, workers: int) -> Iterator[Finding]:
    """One finding for each image, in order."""
    if workers == 0:
        yield from (_inspect(images, index) for index in range(len(images)))
        return
    with multiprocessing.Pool(workers, _start_worker, (images,)) as pool:
        yield from pool.imap(_inspect_in_worker, range(len(images)), _IMAGES_PER_TASK)


def summarize(images: Images, findings: Iterable[Finding]) -> Report:
    sizes, broken = [], []
    for index, finding in enumerate(findings):
        if isinstance(finding, str):
            broken.append({"file": images.name(index), "reason": finding})
        else:
            sizes.append(finding)
    width, height = np.quantile(sizes, [0, 0.5, 1], axis=0, method="lower").T.tolist() if sizes else ([], [])
    counts = Counter(images.labels.tolist())
    return Report(
        images=len(images),
        total_bytes=int(images.store.byte_sizes(images.rows).sum()),
        classes={name: counts[label] for label, name in enumerate(images.classes) if counts[label]},
        unlabelled=counts[UNLABELLED],
        width=width,
        height=height,
        broken=broken,
    )


def describe(report: Report) -> Iterator[str]:
    yield f"  {report.images:,} images, {report.total_bytes / 1e6:,.1f} MB, {len(report.broken):,} unreadable"
    for name, sizes in (("width", report.width), ("height", report.height)):
        if sizes:
            yield f"  {name}: {sizes[0]:,} to {sizes[2]:,} pixels, median {sizes[1]:,}"
    ranked = [f"{name} ({count:,})" for name, count in Counter(report.classes).most_common()]
    shown = ranked if len(ranked) <= 20 else [*ranked[:5], "...", *ranked[-5:]]
    yield f"  {len(ranked):,} classes: {', '.join(shown)}" if ranked else "  no classes"
    if ranked and report.unlabelled:
        yield f"  {report.unlabelled:,} images have no class"
    for entry in report.broken:
        yield f"  cannot read {entry['file']}: {entry['reason']}"


def _start_worker(images: Images) -> None:
    global _images
    _images = images
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.


def _inspect_in_worker(index: int) -> Finding:
    return _inspect(_images, index)


def _inspect(images: Images, index: int) -> Finding:
    try:
        return decode(images.read(index), _CANVAS)[1]
    except BrokenImage as error:
        return str(error)
