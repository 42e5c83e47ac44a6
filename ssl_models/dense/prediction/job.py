"""A network's predictions for a user's images, at each image's own size."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.core.console import with_progress
from ssl_models.core.distributed import process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DEMO_SHAPES, DataConfig
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.data.formats.photos import ARRAY_SUFFIXES, SUFFIXES, BrokenImage
from ssl_models.data.images import Images, plain_images
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.pixels.levels import Decoded, array_of, decode_as, in_0_to_255
from ssl_models.data.sources.folders import FileStore, suffix
from ssl_models.data.sources.label_names import IMAGE_FOLDERS
from ssl_models.data.sources.locating import absolute
from ssl_models.data.sources.opening import Source, every_image, open_source, refuse_shaping, refuse_table_settings
from ssl_models.data.sources.scenes import Scene
from ssl_models.data.sources.split_names import training_split
from ssl_models.data.views.random_views import Standardize
from ssl_models.data.workers import in_threads
from ssl_models.dense.config import PredictionConfig
from ssl_models.dense.data.demo import DemoShapes
from ssl_models.dense.prediction.folder import OVERLAYS, PICTURE_SIDE, PICTURES, PredictionFolder
from ssl_models.dense.prediction.stitching import stitch
from ssl_models.dense.scores.maps import as_map
from ssl_models.dense.tasks import MASK_KINDS, Task, parse_tasks
from ssl_models.methods.multitask.loading import open_multitask_network, tile_scale
from ssl_models.methods.multitask.model import MultiTaskNetwork
from ssl_models.training.hardware import cores_per_process
from ssl_models.training.run_folder import default_folder
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)


class _Predicted(NamedTuple):
    place: int
    picture: Image.Image
    maps: dict[Task, Tensor]


class _Predictor:
    """From a decoded image, or a scene and its tiles, to each task's map at the file's own size."""

    def __init__(
        self, network: MultiTaskNetwork, tasks: Sequence[Task], description: ModelMetadata, accelerator: Accelerator
    ) -> None:
        self._network, self._tasks, self._accelerator = network.to(accelerator.device), tasks, accelerator
        self._standardize = Standardize(description.preprocessing).to(accelerator.device)
        self._values = description.preprocessing.reading
        self._tile_scale = tile_scale(network.spec, description)

    def _run(self, image: Decoded) -> tuple[Image.Image, dict[str, Tensor]]:
        """A picture of the image, and the raw outputs."""
        pixels = torch.from_numpy(array_of(image)).to(self._accelerator.device).permute(2, 0, 1)[None]
        inputs = self._standardize(in_0_to_255(pixels, torch.get_default_dtype()))
        frame, names = self._network.spec.frame(*inputs.shape[2:]), [task.name for task in self._tasks]
        with torch.no_grad(), self._accelerator.autocast():
            outputs = self._network.predict_in_frame(inputs, frame, names)
        picture = image if isinstance(image, Image.Image) else to_pil_image(self._standardize.undo(inputs)[0])
        return picture, {name: x[0] for name, x in outputs.items()}

    def of_image(self, image: Decoded, size: tuple[int, int]) -> tuple[Image.Image, dict[Task, Tensor]]:
        """`size` is the file's width and height."""
        picture, outputs = self._run(image)
        return picture, {task: as_map(task, outputs[task.name], size[::-1]) for task in self._tasks}

    def of_scene(self, scene: Scene, tile: int) -> tuple[Image.Image, dict[Task, Tensor]]:
        scale = min(PICTURE_SIDE / max(scene.shape), 1)
        overview = Image.new("RGB", [math.ceil(x * scale) for x in scene.shape[::-1]])

        def of_tile(top: int, left: int) -> dict[str, Tensor]:
            longest = round(tile * self._tile_scale)
            image, (width, height) = decode_as(scene.window(top, left, tile), self._values, longest, exact=True)
            picture, outputs = self._run(image)
            small = math.ceil(width * scale), math.ceil(height * scale)
            overview.paste(picture.resize(small), (round(left * scale), round(top * scale)))
            if picture.size == (width, height):
                return outputs
            return {
                name: F.interpolate(x[None].float(), (height, width), mode="bilinear")[0] for name, x in outputs.items()
            }

        return overview, stitch(scene.shape, tile, self._tasks, of_tile)


