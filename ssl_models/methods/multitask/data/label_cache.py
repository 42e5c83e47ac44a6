"""Derived labels, made once and kept as PNG files in the user's cache."""

import hashlib
import io
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from ssl_models.console import with_progress
from ssl_models.data.workers import in_parallel, usable_cores
from ssl_models.errors import UserError
from ssl_models.storage import cache_folder, write_atomically, writing_to

log = logging.getLogger(__name__)

_VERSION = 1
"""Raise it when a derivation changes."""


@dataclass(frozen=True)
class Derived:
    make: Callable[..., np.ndarray | None]
    """None, for an image without that label, is kept as an empty file."""
    inputs: tuple[str, ...]
    """The files that it takes, with {} for the image's id."""


def prepared(how: Derived, inputs: Sequence[Sequence[Path]]) -> list[str]:
    """The label's file for each image. Its name holds its inputs' sizes and dates, so a changed one is made anew."""
    folder = cache_folder() / f"labels-{_VERSION}" / how.make.__name__
    targets = [folder / f"{files[0].stem}-{_stamp(files)}.png" for files in inputs]
    if not all(target.exists() for target in targets):
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # One process works, on all cores, and the others find it done.
            if jobs := [job for job in dict(zip(targets, inputs, strict=True)).items() if not job[0].exists()]:
                log.info(f"Preparing {len(jobs):,} label(s) once, into {folder}. XDG_CACHE_HOME chooses another place.")
                done = in_parallel(partial(_make, how), jobs, min(usable_cores(), len(jobs) // 16))
                for _ in with_progress(done, len(jobs), "Labels prepared"):
                    pass
    return list(map(str, targets))


def _stamp(files: Sequence[Path]) -> str:
    facts = [(os.path.realpath(file), status.st_size, status.st_mtime_ns) for file in files for status in [file.stat()]]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def _make(how: Derived, job: tuple[Path, Sequence[Path]]) -> None:
    target, inputs = job
    try:
        label = how.make(*inputs)
    except MemoryError:
        raise
    except Exception as error:  # SciPy's reader raises many types on damaged input.
        raise UserError(
            f"No label can be made from {' and '.join(map(str, inputs))} ({error!r}). Unpack the archive again."
        ) from None
    content = io.BytesIO()
    if label is not None:
        Image.fromarray(label).save(content, "PNG", compress_level=1)
    write_atomically(target, content.getvalue())
