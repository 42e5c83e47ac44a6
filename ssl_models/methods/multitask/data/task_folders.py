"""A folder of images beside a folder for each task. Splits may lie above those folders or inside them."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from ssl_models.data.decode import SUFFIXES
from ssl_models.data.listing import Listing, suffix
from ssl_models.data.splits import WHOLE, is_split_layout
from ssl_models.errors import UserError, did_you_mean
from ssl_models.methods.multitask.data.dense_images import MISSING, DenseImages, LabelFiles, plain_images
from ssl_models.methods.multitask.tasks import Task

log = logging.getLogger(__name__)

IMAGE_FOLDERS = ("images", "image", "jpegimages", "imgs", "img", "rgb", "photos")
_LABEL_SUFFIXES = SUFFIXES | {"npy"}


class TaskFolders:
    """A file is known by its path without its suffix, and without the folder that says what it is."""

    def __init__(self, listing: Listing, image_folder: str | None) -> None:
        self._listing, paths = listing, listing.paths
        usable = [row for row, path in enumerate(paths) if suffix(path) in _LABEL_SUFFIXES]
        folders = {row: paths[row].casefold().split("/")[:-1] for row in usable}
        # An archive's paths begin with its own place, which may hold any name.
        shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071
        wanted = IMAGE_FOLDERS if image_folder is None else (image_folder.casefold(),)
        found = {
            (depth, wanted.index(name))
            for parts in set(map(tuple, folders.values()))
            for depth, name in enumerate(parts[shared:], shared)
            if name in wanted
        }
        if not found:
            raise UserError(
                f"{listing.location} needs a folder named {wanted[0]}, beside a folder of labels for each task. "
                "--image-column takes another name."
            )
        depth, choice = min(found)
        self._images, self._shared, self._depth = wanted[choice], shared, depth
        self._rows: dict[str, list[int]] = defaultdict(list)
        for row, parts in folders.items():
            if len(parts) > depth:
                self._rows[parts[depth]].append(row)

    @property
    def sources(self) -> list[str]:
        return sorted(set(self._rows) - {self._images})

    def splits(self, tasks: Sequence[Task]) -> dict[str, partial[DenseImages]]:
        paths = self._listing.paths
        rows = sorted((row for row in self._rows[self._images] if suffix(paths[row]) != "npy"), key=paths.__getitem__)
        keys = [self._key(row) for row in rows]
        labels = {task: self._match(task, keys) for task in tasks}
        by_folder: dict[str, list[int]] = defaultdict(list)
        for index, key in enumerate(keys):
            by_folder[key.partition("/")[0] if "/" in key else WHOLE].append(index)
        if not is_split_layout(by_folder):
            by_folder[WHOLE] = list(range(len(rows)))
        elif loose := by_folder.pop(WHOLE, None):
            log.warning(f"{len(loose):,} image(s) lie beside the splits' folders, and are left out.")

        def select(name: str) -> DenseImages:
            store, chosen = self._listing.store, by_folder[name]
            maps = {task: LabelFiles.at(store, found[chosen]) for task, found in labels.items()}
            title = f"{self._listing.location} ({name})" if name else str(self._listing.location)
            return DenseImages.of(plain_images(store, np.array(rows, np.int64)[chosen]), maps, title)

        return {name: partial(select, name) for name in by_folder}

    def _key(self, row: int) -> str:
        parts = self._listing.paths[row].casefold().rpartition(".")[0].split("/")
        return "/".join(parts[self._shared : self._depth] + parts[self._depth + 1 :])

    def _match(self, task: Task, keys: Sequence[str]) -> np.ndarray:
        """Each image's row of labels, or MISSING. a_mask.png and a_TASK.png count as a.png."""
        source, store = task.source.casefold(), self._listing.store
        if source not in self.sources:
            raise UserError(
                f"{self._listing.location} has no folder {task.source} for the task {task.name}."
                f"{did_you_mean(source, self.sources)} It has: {', '.join(self.sources[:20]) or 'only images'}."
            )
        images: dict[str, list[int]] = defaultdict(list)
        for index, key in enumerate(keys):
            images[key].append(index)
        endings = (source, source.removesuffix("s"), task.name.casefold(), "mask", "label", "seg", "gt")
        ending = re.compile(f"[_.-]({'|'.join(map(re.escape, endings))})$")
        found, strays = np.full(len(keys), MISSING), []
        for row in self._rows[source]:
            key = self._key(row)
            owners = images.get(key) or images.get(ending.sub("", key)) or []
            if len(owners) > 1:
                raise UserError(f"Several images are named like {store.name(row)}. Keep one, or rename the others.")
            if not owners:
                strays.append(row)
            elif found[owners[0]] != MISSING:
                raise UserError(f"{store.name(found[owners[0]])} and {store.name(row)} label one image. Keep one.")
            else:
                found[owners[0]] = row
        if strays:
            problem = (
                f"{len(strays):,} label(s) of {task.name} are named like no image, such as {store.name(strays[0])}"
            )
            if (found == MISSING).all():
                raise UserError(f"All {problem}. The label of images/a.jpg is {task.source}/a.png or a.npy.")
            log.warning(f"{problem}. They are left out.")
        return found