def predict(config: PredictionConfig, accelerator: Accelerator) -> None:
    """All processes call it."""
    network, description, _ = open_multitask_network(config.weights)
    if unknown := set(config.tasks) - set(network.tasks):
        raise UserError(
            f"--tasks names {', '.join(sorted(unknown))}, and this network has: {', '.join(network.tasks)}."
        )
    tasks = [task for task in network.spec.tasks if task.name in (config.tasks or network.tasks)]
    place = Path(config.output_dir or default_folder("predictions", config.data)).expanduser().absolute()
    images = _open_images(config, network.spec.tasks).read_as(description.preprocessing.reading)
    tile = description.settings.get("tile_size") if config.tile_size is None else config.tile_size
    if tile:
        refuse_unused(config, "canvas_size", "--tile-size 0")
    broken = BrokenFiles(config.max_broken_share, "It is left out.")
    threads = min(cores_per_process(), 8) if config.num_workers is None else config.num_workers
    predictor = _Predictor(network, tasks, description, accelerator)
    found = _predictions(predictor, images, config.canvas_size or network.spec.canvas_size, tile, threads, broken)

    def write(found: _Predicted) -> None:
        folder.write(found.place, found.maps)
        if config.pictures:
            folder.draw(*found)

    with closing(PredictionFolder(place, network, description, images)) as folder:
        for _ in in_threads(write, found, 0 if tile else threads):
            pass
        broken.report(len(images))
    if len(broken.known) == len(images):
        raise UserError(f"None of the images in {config.data} can be read.")
    names = ", ".join(task.name for task in tasks)
    log.info(f"Predicted {len(images) - len(broken.known):,} image(s). {place} holds {names}.")
    if config.pictures:
        overlays = f", and {OVERLAYS}/ lays the masks over it" * any(task.kind in MASK_KINDS for task in tasks)
        log.info(f"{PICTURES}/ shows them beside each image in that order{overlays}.")


def _predictions(
    predictor: _Predictor, images: Images, side: int, tile: int | None, threads: int, broken: BrokenFiles
) -> Iterator[_Predicted]:
    """Of this process's share."""

    def read(index: int) -> tuple[int, Scene | tuple[Decoded, tuple[int, int]] | BrokenImage]:
        try:
            return index, Scene(images, index) if tile else images.decode(index, side, exact=True)
        except BrokenImage as error:
            return index, error

    own = range(process_index(), len(images), process_count())
    for index, found in with_progress(in_threads(read, own, threads), len(own), "Images predicted"):
        try:
            if isinstance(found, BrokenImage):
                raise found
            made = predictor.of_scene(found, tile or side) if isinstance(found, Scene) else predictor.of_image(*found)
            yield _Predicted(index, *made)
        except BrokenImage as error:
            broken.note({images.name(index): str(error)})


def _open_images(config: PredictionConfig, tasks: Sequence[Task]) -> Images:
    place, file = (
        DataConfig(
            data=config.data, image_column=config.image_column, name_pattern=config.name_pattern, exclude=config.exclude
        ),
        Path(absolute(config.data)),
    )
    if config.data == DEMO_SHAPES or (suffix(file.name) in SUFFIXES | ARRAY_SUFFIXES and file.is_file()):
        refuse_shaping(place, config.data)
    if config.data == DEMO_SHAPES:
        source = Source(dict(DemoShapes().splits(parse_tasks(["depth"]))))
    elif suffix(file.name) in SUFFIXES | ARRAY_SUFFIXES and file.is_file():
        source = Source({"": lambda: plain_images(FileStore(file.parent, [file.name]), np.arange(1))})
    else:
        source = open_source(config.data, place)
    refuse_table_settings(place, source)
    if config.split is None:
        images = every_image(source)
    else:
        images = source.splits[training_split(source.splits, config.split, config.data)]()
    return images if source.is_table else _without_labels(images, str(file), tasks)


def _without_labels(images: Images, root: str, tasks: Sequence[Task]) -> Images:
    """A folder that is named after a task holds its labels."""
    names = [images.name(index) for index in range(len(images))]
    folders = [set(name.removeprefix(root).casefold().replace(":", "/").split("/")[:-1]) for name in names]
    is_dense = any(own & {*IMAGE_FOLDERS} for own in folders)
    sources = {task.source.casefold() for task in tasks} if is_dense else set()
    kept = np.flatnonzero([not own & sources for own in folders])
    if not len(kept):
        raise UserError(f"{root} holds only labels. Give a folder of images as --data.")
    if len(kept) < len(images):
        log.info(f"{len(images) - len(kept):,} file(s) are labels, by their names, and are left out.")
    return images.take(kept)
