"""A folder of predictions, laid out as the authors' program does."""

import json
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

from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.migrations.predictions import upgrade_record
from ssl_models.core.outputs import claim_folder
from ssl_models.core.progress import with_progress
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.volumes.names import SERIES_ENDING
from ssl_models.data.workers import in_threads
from ssl_models.dense.network import DenseNetwork
from ssl_models.dense.prediction.geo_maps import PlacedOutputs, geotiff_path, write_geotiffs
from ssl_models.dense.prediction.volumes import volume_path
from ssl_models.dense.scores.drawing import as_jpeg, legend_rows, overlay, resize_nearest, stack_vertically
from ssl_models.dense.scores.maps import as_colours, as_file, file_path
from ssl_models.dense.tasks import MASK_KINDS, Task
from ssl_models.weights.files import ModelMetadata, digest

FORMAT_VERSION = 2
RECORD_FILE = "predictions.json"
PICTURES = "side-by-side"
OVERLAYS = "overlays"
WORST = "worst"
PICTURE_SIDE = 640
"""The longer side of an image in the pictures, in pixels."""

_CHECKSUM_THREADS = 8
_MAX_STEM_BYTES = 251
"""File systems allow 255, with the suffix."""
_SHORTENED_STEM_BYTES = 200
_TABLE_ROW = re.compile(r"(?: \(([^()]*)\))?, row (\d+)$")
"""The end of the name of an image in a table, such as " (train), row 7"."""
_FILE_SUFFIX = re.compile(r"(?<=[^/])(\.nii)?\.\w+$", re.IGNORECASE)
_PATHS = (file_path, geotiff_path, volume_path)
"""Where the prediction for a photo, a GeoTIFF and a volume lies."""


class PredictionFolder:
    """Writes one network's predictions for `images`, and never replaces another network's or another image's.

    All processes create it, and close it to release the folder's lock.
    """

    def __init__(self, location: str | Path, network: DenseNetwork, metadata: ModelMetadata, images: Images) -> None:
        self.folder = Path(location).expanduser().absolute()
        self._names = file_names([images.name(index) for index in range(len(images))])
        # A refusal releases the lock at once. Otherwise it is held until `close`.
        with ExitStack() as self._lock:
            on_main(lambda: self._claim(network, metadata, images))
            self._lock = self._lock.pop_all()

    def close(self) -> None:
        """Release the folder's lock."""
        self._lock.close()

    def write(self, index: int, maps: Mapping[Task, Tensor]) -> None:
        """Store each task's map for the image with that index."""
        for task, values in maps.items():
            path, content = as_file(task, values, self._names[index])
            write_atomically(self.folder / path, content)

    def write_geotiffs(
        self, index: int, tasks: Sequence[Task], placed: PlacedOutputs, has_probabilities: bool
    ) -> dict[Task, Tensor]:
        """Store each task's GeoTIFF for the image with that index, and return small maps for `draw`."""
        return write_geotiffs(self.folder, self._names[index], tasks, placed, has_probabilities, PICTURE_SIDE)

    def write_volumes(self, index: int, files: Mapping[Task, bytes]) -> None:
        """Store each task's NIfTI file for the volume with that index."""
        for task, content in files.items():
            write_atomically(self.folder / volume_path(task, self._names[index]), content)

    def draw(self, index: int, image: Image.Image, maps: Mapping[Task, Tensor]) -> None:
        """Store a picture of the image beside each task's map, and one with each mask laid over it."""
        image = image.convert("RGB")
        file_name = f"{self._names[index]}.jpg"
        scale = PICTURE_SIDE / max(image.size)
        side_by_side = _side_by_side(_scaled(image, min(1, scale)), maps)
        write_atomically(self.folder / PICTURES / file_name, as_jpeg(side_by_side))
        for task, values in maps.items():
            if task.kind in MASK_KINDS:
                picture = overlay(task, _scaled(image, scale), values)
                write_atomically(self.folder / OVERLAYS / task.name / file_name, as_jpeg(picture))

    def write_worst(self, task: Task, sheet: Image.Image) -> None:
        """Store the picture of a task's worst images."""
        write_atomically(self.folder / WORST / f"{task.name}.jpg", as_jpeg(sheet))

    def _claim(self, network: DenseNetwork, metadata: ModelMetadata, images: Images) -> None:
        """Lock the folder, check what it already holds, and write its record."""
        self._lock.enter_context(claim_folder(self.folder, "predictions"))
        earlier = self._read_record()
        network_digest = digest(network.state_dict(), metadata, earlier["network"])
        if earlier["network"] not in (None, network_digest):
            raise UserError(f"{self.folder} already holds another network's predictions. Give another --output-dir.")
        tasks = network.spec.tasks
        record = {
            "format_version": FORMAT_VERSION,
            "network": network_digest,
            "tasks": {task.name: task.options() for task in tasks},
            "images": self._add_sources(earlier["images"], images, tasks),
            "classes": {task.name: task.full_legend.describe() for task in tasks if task.has_classes},
        }
        write_atomically(self.folder / RECORD_FILE, json.dumps(record, indent=2).encode())

    def _add_sources(self, earlier: Mapping[str, Any], images: Images, tasks: Sequence[Task]) -> dict[str, Any]:
        """Return the name and checksum of the image behind each prediction, and refuse to replace another image's."""
        sources = dict(earlier)
        checksums = in_threads(images.checksum, range(len(images)), _CHECKSUM_THREADS)
        checksums = with_progress(checksums, len(images), "Images checked")
        for index, (name, checksum) in enumerate(zip(self._names, checksums, strict=True)):
            image_name = images.name(index)
            earlier_name, earlier_checksum = sources.get(name, (None, checksum))
            if earlier_checksum == checksum or not self._has_predictions(name, tasks):
                sources[name] = [image_name, checksum]
            elif checksum:  # An image that cannot be read replaces nothing.
                difference = "as it was before it changed" if earlier_name == image_name else f"not {image_name}"
                raise UserError(
                    f"{self.folder} already holds the predictions named {name}, for {earlier_name}, {difference}. "
                    "Give another --output-dir, or remove them."
                )
        return sources

    def _has_predictions(self, name: str, tasks: Sequence[Task]) -> bool:
        return any((self.folder / path(task, name)).exists() for task in tasks for path in _PATHS)

    def _read_record(self) -> dict[str, Any]:
        """Return the folder's record in the present format, or an empty one."""
        file = self.folder / RECORD_FILE
        if not file.exists():
            return {"network": None, "images": {}}
        try:
            record = json.loads(file.read_bytes())
            check_format_version(record["format_version"], FORMAT_VERSION, file)
            return upgrade_record(record, self.folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file} is damaged ({error!r}). Give another --output-dir.") from None


