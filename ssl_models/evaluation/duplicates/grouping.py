"""Groups of images that are copies of one original.

The embeddings say which images to look at, their thumbnails say which pairs to compare, and their pixels decide.
"""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssl_models.core.errors import UserError
from ssl_models.core.progress import with_progress
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.stores import checksum
from ssl_models.evaluation.duplicates.embedded_images import EmbeddedImages
from ssl_models.evaluation.duplicates.groups import Duplicates, as_groups
from ssl_models.evaluation.duplicates.image_copies import LONGEST_COMPARED, Picture, is_copy, read_picture
from ssl_models.evaluation.duplicates.proposals import similar_sets
from ssl_models.evaluation.embedding.folder import read_embeddings
from ssl_models.evaluation.embedding.shards import INDEX_FILE

_THUMBNAIL_SIDE = 32
_DECODED_SIDE = 8 * _THUMBNAIL_SIDE
_THUMBNAILS_AT_ONCE = 256
_LEAST_CORRELATION = 0.9
_MOST_TRIED = 4
"""An image is compared in full with the originals of so many others, whose thumbnails are most like its own."""
_PICTURES_IN_MEMORY = 8


class _ImageSummary(NamedTuple):
    """What is known of an image after one quick reading."""

    name: str
    pixel_count: int
    byte_count: int
    checksum: str
    thumbnail: Tensor
    """The grey levels less their mean, as a flat unit vector."""

    def keep_order(self) -> tuple[int, bool, int, int, str]:
        """Sort the file to keep first: the most pixels, a real file before a link, the most bytes, a short name."""
        return -self.pixel_count, os.path.islink(self.name), -self.byte_count, len(self.name), self.name


def open_embeddings(folder: Path) -> tuple[list[str], Tensor, EmbeddedImages]:
    """Return the names, the (N, D) embeddings and the images of a finished folder of embed_images.py."""
    if not (folder / INDEX_FILE).is_file():
        raise UserError(f"The embeddings in {folder} are not finished. Run their embed_images.py command again.")
    names, embeddings = read_embeddings(folder)
    return names, embeddings, EmbeddedImages(folder, names)


def find_image_duplicates(
    names: Sequence[str], embeddings: Tensor, images: EmbeddedImages, threshold: float | None, device: torch.device
) -> Duplicates:
    """Look at the images that a chain of cosines of `threshold` or more links, and group those that are copies."""
    candidate_sets = similar_sets(embeddings, threshold, device)
    candidate_count = sum(map(len, candidate_sets))
    name_lists = []
    unread: list[str] = []
    for indices in with_progress(candidate_sets, candidate_count, "Similar images looked at", len):
        summaries = []
        for name in _each_file_once([names[index] for index in indices.tolist()]):
            try:
                summaries.append(_summarize(name, images.read(name)))
            except BrokenImage:
                unread.append(name)
        summaries.sort(key=_ImageSummary.keep_order)
        name_lists += _originals_with_copies(summaries, images)
    if unread and not name_lists:
        raise UserError(
            f"None of the {len(unread):,} images that may be copies, such as {unread[0]}, can be read, and only their "
            "pixels can tell. If they have moved, run embed_images.py again with their new place as --data."
        )
    return Duplicates(as_groups(name_lists), unread)


def _each_file_once(names: Sequence[str]) -> list[str]:
    """Return one name for each file.

    A list may name a file twice, or through a linked folder. To delete that "copy" would delete the file.
    """
    name_by_real_path: dict[str, str] = {}
    for name in names:
        folder, file_name = os.path.split(name)
        name_by_real_path.setdefault(os.path.join(os.path.realpath(folder), file_name), name)
    return list(name_by_real_path.values())


def _summarize(name: str, content: bytes) -> _ImageSummary:
    picture = read_picture(content, _DECODED_SIDE)
    small = picture.preview().convert("F").resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    greys = torch.from_numpy(np.array(small)).flatten()
    width, height = picture.size
    return _ImageSummary(
        name=name,
        pixel_count=width * height,
        byte_count=len(content),
        checksum=checksum(content),
        thumbnail=F.normalize(greys - greys.mean(), dim=0),
    )


def _originals_with_copies(summaries: Sequence[_ImageSummary], images: EmbeddedImages) -> list[list[str]]:
    """Return for each original a list of its name and then its copies' names. `summaries` are in `keep_order`.

    A copy is compared with its original itself, since a chain of copies could lead to another picture.
    """

    @lru_cache(_PICTURES_IN_MEMORY)
    def picture_of(index: int) -> Picture:
        return read_picture(images.read(summaries[index].name), LONGEST_COMPARED)

    def find_original(index: int, candidates: Sequence[int]) -> int:
        """Return the first candidate of which this image is a copy, or else the image itself."""
        for candidate in dict.fromkeys(candidates):
            try:
                if is_copy(picture_of(index), picture_of(candidate)):
                    return candidate
            except BrokenImage:
                continue
        return index

    original_of: list[int] = []
    original_by_checksum: dict[str, int] = {}
    names_by_original: dict[int, list[str]] = {}
    for index, neighbours in enumerate(_earlier_neighbours(summaries)):
        summary = summaries[index]
        if summary.checksum not in original_by_checksum:
            candidates = [original_of[neighbour] for neighbour in neighbours]
            original_by_checksum[summary.checksum] = find_original(index, candidates)
        original = original_by_checksum[summary.checksum]
        original_of.append(original)
        names_by_original.setdefault(original, []).append(summary.name)
    return list(names_by_original.values())


def _earlier_neighbours(summaries: Sequence[_ImageSummary]) -> Iterator[list[int]]:
    """Yield for each image the indices of the few before it whose thumbnails are most like its own."""
    if not summaries:
        return
    thumbnails = torch.stack([summary.thumbnail for summary in summaries])
    for start in range(0, len(summaries), _THUMBNAILS_AT_ONCE):
        stop = start + _THUMBNAILS_AT_ONCE
        # Row i is image start + i, so this diagonal zeroes the image itself and all later ones.
        correlations = (thumbnails[start:stop] @ thumbnails[:stop].T).tril(start - 1)
        best = correlations.topk(min(_MOST_TRIED, correlations.shape[1]))
        for values, indices in zip(best.values, best.indices, strict=True):
            yield indices[values > _LEAST_CORRELATION].tolist()
