"""Check and claim the places that a command writes to, so that a user's file is never replaced.

A command writes only into a folder that is empty or already its own, and a report replaces only an earlier report.
`records` recognises both.
"""

import errno
import fcntl
import json
import logging
import os
import re
from pathlib import Path
from typing import IO, Any

from ssl_models.core import records, storage
from ssl_models.core.errors import UserError

log = logging.getLogger(__name__)

OUTPUT_SETTINGS = ("output_dir", "json", "html", "plot", "contact_sheet", "index")
"""The settings, in any command, that name a place to write."""

_LOGS_AND_LITTER = re.compile(
    r"""
      .*\.(out|err|log|stdout|stderr|[oe]\d+)([.-]\d+)*         # slurm-17.out, train.sh.o123, job.log.1
    | (.*[._-])?(log|out|err|stdout|stderr)([._-]\d+)*\.txt     # log.txt, job_stdout_0.txt
    | stdout | stderr
    | thumbs\.db | desktop\.ini
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""The names of what a shell, a job scheduler or a file manager leaves in a folder that is otherwise empty."""

_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.:-]+:", re.IGNORECASE)


def claim_folder(folder: Path, kind: records.Kind) -> IO[bytes]:
    """Check, create and lock an output folder, and return the lock's file.

    The lock lasts until that file is closed, and forked workers do not share it.
    """
    check_folder(folder, kind)
    with storage.writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("ab")
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            lock.close()
            raise UserError(
                f"{folder} is in use by another run. Stop that one, or give another --output-dir."
            ) from None
        log.warning(f"The file system of {folder} has no locks, so a second run into it would not be noticed.")
    return lock


def check_folder(folder: Path, kind: records.Kind) -> None:
    """Refuse a folder that neither is empty nor already holds output of this kind. Nothing is written."""
    refuse_url(folder, "--output-dir")
    with storage.writing_to(folder):
        if not folder.exists():
            return
        if not folder.is_dir():
            raise UserError(f"--output-dir is {folder}, which is a file. Give a new or empty folder.")
        kinds = records.kinds_in(folder)
        if kind in kinds:
            return
        obstacle = _first_file_in_the_way(folder)
    if obstacle is not None:
        content = " and ".join(sorted(kinds)) or obstacle.relative_to(folder)
        raise UserError(f"{folder} already holds {content}, so nothing was written. Give a new or empty --output-dir.")


def write_report(location: str | Path | None, document: Any) -> None:
    """Write `document` to the file that --json names, if it names one."""
    if location is None:
        return
    check_report(location)
    storage.write_atomically(Path(location).expanduser(), json.dumps(document, indent=2).encode() + b"\n")


def check_reports(as_json: str | None, as_page: str | None) -> None:
    """Check the files that --json and --html name, which must be different ones."""
    check_report(as_json)
    check_report(as_page, "--html")
    if as_json and as_page and Path(as_json).expanduser().resolve() == Path(as_page).expanduser().resolve():
        raise UserError(f"--json and --html are both {as_json}. Give each its own file.")


def check_report(location: str | Path | None, flag: str = "--json") -> None:
    """Refuse a report's file unless it is new, empty or an earlier report, in a place that can be written.

    A command calls this before its work, so that no result is lost for want of a place.
    """
    if location is None:
        return
    refuse_url(location, flag)
    file = Path(location).expanduser().absolute()
    with storage.writing_to(file):
        if file.exists() and not file.is_file():
            what = "a folder" if file.is_dir() else "no file"
            raise UserError(f"{flag} is {location}, which is {what}. Name a file.")
        if file.exists() and file.stat().st_size > 0 and not records.is_report(file):
            raise UserError(f"{flag} is {location}, which exists and is no report of ssl_models. Give another name.")
        ancestor = next(parent for parent in file.parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise UserError(f"{flag} is {location}, but {ancestor} is no folder that can be written. Give another place.")


def refuse_url(location: str | Path, flag: str) -> None:
    """Refuse a place such as s3://bucket/run, which would become a local folder named `s3:`.

    A URL is also recognised after `Path` has dropped one of its slashes, or has put the working directory before it.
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


def _first_file_in_the_way(folder: Path) -> Path | None:
    """Return a file in or below `folder` that is not hidden, a log or one of our reports, if there is one."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            path = Path(entry)
            if entry.is_dir(follow_symlinks=False):
                obstacle = _first_file_in_the_way(path)
                if obstacle is not None:
                    return obstacle
            elif not _LOGS_AND_LITTER.fullmatch(entry.name) and not records.is_report(path):
                return path
    return None
