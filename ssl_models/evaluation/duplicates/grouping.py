"""Groups of images that are copies of one. Their embeddings say which to look at, and their pixels decide."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssl_models.core.console import with_progress
from ssl_models.core.errors import UserError
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Rows, checksum
from ssl_models.evaluation.duplicates.embedded_images import EmbeddedImages
from ssl_models.evaluation.duplicates.groups import (
    MOST_GROUPS_SHOWN,
    MOST_ITEMS_SHOWN,
    Duplicates,
    Group,
    as_groups,
    group_heading,
    joined,
    members,
)
from ssl_models.evaluation.duplicates.image_copies import LONGEST_COMPARED, is_copy, read_picture
from ssl_models.evaluation.embedding.folder import INDEX_FILE, read_embeddings
from ssl_models.evaluation.page import Html, figure, page_names, row

_USUAL_THRESHOLD = 0.6
_FEW = 1000
"""So many images are all looked at. That also finds thumbnails, whose embeddings are unlike their originals'."""
_SAMPLED = 256
_NEARLY_EQUAL = 0.9
_DOUBT = 10
_WIDEST = 512
_BLOCK = 2048
_THUMBNAIL_SIDE = 32
_LEAST_CORRELATION = 0.9
_MOST_TRIED = 4
"""An image is compared in full with the originals of so many others, whose thumbnails are most like its own."""


class _Glance(NamedTuple):
    """What is known of an image after one quick reading."""

    name: str
    pixels: int
    byte_size: int
    checksum: str
    thumbnail: Tensor
    """Greys less their mean, as a unit vector."""

    def worth(self) -> tuple[int, bool, int, int, str]:
        """Sorts the one to keep first: the most pixels, a real file before a link, the most bytes, a short name."""
        return -self.pixels, os.path.islink(self.name), -self.byte_size, len(self.name), self.name


def open_embeddings(folder: Path) -> tuple[list[str], Tensor, EmbeddedImages]:
    if not (folder / INDEX_FILE).is_file():
        raise UserError(f"The embeddings in {folder} are not finished. Run their embed_images.py command again.")
    names, embeddings = read_embeddings(folder)
    return names, embeddings, EmbeddedImages(folder, names)


def find_image_duplicates(
    names: Sequence[str], embeddings: Tensor, images: EmbeddedImages, threshold: float | None, device: torch.device
) -> Duplicates:
    """Look at the images that a chain of cosines of `threshold` or more links, and group those that are copies."""
    if threshold is None and len(names) <= _FEW:
        alike = [np.arange(len(names))]
    else:
        alike = members(link_similar(comparable(embeddings).to(device), threshold or _USUAL_THRESHOLD))
    lists = []
    unread: list[str] = []
    for indices in with_progress(alike, sum(map(len, alike)), "Similar images looked at", len):
        glances = []
        for name in _each_file_once([names[index] for index in indices.tolist()]):
            try:
                glances.append(_glance(name, images.read(name)))
            except BrokenImage:
                unread.append(name)
        lists += _originals_with_copies(sorted(glances, key=_Glance.worth), images)
    if unread and not lists:
        raise UserError(
            f"None of the {len(unread):,} images that may be copies, such as {unread[0]}, can be read, and only their "
            "pixels can tell. If they have moved, run embed_images.py again with their new place as --data."
        )
    return Duplicates(as_groups(lists), unread)


def comparable(embeddings: Tensor) -> Tensor:
    """Unit rows without what all share, of at most 512 values.

    The mean of a few images is trusted less, and the many copies of one image count as one.
    """
    rows = F.normalize(embeddings.float())
    sample = rows[:: len(rows) // _SAMPLED + 1]
    weights = 1 / (sample @ sample.T > _NEARLY_EQUAL).sum(1).clamp(min=1)
    rows -= weights @ sample / (weights.sum() + _DOUBT)
    if rows.shape[1] > _WIDEST:
        rows = rows @ torch.linalg.qr(torch.randn(rows.shape[1], _WIDEST, generator=torch.Generator().manual_seed(0))).Q
    return F.normalize(rows)


def link_similar(rows: Tensor, least: float) -> Rows:
    """Each row's label. A chain of cosines of `least` or more leads from any row to any other of the same label."""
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


def _each_file_once(names: Sequence[str]) -> list[str]:
    """A list may name a file twice, or through a linked folder. To delete that "copy" would delete the file."""
    by_entry: dict[str, str] = {}
    for name in names:
        folder, last_part = os.path.split(name)
        by_entry.setdefault(os.path.join(os.path.realpath(folder), last_part), name)
    return list(by_entry.values())


def _glance(name: str, content: bytes) -> _Glance:
    picture = read_picture(content, 8 * _THUMBNAIL_SIDE)
    small = picture.preview().convert("F").resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    greys = torch.from_numpy(np.array(small)).flatten()
    width, height = picture.size
    return _Glance(name, width * height, len(content), checksum(content), F.normalize(greys - greys.mean(), dim=0))


def _originals_with_copies(glances: Sequence[_Glance], images: EmbeddedImages) -> list[list[str]]:
    """Return a list for each original, which it begins. `glances` has the worthiest first.

    A copy is compared with its original itself, since a chain of copies could lead to another picture.
    """
    picture_of = lru_cache(8)(lambda at: read_picture(images.read(glances[at].name), LONGEST_COMPARED))

    def agree(copy: int, original: int) -> bool:
        with suppress(BrokenImage):
            return is_copy(picture_of(copy), picture_of(original))
        return False

    original_of: list[int] = []
    by_checksum: dict[str, int] = {}
    lists: dict[int, list[str]] = {}
    for at, neighbours in enumerate(_earlier_neighbours(glances)):
        glance = glances[at]
        if glance.checksum not in by_checksum:
            candidates = dict.fromkeys(original_of[neighbour] for neighbour in neighbours)
            by_checksum[glance.checksum] = next((original for original in candidates if agree(at, original)), at)
        original_of.append(by_checksum[glance.checksum])
        lists.setdefault(original_of[at], []).append(glance.name)
    return list(lists.values())


def _earlier_neighbours(glances: Sequence[_Glance]) -> Iterator[list[int]]:
    """For each image, the few before it whose thumbnails are most like its own."""
    if not glances:
        return
    thumbnails = torch.stack([glance.thumbnail for glance in glances])
    for start in range(0, len(glances), _SAMPLED):
        stop = start + _SAMPLED
        correlations = (thumbnails[start:stop] @ thumbnails[:stop].T).tril(start - 1)
        best = correlations.topk(min(_MOST_TRIED, correlations.shape[1]))
        for values, places in zip(best.values, best.indices, strict=True):
            yield places[values > _LEAST_CORRELATION].tolist()


def show_image_groups(groups: Sequence[Group], images: EmbeddedImages) -> Iterator[Html]:
    shown = groups[:MOST_GROUPS_SHOWN]
    names = [name for group in shown for name in group.items]
    titles = dict(zip(names, page_names(names), strict=True))
    for number, group in enumerate(shown, 1):
        yield group_heading(number, group._replace(keep=titles[group.keep]))
        yield row(figure([_preview(name, images)], titles[name]) for name in group.items[:MOST_ITEMS_SHOWN])


def _preview(name: str, images: EmbeddedImages) -> Image.Image | None:
    with suppress(BrokenImage):
        return read_picture(images.read(name), 320).preview()
    return None
