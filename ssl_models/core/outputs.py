"""The one rule for all that we write: a user's file is never replaced, and our own output is never data.

A command writes only into a folder that is empty or already its own. A folder is known by its record, the file that
the command writes first, and a record by how it begins.
"""

import errno
import fcntl
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from ssl_models.core.errors import UserError
from ssl_models.core.storage import write_atomically, writing_to

log = logging.getLogger(__name__)

Kind = Literal["a run", "embeddings", "a feature store", "predictions", "an export", "imported weights"]


class _Layout(NamedTuple):
    records: dict[str, bytes]
    """Patterns of paths, each with an expression for the start of that file."""
    entries: tuple[str, ...] = ()
    """Its files and folders that could pass for data."""


def _then(key: bytes) -> bytes:
    return rb'\{\s*"format_version": \d+,\s*"%s"' % key


_LAYOUTS: dict[Kind, _Layout] = {
    "a run": _Layout(
        {
            "environment.json": rb'\{\s*"ssl_models"',
            "summary.json": _then(b"step"),
            "checkpoints/step-*/state.json": _then(b"step"),
        },
        ("source.zip", "wandb"),
    ),
    "embeddings": _Layout(
        {"index.json": _then(b"weights"), "embeddings-00000.safetensors": rb'.*"identity":"\[\{\\"network'},
        ("neighbours.png", "dense.png"),
    ),
    "a feature store": _Layout({"store.json": _then(b"weights")}),
    "predictions": _Layout({"predictions.json": _then(b"network")}, ("side-by-side", "overlays", "worst")),
    "an export": _Layout({"export.json": _then(b"format")}),
    "imported weights": _Layout({}),
}
_RECORDS = {name: (kind, start) for kind, layout in _LAYOUTS.items() for name, start in layout.records.items()}
_REPORTS = b"|".join([_then(b"protocol"), rb'\{\s*"[^\n]*": \{\s*"(images|videos)": \d+,\s*"total_bytes"'])
_REPORTS += rb'|\[\s*\]\s*$|\[\s*\{\s*"video": "[^\n]*",\s*"score": [^\n]*,\s*"video_span"'
PAGE_START = "<!DOCTYPE html>\n<!-- A report of ssl_models -->\n"
_REPORTS += rb'|\[\s*\{\s*"items": \[|' + re.escape(PAGE_START).encode()
_LOGS_AND_LITTER = re.compile(
    r".*\.(out|err|log|stdout|stderr|[oe]\d+)([.-]\d+)*|(.*[._-])?(log|out|err|stdout|stderr)([._-]\d+)*\.txt"
    r"|stdout|stderr|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_START_BYTES = 4096
_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.:-]+:", re.IGNORECASE)
OUTPUT_SETTINGS = ("output_dir", "json", "html", "contact_sheet", "index")
"""The settings, in any command, that name a place to write."""


def refuse_url(location: str | Path, flag: str) -> None:
    """Refuse a place such as s3://bucket/run, which would become a local folder named `s3:`.

    It is also known once `Path` has dropped one of its slashes, or has put the working directory before it.
    """
    path = Path(location)
    if path.is_absolute() and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    if len(path.parts) > 1 and _URL_SCHEME.fullmatch(path.parts[0]):
        scheme, *rest = path.parts
        raise UserError(
            f"{flag} is {scheme}//{'/'.join(rest)}, but only local files and folders can be written. Give a local "
            "path and upload the result, or mount the storage and give a path in that."
        )


@contextmanager
def path_in_utf8(path: Path) -> Iterator[Path]:
    """Yield `path`, or a link to it if it has bytes that are not UTF-8, which safetensors and TensorBoard refuse."""
    if os.fsencode(path).decode(errors="replace") == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(path.absolute())
        yield link


def _begins(file: Path, start: bytes) -> bool:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return bool(re.match(start, opened.read(_START_BYTES), re.DOTALL))
    return False


def kinds_in(folder: Path) -> set[Kind]:
    """Which of our outputs it holds."""
    return {kind for name, (kind, start) in _RECORDS.items() if any(_begins(x, start) for x in folder.glob(name))}


def _first_in_the_way(folder: Path) -> Path | None:
    """Logs, hidden files, our own reports and folders of only these are not."""
    with os.scandir(folder) as entries:
        for entry in entries:
            path, is_folder = Path(entry), entry.is_dir(follow_symlinks=False)
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            if is_folder and (found := _first_in_the_way(path)):
                return found
            if not (is_folder or _LOGS_AND_LITTER.fullmatch(entry.name) or _begins(path, _REPORTS)):
                return path
    return None


