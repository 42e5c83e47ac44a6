"""Groups of near-duplicate images, from a folder of their embeddings."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ssl_models.console import with_progress
from ssl_models.data.decode import BrokenImage, open_image
from ssl_models.data.folders import read_file
from ssl_models.data.images import Rows
from ssl_models.data.levels import decode_as
from ssl_models.errors import UserError
from ssl_models.evaluation.embeddings import INDEX_FILE, read_embeddings
from ssl_models.evaluation.page import Html, element, figure, row

log = logging.getLogger(__name__)

MOST_GROUPS_SHOWN, MOST_ITEMS_SHOWN = 200, 12
_SAMPLED, _NEIGHBOUR, _LEAST_RANGE = 256, 5, (0.8, 0.97)
_WIDEST, _BLOCK, _DOUBT = 512, 2048, 10


class Group(NamedTuple):
    items: list[str]
    """The one to keep comes first."""
    keep: str


def joined(labels: Rows, first: Rows, second: Rows) -> Rows:
    """Each item's group, once those of each pair of `first` and `second` are one."""
    graph = coo_array((np.ones(len(first), bool), (labels[first], labels[second])), shape=(len(labels),) * 2)
    return connected_components(graph, directed=False)[1][labels].astype(np.int64)


def members(labels: Rows) -> list[Rows]:
    """Of each group that has several."""
    order = np.argsort(labels, kind="stable")
    return [own for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(own) > 1]


def largest_first(groups: Sequence[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: (-len(group.items), group.keep))


def comparable(embeddings: Tensor) -> Tensor:
    """Unit rows without what all share, of at most 512 values. The mean of a few images is trusted less."""
    rows = F.normalize(embeddings.float())
    rows -= rows.sum(0) / (len(rows) + _DOUBT)
    if rows.shape[1] > _WIDEST:
        rows = rows @ torch.linalg.qr(torch.randn(rows.shape[1], _WIDEST, generator=torch.Generator().manual_seed(0))).Q
    return F.normalize(rows)


def usual_threshold(rows: Tensor) -> float:
    """Halfway from 1 to what merely similar images reach: nine in ten have their fifth neighbour below that."""
    sample = rows[:: len(rows) // _SAMPLED + 1]
    similar = (sample @ rows.T).topk(min(_NEIGHBOUR + 1, len(rows))).values[:, -1].quantile(0.9)
    return round(float(((1 + similar) / 2).clamp(*_LEAST_RANGE)), 2)


def link_similar(rows: Tensor, least: float) -> Rows:
    """Each row's group, in which a chain of cosines of `least` or more leads from any member to any other."""
    labels, starts = np.arange(len(rows)), range(0, len(rows), _BLOCK)
    pairs = [(first, second) for first in starts for second in starts if second >= first]
    for first, second in with_progress(pairs, len(pairs), "Blocks of images compared"):
        cosines = rows[first : first + _BLOCK] @ rows[second : second + _BLOCK].T
        if len(near := (cosines.amax(1) >= least - 1e-6).nonzero()[:, 0]):
            ours, theirs = (cosines[near] >= least - 1e-6).nonzero().T
            ours, theirs = near[ours].cpu().numpy() + first, theirs.cpu().numpy() + second
            if (is_new := labels[ours] != labels[theirs]).any():
                labels = joined(labels, ours[is_new], theirs[is_new])
    return labels


def find_image_duplicates(folder: Path, least: float | None, device: torch.device) -> tuple[list[Group], int, float]:
    """With the number of images, and the threshold."""
    if not (folder / INDEX_FILE).is_file():
        raise UserError(f"The embeddings in {folder} are not finished. Run their embed_images.py command again.")
    names, embeddings = read_embeddings(folder)
    rows, groups = comparable(embeddings).to(device), []
    least = least or usual_threshold(rows)
    for own in members(link_similar(rows, least)):
        items = sorted((names[index] for index in own), key=lambda name: (*(-x for x in _size(name)), len(name), name))
        groups.append(Group(items, items[0]))
    return largest_first(groups), len(names), least


def _size(name: str) -> tuple[int, int]:
    """In pixels and in bytes. Zero for what is not a file, such as a table's row."""
    with suppress(Exception):  # Pillow raises many types.
        return int(np.prod(open_image(read_file(name)).size)), os.path.getsize(name)
    return 0, 0


def _picture(name: str) -> Image.Image | None:
    with suppress(BrokenImage):
        image = decode_as(read_file(name), None, 320)[0]
        return image if isinstance(image, Image.Image) else None
    return None


def group_heading(number: int, group: Group) -> Html:
    hidden = f" The first {MOST_ITEMS_SHOWN} are shown." * (len(group.items) > MOST_ITEMS_SHOWN)
    return Html(
        element("h2", f"Group {number}: {len(group.items):,} files") + element("p", f"Keep {group.keep}.{hidden}")
    )


def show_image_groups(groups: Sequence[Group]) -> Iterator[Html]:
    for number, group in enumerate(groups[:MOST_GROUPS_SHOWN], 1):
        yield group_heading(number, group)
        yield row(figure([_picture(name)], name) for name in group.items[:MOST_ITEMS_SHOWN])
