"""A folder of predictions, laid out as the authors' program does."""

import json
import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.predictions import upgrade_record
from ssl_models.core.outputs import claim_folder
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.workers import in_threads
from ssl_models.dense.scores.drawing import as_jpeg, legend, overlay, resized, stacked
from ssl_models.dense.scores.maps import as_colours, as_file, file_path
from ssl_models.dense.tasks import MASK_KINDS, Task
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.weights.files import ModelMetadata, digest

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORD_FILE = "predictions.json"
PICTURES, OVERLAYS, WORST = "side-by-side", "overlays", "worst"
PICTURE_SIDE = 640
_LONGEST_STEM = 251
"""Bytes. File systems allow 255, with the suffix."""


class PredictionFolder:
    """It never replaces another network's or another image's prediction. All processes create and close it."""

    def __init__(
        self, place: str | Path, network: MultiTaskNetwork, description: ModelMetadata, images: Images
    ) -> None:
        self.folder = Path(place).expanduser().absolute()
        self._names = file_names([images.name(index) for index in range(len(images))])
        with ExitStack() as self._lock:
            on_main(lambda: self._claim(network, description, images))
            self._lock = self._lock.pop_all()

    def close(self) -> None:
        self._lock.close()

    def _claim(self, network: MultiTaskNetwork, description: ModelMetadata, images: Images) -> None:
        self._lock.enter_context(claim_folder(self.folder, "predictions"))
        file = self.folder / RECORD_FILE
        earlier = self._read_record(file) if file.exists() else {"network": None, "images": {}}
        identity = digest(network.state_dict(), description, earlier["network"])
        if earlier["network"] not in (None, identity):
            raise UserError(f"{self.folder} already holds another network's predictions. Give another --output-dir.")
        sources = earlier["images"]
        checksums = with_progress(in_threads(images.checksum, range(len(images)), 8), len(images), "Images checked")
        for index, (name, checksum) in enumerate(zip(self._names, checksums, strict=True)):
            known_as, known_checksum = sources.get(name, (None, checksum))
            if known_checksum == checksum or not self._holds(name, network.spec.tasks):
                sources[name] = [images.name(index), checksum]
            elif checksum:  # An image that cannot be read replaces nothing.
                which = "as it was before it changed" if known_as == images.name(index) else f"not {images.name(index)}"
                raise UserError(
                    f"{self.folder} already holds the predictions named {name}, for {known_as}, {which}. "
                    "Give another --output-dir, or remove them."
                )
        tasks = {task.name: task.options() for task in network.spec.tasks}
        record = {"format_version": FORMAT_VERSION, "network": identity, "tasks": tasks, "images": sources}
        record["classes"] = {task.name: task.full_legend.describe() for task in network.spec.tasks if task.has_classes}
        write_atomically(file, json.dumps(record, indent=2).encode())

    def _holds(self, name: str, tasks: Sequence[Task]) -> bool:
        return any((self.folder / file_path(task, name)).exists() for task in tasks)

    def _read_record(self, file: Path) -> dict[str, Any]:
        try:
            record = json.loads(file.read_bytes())
            check_format_version(record["format_version"], FORMAT_VERSION, file)
            return upgrade_record(record, self.folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is damaged ({error!r}). Give another --output-dir.") from None

    def write(self, index: int, maps: Mapping[Task, Tensor]) -> None:
        for task, values in maps.items():
            path, content = as_file(task, values, self._names[index])
            write_atomically(self.folder / path, content)

    def draw(self, index: int, image: Image.Image, maps: Mapping[Task, Tensor]) -> None:
        """The image beside each task's map, and with each mask laid over it."""
        image, name = image.convert("RGB"), self._names[index]
        small = _at_scale(image, min(1, PICTURE_SIDE / max(image.size)))
        tiles = [pil_to_tensor(small) / 255]
        tiles += [as_colours(task, resized(x, (small.height, small.width))) for task, x in maps.items()]
        row = to_pil_image(torch.cat(tiles, 2))
        legends = [line for task, x in maps.items() for line in legend(task, [x], row.width)]
        write_atomically(self.folder / PICTURES / f"{name}.jpg", as_jpeg(stacked([row, *legends])))
        for task in (task for task in maps if task.kind in MASK_KINDS):
            picture = overlay(task, _at_scale(image, PICTURE_SIDE / max(image.size)), maps[task])
            write_atomically(self.folder / OVERLAYS / task.name / f"{name}.jpg", as_jpeg(picture))

    def keep_worst(self, task: Task, sheet: Image.Image) -> None:
        write_atomically(self.folder / WORST / f"{task.name}.jpg", as_jpeg(sheet))


def _at_scale(image: Image.Image, scale: float) -> Image.Image:
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))


def file_names(names: Sequence[str]) -> list[str]:
    """Each image's path below what all share, without its suffix unless two would then be the same."""
    paths = [re.sub(r"(?: \(([^()]*)\))?, row (\d+)$", r"/\1/\2", name).replace(":", "/") for name in names]
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    paths = ["/".join(part for part in path[shared:].split("/") if part.strip(".")) for path in paths]
    stems = [re.sub(r"(?<=[^/])\.\w+$", "", path) for path in paths]
    counts, taken = Counter(map(str.casefold, stems)), set()
    found: list[str] = []
    for stem, path in zip(stems, paths, strict=True):
        name = _shortened(stem if counts[stem.casefold()] == 1 else path)
        while name.casefold() in taken:
            name += f"-{len(found)}"
        taken.add(name.casefold())
        found.append(name)
    return found


def _shortened(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    if len(encoded := os.fsencode(name)) <= _LONGEST_STEM:
        return path
    return f"{folder}{slash}{encoded[:200].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"