def check_folder(folder: Path, kind: Kind) -> None:
    """Refuse a folder that is neither empty nor `kind`'s own. Writes nothing."""
    refuse_url(folder, "--output-dir")
    with writing_to(folder):
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--output-dir is {folder}, which is a file. Give a new or empty folder.")
        if folder.exists() and kind not in (kinds := kinds_in(folder)) and (found := _first_in_the_way(folder)):
            held = " and ".join(sorted(kinds)) or found.relative_to(folder)
            raise UserError(f"{folder} already holds {held}, so nothing was written. Give a new or empty --output-dir.")


def claim_folder(folder: Path, kind: Kind) -> IO[bytes]:
    """Check, create and lock it. The lock lasts until the file is closed, and forked workers do not share it."""
    check_folder(folder, kind)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise UserError(
                f"{folder} is in use by another run. Stop that one, or give another --output-dir."
            ) from None
        log.warning(f"The file system of {folder} has no locks, so a second run into it would not be noticed.")
    return file


def check_report(location: str | Path | None, flag: str = "--json") -> None:
    """Before any work: `flag` must name a new or empty file, or an earlier report, in a place that can be written."""
    if location is None:
        return
    refuse_url(location, flag)
    file = Path(location).expanduser().absolute()
    with writing_to(file):
        if file.exists() and not file.is_file():
            raise UserError(
                f"{flag} is {location}, which is {'a folder' if file.is_dir() else 'no file'}. Name a file."
            )
        if file.exists() and file.stat().st_size and not _begins(file, _REPORTS):
            raise UserError(f"{flag} is {location}, which exists and is no report of ssl_models. Give another name.")
        nearest = next(parent for parent in file.parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{flag} is {location}, but {nearest} is no folder that can be written. Give another place.")


def check_reports(as_json: str | None, as_page: str | None) -> None:
    check_report(as_json)
    check_report(as_page, "--html")
    if as_json and as_page and Path(as_json).expanduser().resolve() == Path(as_page).expanduser().resolve():
        raise UserError(f"--json and --html are both {as_json}. Give each its own file.")


def write_report(location: str | Path | None, document: Any) -> None:
    check_report(location)
    if location is not None:
        write_atomically(Path(location).expanduser(), json.dumps(document, indent=2).encode() + b"\n")


def outputs_among(paths: Iterable[str], read: Callable[[str, int], bytes]) -> set[str]:
    """The files and folders beside the records in `paths` that could pass for data.

    `read` gives so many bytes of a file, or all of them for -1.
    """
    found: set[str] = set()
    for path in (path for path in paths if path.endswith((".json", ".safetensors"))):
        folder, slash, name = path.rpartition("/")
        with suppress(OSError, ValueError, KeyError):
            kind, start = _RECORDS[name]
            if re.match(start, read(path, _START_BYTES), re.DOTALL):
                tasks = json.loads(read(path, -1))["tasks"] if kind == "predictions" else ()
                found |= {folder + slash + entry for entry in (*_LAYOUTS[kind].entries, *tasks)}
    return found


def users_files(root: Path, paths: Sequence[str], is_whole: bool = True) -> list[str]:
    """Those of `paths`, which are relative to `root`, that we did not write.

    Unless the listing `is_whole`, the records are looked for in the folders above its files.
    """

    def read(path: str, count: int) -> bytes:
        with (root / path).open("rb") as file:
            return file.read(count)

    above = () if is_whole else {x for folder in set(map(os.path.dirname, paths)) for x in Path(folder, "_").parents}
    records = paths if is_whole else [(folder / name).as_posix() for folder in above for name in _RECORDS]
    outputs = outputs_among(records, read)
    return [paths[row] for row in without_outputs(paths, outputs, root)] if outputs else list(paths)


def without_outputs(paths: Sequence[str], outputs: set[str], location: object) -> list[int]:
    """The rows of `paths` that are not `outputs` and lie in none of them."""
    folders = tuple(f"{output}/" for output in outputs)
    rows = [row for row, path in enumerate(paths) if path not in outputs and not path.startswith(folders)]
    if len(rows) < len(paths):
        log.info(f"{len(paths) - len(rows):,} file(s) in {location} were written by ssl_models, and are not data.")
    return rows