def file_names(image_names: Sequence[str]) -> list[str]:
    """Return a name for each image's predictions, all distinct even where a file system ignores case.

    It is the image's path below the folder that all share, without its suffix unless two would then be the same.
    """
    paths = _relative_paths([name.removesuffix(SERIES_ENDING) for name in image_names])
    stems = [
        path if name.endswith(SERIES_ENDING) else _FILE_SUFFIX.sub("", path)
        for name, path in zip(image_names, paths, strict=True)
    ]
    stem_counts = Counter(map(str.casefold, stems))
    used_names = set()
    names = []
    for index, (stem, path) in enumerate(zip(stems, paths, strict=True)):
        is_unique = stem_counts[stem.casefold()] == 1
        name = _shortened(stem if is_unique else path)
        while name.casefold() in used_names:
            name += f"-{index}"
        used_names.add(name.casefold())
        names.append(name)
    return names


def _relative_paths(image_names: Sequence[str]) -> list[str]:
    """Return paths below the folder that all share. Archives and the splits of a table count as folders."""
    paths = [_TABLE_ROW.sub(r"/\1/\2", name).replace(":", "/") for name in image_names]
    shared_length = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    # Without parts such as "..", no path leads out of the folder of predictions.
    return ["/".join(part for part in path[shared_length:].split("/") if part.strip(".")) for path in paths]


def _shortened(path: str) -> str:
    """Cut a last part that is too long for a file system, and keep it distinct by a checksum."""
    folder, slash, name = path.rpartition("/")
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_STEM_BYTES:
        return path
    beginning = encoded[:_SHORTENED_STEM_BYTES].decode(errors="ignore")
    return f"{folder}{slash}{beginning}-{zlib.crc32(encoded):08x}"


def _side_by_side(image: Image.Image, maps: Mapping[Task, Tensor]) -> Image.Image:
    """Draw the image beside each task's map, above their legends."""
    panels = [pil_to_tensor(image) / 255]
    for task, values in maps.items():
        panels.append(as_colours(task, resize_nearest(values, (image.height, image.width))))
    row = to_pil_image(torch.cat(panels, 2))
    legends = [line for task, values in maps.items() for line in legend_rows(task, [values], row.width)]
    return stack_vertically([row, *legends])


def _scaled(image: Image.Image, scale: float) -> Image.Image:
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
