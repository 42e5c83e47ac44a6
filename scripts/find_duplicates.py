"""Group the copies in a store of videos, or the near-duplicates among embedded images. No file is ever deleted.

python scripts/find_duplicates.py --data STORE_OR_EMBEDDINGS --json groups.json --html groups.html

It suggests which of each group to keep: the longest video, or the largest image.
"""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path

from ssl_models.config.command_line import parse_flags
from ssl_models.config.fields import require_range
from ssl_models.console import is_main_process
from ssl_models.errors import UserError
from ssl_models.outputs import check_reports, kinds_in, write_report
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
    """The score from which two frames or images are the same. A higher one gives fewer groups. Unset: found from
    the data, and printed."""

    def __post_init__(self) -> None:
        require_range(self, "threshold", low=0, high=1, above=True)


def main(config: DuplicatesConfig) -> None:
    from ssl_models.evaluation import duplicates, page
    from ssl_models.evaluation.report import print_table
    from ssl_models.methods.tca.copies.calibration import calibrate
    from ssl_models.methods.tca.copies.duplicates import LEAST_SCORE, find_video_duplicates
    from ssl_models.methods.tca.copies.report import show_video_groups
    from ssl_models.methods.tca.copies.search import open_collection, search_device

    check_reports(config.json, config.html)
    kinds = kinds_in(folder := Path(config.data).expanduser())
    if "embeddings" in kinds:
        groups, count, threshold = duplicates.find_image_duplicates(folder, config.threshold, search_device())
        kind, shown = "images", duplicates.show_image_groups(groups)
    elif folder.is_dir() and "a feature store" not in kinds:
        raise UserError(
            f"{folder} holds neither video features nor embeddings. Make them first, with extract_video_features.py "
            "or embed_images.py, and give that command's --output-dir as --data."
        )
    else:
        collection = open_collection(config.data)
        threshold = config.threshold or max(LEAST_SCORE, calibrate(collection, 0.05).among_stored)
        groups, count = find_video_duplicates(collection, threshold), len(collection)
        kind, shown = "videos", show_video_groups(collection, groups, threshold)

    found = f"{len(groups):,} group(s), with {sum(len(x.items) for x in groups):,} files" if groups else "No duplicates"
    summary = f"{found} among {count:,} {kind}, at a threshold of {threshold:.2f}. No file was changed."
    if rows := [[x.keep, "\n".join(x.items[1:_ITEMS_PRINTED]), f"{len(x.items):,}"] for x in groups[:_GROUPS_PRINTED]]:
        print_table(["keep", "its copies", "files"], rows)
    log.info(summary + " --json lists all groups." * (len(groups) > _GROUPS_PRINTED and config.json is None))
    write_report(config.json, [group._asdict() for group in groups])
    if config.html is not None:
        limit = f" The first {duplicates.MOST_GROUPS_SHOWN} groups are shown." * (
            len(groups) > duplicates.MOST_GROUPS_SHOWN
        )
        page.write_page(config.html, f"Duplicates in {config.data}", [page.element("p", summary + limit), *shown])


if __name__ == "__main__" and is_main_process():
    run_command(main, lambda: parse_flags(DuplicatesConfig, sys.argv[1:], __doc__), resumable=False)
