"""What `--pairs` may name."""

import logging
from pathlib import Path

from ssl_models.errors import UserError
from ssl_models.methods.tca.features.videos import Videos
from ssl_models.methods.tca.pairs import annotations
from ssl_models.methods.tca.pairs.relations import Relations, by_copies, by_folders
from ssl_models.methods.tca.pairs.tables import read_relations

log = logging.getLogger(__name__)

_REMEDY = (
    "Put related videos into a folder for each group, list them in a CSV file, or extract with --copies 2, which needs "
    "no labels."
)


def choose_pairs(location: str | None, videos: Videos) -> str:
    """The word copies or folders, or a file's absolute path."""
    if location is None:
        return "copies" if len(videos.without_copies()) < len(videos) else "folders"
    is_word = location.lower() in ("copies", "folders")
    return location.lower() if is_word else str(Path(location).expanduser().absolute())


def open_relations(pairs: str, videos: Videos, flag: str = "--pairs") -> Relations:
    """`pairs` is as `choose_pairs` gives it."""
    if pairs in ("copies", "folders"):
        relations = by_copies(videos) if pairs == "copies" else by_folders(videos)
    elif (file := Path(pairs)).suffix.lower() in annotations.SUFFIXES:
        with annotations.following_layout(file):
            relations = annotations.vcdb_relations(annotations.read_annotation(file), annotations.Listed(videos))
    else:
        relations = read_relations(file, videos, flag)
    report_absent(relations.absent, videos)
    if not relations.groups:
        raise UserError(f"By {flag} {pairs}, no two videos of {videos.location} are related. {_REMEDY}")
    return relations


def report_absent(names: frozenset[str] | set[str], videos: Videos) -> None:
    if names:
        log.warning(f"{len(names):,} listed video(s) have no features in {videos.location}, such as {min(names)}.")
