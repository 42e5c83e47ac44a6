"""Text files with one image's path on each line, and perhaps its label after it."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ssl_models.data.decode import SUFFIXES, UNREADABLE_SUFFIXES
from ssl_models.data.folders import FileStore
from ssl_models.data.listing import Splits, image_rows, split_by_folders
from ssl_models.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
MAX_LINE = 8192
_FORM = "Each line must start with an image's path; a label may follow after a space, tab, comma or semicolon."
# The path ends at its suffix, so it may hold spaces and commas without quotes.
_ENDINGS = "|".join(sorted(SUFFIXES | set(UNREADABLE_SUFFIXES)))
_PATH_END = re.compile(rf"""\.(?:{_ENDINGS})(?=["']?(?:$|[\s,;|][^/]*$)|["']?\s*[\t,;|])""", re.IGNORECASE)
_LABEL = re.compile(r"""["']? *[\t,;|]? *(?:"([^"]*)"|([^\t,;|]*))""")


def open_path_list(file: Path) -> Splits:
    paths, labels = _parse(file)
    rows = image_rows(paths, file)
    paths, labels = [paths[row] for row in rows], [labels[row] for row in rows]
    return split_by_folders(FileStore(_root(file, paths), paths), paths, labels if any(labels) else None)


def _parse(file: Path) -> tuple[list[str], list[str | None]]:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is larger than {MAX_BYTES:,} bytes, the limit for a list of paths.")
    content = file.read_bytes()
    paths: list[str] = []
    labels: list[str | None] = []
    skipped = []
    for number, line in enumerate(content.decode(json.detect_encoding(content), "surrogateescape").splitlines(), 1):
        if len(line) > MAX_LINE or "\0" in line:
            raise UserError(f"{file}, line {number}, is not a path. {_FORM}")
        line = line.strip()
        if not line.startswith("#") and (ending := _PATH_END.search(line)):
            path = line[: ending.end()].lstrip("\"'").replace("\\", "/").removeprefix("./")
            paths.append(str(Path(path).expanduser()) if path.startswith("~/") else path)
            label = _LABEL.match(line, ending.end())
            labels.append((label and (label[1] or label[2] or "").strip()) or None)
        elif paths and line.strip(",;|\"' \t") and not line.startswith("#"):  # Above the first path: title or header.
            skipped.append(number)
    if not paths:
        raise UserError(f"{file} names no images. {_FORM}")
    if skipped:
        log.warning(f"{len(skipped):,} line(s) of {file} name no image and are ignored; the first is {skipped[0]}.")
    return paths, labels


def _root(file: Path, paths: Sequence[str]) -> Path:
    """Relative paths start at the list's folder or, if they are not there, at the current one."""
    for root in (file.parent, Path.cwd()):
        if any((root / path).exists() for path in paths[:: max(1, len(paths) // 50)]):
            return root
    raise UserError(f"{file} lists files such as {paths[0]!r}, which are neither beside it nor here. {_FORM}")
