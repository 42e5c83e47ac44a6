"""Opening what `--pairs` may name: copies, folders, VCDB's annotation, or a CSV file of pairs or of groups."""

import logging
from collections.abc import Set
from pathlib import Path

from ssl_models.core.errors import UserError
from ssl_models.video.features.videos import Videos
from ssl_models.video.relations import annotations
from ssl_models.video.relations.related import Relations, by_copies, by_folders
from ssl_models.video.relations.tables import read_relations

log = logging.getLogger(__name__)


def choose_pairs(location: str | None, videos: Videos) -> str:
    """Resolve the value of `--pairs` to the word "copies" or "folders", or to a file's absolute path."""
    if location is None:
        has_copies = len(videos.without_copies()) < len(videos)
        return "copies" if has_copies else "folders"
    if location.lower() in ("copies", "folders"):
        return location.lower()
    return str(Path(location).expanduser().absolute())


def open_relations(pairs: str, videos: Videos, flag: str = "--pairs") -> Relations:
    """Return the relations that `pairs` names, as `choose_pairs` gives it. `flag` is the one that an error names."""
    if pairs == "copies":
        relations = by_copies(videos)
    elif pairs == "folders":
        relations = by_folders(videos)
    elif Path(pairs).suffix.lower() in annotations.SUFFIXES:
        relations = _read_vcdb(Path(pairs), videos, flag)
    else:
        relations = read_relations(Path(pairs), videos, flag)
    report_absent(relations.absent, videos)
    if not relations.groups:
        raise UserError(
            f"By {flag} {pairs}, no two videos of {videos.location} are related. Put related videos into a folder for "
            "each group, list them in a CSV file, or extract with --copies 2, which needs no labels."
        )
    return relations


def report_absent(names: Set[str], videos: Videos) -> None:
    """Warn of the listed videos that have no features, if there are any."""
    if names:
        log.warning(f"{len(names):,} listed video(s) have no features in {videos.location}, such as {min(names)}.")


def _read_vcdb(file: Path, videos: Videos, flag: str) -> Relations:
    annotation = annotations.read_annotation(file)
    if "video_pairs" not in annotation:
        raise UserError(
            f"{flag} {file} lists no pairs to train on; of the benchmarks' annotations, only VCDB's does. "
            "Give the others as --eval-pairs, or to evaluate_retrieval.py."
        )
    with annotations.explaining_layout_errors(file):
        return annotations.vcdb_relations(annotation, annotations.IdLookup(videos))
