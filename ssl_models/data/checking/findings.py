"""Reading every file of a split as training would, in worker processes."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.progress import with_progress
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.pixels.levels import decode_as
from ssl_models.data.stores import checksum
from ssl_models.data.workers import in_parallel

_CANVAS_SIDE = 512
_IMAGES_PER_TASK = 32


class Finding(NamedTuple):
    """What reading one image or video showed."""

    checksum: str = ""
    size: tuple[int, int] | None = None
    """Width and height."""
    problem: str | None = None
    """Why it cannot be read."""
    more: Any = None
    """What its kind of data adds, such as a video's length."""


def inspect_image(images: Images, value_map: ValueMap | None, index: int) -> Finding:
    """Read and decode one image."""
    try:
        content = images.read(index)
        _, size = decode_as(content, value_map, _CANVAS_SIDE)
    except BrokenImage as error:
        return Finding(problem=str(error))
    return Finding(checksum(content), size)


def inspect_all(inspect: Callable[[int], Finding], count: int, workers: int, unit: str) -> list[Finding]:
    """Return the findings of the files from 0 to `count - 1`, and show the progress. `unit` is what the files are."""
    files_per_task = _IMAGES_PER_TASK if unit == "images" else 1
    tasks = (range(start, min(start + files_per_task, count)) for start in range(0, count, files_per_task))
    findings = chain.from_iterable(in_parallel(partial(_inspect_several, inspect), tasks, workers))
    return list(with_progress(findings, count, f"{unit.capitalize()} read"))


def _inspect_several(inspect: Callable[[int], Finding], indices: range) -> list[Finding]:
    return [inspect(index) for index in indices]
