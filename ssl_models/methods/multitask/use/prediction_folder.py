"""A folder of predictions, laid out as the authors' program does."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from ssl_models.data.images import Images
from ssl_models.distributed import on_main
from ssl_models.errors import UserError
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.methods.multitask.scores.maps import as_colours, as_file
from ssl_models.methods.multitask.tasks import Task
from ssl_models.storage import write_atomically
from ssl_models.weights.files import Description, digest

FORMAT_VERSION = 1
RECORD_FILE = "predictions.json"
PICTURES = "side-by-side"
_PICTURE_SIDE = 640


class PredictionFolder:
    """It never writes among labels, or among another network's predictions. All processes create it together."""

    def __init__(self, place: str | Path, network: MultiTaskNetwork, description: Description, images: Images) -> None:
        self.folder = Path(place).expanduser().absolute()
        self._names = file_names([images.name(index) for index in range(len(images))])
        on_main(lambda: self._claim(network, description))

    def _claim(self, network: MultiTaskNetwork, description: Description) -> None:
        identity, file = digest(network.state_dict(), description), self.folder / RECORD_FILE
        try:
            if json.loads(file.read_bytes())["network"] == identity:
                return
        except (OSError, ValueError, KeyError, TypeError):
            pass
        if taken := [name for name in (*network.tasks, PICTURES, RECORD_FILE) if (self.folder / name).exists()]:
            raise UserError(
                f"{self.folder} already holds {', '.join(taken)}, which this network did not write. "
                "Give another --output-dir."
            )
        tasks = {task.name: task.options() for task in network.spec.tasks}
        record = {"format_version": FORMAT_VERSION, "network": identity, "tasks": tasks}
        write_atomically(file, json.dumps(record, indent=2).encode())

    def write(self, index: int, maps: Mapping[Task, Tensor]) -> None:
        for task, values in maps.items():
            path, content = as_file(task, values, self._names[index])
            write_atomically(self.folder / path, content)

    def draw(self, index: int, image: Image.Image, maps: Mapping[Task, Tensor]) -> None:
        """The image, and then each task's map."""
        scale = min(1, _PICTURE_SIDE / max(image.size))
        size = max(1, round(image.height * scale)), max(1, round(image.width * scale))
        tiles = [pil_to_tensor(image.resize(size[::-1])) / 255]
        tiles += [as_colours(task, F.interpolate(x[None], size, mode="nearest-exact")[0]) for task, x in maps.items()]
        content = io.BytesIO()
        to_pil_image(torch.cat(tiles, 2)).save(content, "JPEG", quality=92, subsampling=0)
        write_atomically(self.folder / PICTURES / f"{self._names[index]}.jpg", content.getvalue())


def file_names(names: Sequence[str]) -> list[str]:
    """Each image's path below what all share, without its suffix unless two would then be the same."""
    paths = [re.sub(r"(?: \(([^()]*)\))?, row (\d+)$", r"/\1/\2", name).replace(":", "/") for name in names]
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    paths = ["/".join(part for part in path[shared:].split("/") if part.strip(".")) for path in paths]
    stems = [re.sub(r"(?<=[^/])\.\w+$", "", path) for path in paths]
    counts, taken = Counter(map(str.casefold, stems)), set()
    found: list[str] = []
    for stem, path in zip(stems, paths, strict=True):
        name = stem if counts[stem.casefold()] == 1 else path
        while name.casefold() in taken:
            name += f"-{len(found)}"
        taken.add(name.casefold())
        found.append(name)
    return found
