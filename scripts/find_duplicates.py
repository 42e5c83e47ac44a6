"""Group the copies in a store of videos, or among embedded images. No file is ever deleted.

python scripts/find_duplicates.py --data STORE_OR_EMBEDDINGS --json groups.json --html groups.html

The features say which files to compare, and their pixels decide. Each group has one to keep, which shows all that the
others do, with at least about as many pixels.
"""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path

from ssl_models.core.console import is_main_process
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import check_reports, kinds_in, write_report
from ssl_models.core.settings.command_line import parse_flags
from ssl_models.core.settings.fields import require_range
from ssl_models.training.command import run_command

log = logging.getLogger("ssl_models")

_GROUPS_PRINTED, _ITEMS_PRINTED = 20, 8


@dataclass(frozen=True, kw_only=True)
class DuplicatesConfig:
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
    from ssl_models.evaluation.duplicates.grouping import find_image_duplicates, open_embeddings, show_image_groups
    from ssl_models.evaluation.duplicates.groups import MOST_GROUPS_SHOWN
    from ssl_models.evaluation.page import element, page_names, write_page
    from ssl_models.evaluation.report import print_table
    from ssl_models.video.duplicates.grouping import find_video_duplicates
    from ssl_models.video.search.hits import open_collection, search_device
    from ssl_models.video.search.report import show_video_groups

    check_reports(config.json, config.html)
    folder = Path(config.data).expanduser()
    kinds = kinds_in(folder)
    if "embeddings" in kinds:
        names, embeddings, images = open_embeddings(folder)
        groups, unread = find_image_duplicates(names, embeddings, images, config.threshold, search_device())
        searched = f"{len(names):,} images"
        shown = show_image_groups(groups, images)
    elif folder.is_dir() and "a feature store" not in kinds:
        raise UserError(
            f"{folder} holds neither video features nor embeddings. Make them first, with extract_video_features.py "
            "or embed_images.py, and give that command's --output-dir as --data."
        )
    else:
        collection = open_collection(config.data)
        (groups, unread), spans = find_video_duplicates(collection, config.threshold)
        searched = f"{len(collection):,} videos"
        shown = show_video_groups(collection, groups, spans)

    found = f"{len(groups):,} group(s), with {sum(len(x.items) for x in groups):,} files" if groups else "No duplicates"
    summary = f"{found} among {searched}. No file was changed."
    if unread:
        summary += f" {len(unread):,} that may have copies are gone or cannot be read, and were left out."
    if groups:
        rows = [[x.keep, "\n".join(x.items[1:_ITEMS_PRINTED]), f"{len(x.items):,}"] for x in groups[:_GROUPS_PRINTED]]
        print_table(["keep", "its copies", "files"], rows)
    is_cut_short = len(groups) > _GROUPS_PRINTED and config.json is None
    log.info(f"{summary} --json lists all groups." if is_cut_short else summary)
    write_report(config.json, [group._asdict() for group in groups])
    if config.html is not None:
        if len(groups) > MOST_GROUPS_SHOWN:
            summary += f" The first {MOST_GROUPS_SHOWN} groups are shown."
        write_page(config.html, f"Duplicates in {page_names([config.data])[0]}", [element("p", summary), *shown])


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(DuplicatesConfig, sys.argv[1:], __doc__), resumable=False)
