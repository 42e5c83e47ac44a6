"""Group the copies in a store of videos, or among embedded images. No file is ever deleted.

python scripts/find_duplicates.py --data STORE_OR_EMBEDDINGS --json groups.json --html groups.html

The features say which files to compare, and their pixels decide. Each group has one to keep, which shows all that the
others do, with at least about as many pixels.
"""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ssl_models.core.console import is_main_process
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import check_reports, write_report
from ssl_models.core.records import kinds_in
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.fields import require_range
from ssl_models.training.command.running import run_command

if TYPE_CHECKING:
    from ssl_models.evaluation.duplicates.groups import Duplicates, Group

log = logging.getLogger("ssl_models")

_MOST_GROUPS_PRINTED = 20
_MOST_ITEMS_PRINTED = 8


@dataclass(frozen=True, kw_only=True)
class DuplicatesConfig:
    """The settings of find_duplicates.py."""

    data: str
    """A feature store from extract_video_features, an HDF5 file of features, or a folder from embed_images."""

    json: str | None = None
    """Also write the groups to this file, each with its items and the one to keep."""

    html: str | None = None
    """Also draw the groups into this file, to look at in a browser."""

    threshold: float | None = None
    """Compare only the files whose features score above this. A lower one takes longer, and may find more copies.
    Unset: chosen from the data."""

    def __post_init__(self) -> None:
        require_range(self, "threshold", low=0, high=1, above=True)


def main(config: DuplicatesConfig) -> None:
    """Find the copies, print their groups, and write the reports that were asked for."""
    from ssl_models.core.page import element, page_names, write_page
    from ssl_models.evaluation.duplicates.grouping import find_image_duplicates, open_embeddings
    from ssl_models.evaluation.duplicates.report import MOST_GROUPS_SHOWN, show_image_groups
    from ssl_models.video.duplicates.grouping import find_video_duplicates
    from ssl_models.video.search.opening import open_collection, search_device
    from ssl_models.video.search.report import show_video_groups

    check_reports(config.json, config.html)
    folder = Path(config.data).expanduser()
    kinds = kinds_in(folder)
    # `page_parts` is a generator, so no picture is read for it without --html.
    if "embeddings" in kinds:
        names, embeddings, images = open_embeddings(folder)
        duplicates = find_image_duplicates(names, embeddings, images, config.threshold, search_device())
        summary = _summarize(duplicates, f"{len(names):,} images")
        page_parts = show_image_groups(duplicates.groups, images)
    elif folder.is_dir() and "a feature store" not in kinds:
        raise UserError(
            f"{folder} holds neither video features nor embeddings. Make them first, with extract_video_features.py "
            "or embed_images.py, and give that command's --output-dir as --data."
        )
    else:
        collection = open_collection(config.data)
        duplicates, spans = find_video_duplicates(collection, config.threshold)
        summary = _summarize(duplicates, f"{len(collection):,} videos")
        page_parts = show_video_groups(collection, duplicates.groups, spans)

    groups = duplicates.groups
    if groups:
        _print_groups(groups)
    is_cut_short = len(groups) > _MOST_GROUPS_PRINTED and config.json is None
    log.info(f"{summary} --json lists all groups." if is_cut_short else summary)

    write_report(config.json, [group._asdict() for group in groups])
    if config.html is not None:
        if len(groups) > MOST_GROUPS_SHOWN:
            summary += f" The first {MOST_GROUPS_SHOWN} groups are shown."
        title = f"Duplicates in {page_names([config.data])[0]}"
        write_page(config.html, title, [element("p", summary), *page_parts])


def _summarize(duplicates: "Duplicates", searched: str) -> str:
    """Return the sentences that sum up a search among `searched`, such as "20 videos"."""
    if duplicates.groups:
        file_count = sum(len(group.items) for group in duplicates.groups)
        outcome = f"{len(duplicates.groups):,} group(s), with {file_count:,} files"
    else:
        outcome = "No duplicates"
    summary = f"{outcome} among {searched}. No file was changed."
    if duplicates.unread:
        summary += f" {len(duplicates.unread):,} that may have copies are gone or cannot be read, and were left out."
    return summary


def _print_groups(groups: "list[Group]") -> None:
    from ssl_models.evaluation.report import print_table

    rows = []
    for group in groups[:_MOST_GROUPS_PRINTED]:
        copies = "\n".join(group.items[1:_MOST_ITEMS_PRINTED])
        rows.append([group.keep, copies, f"{len(group.items):,}"])
    print_table(["keep", "its copies", "files"], rows)


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(DuplicatesConfig, sys.argv[1:], __doc__), resumable=False)
