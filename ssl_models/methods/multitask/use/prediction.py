"""A network's predictions for a user's images, at each image's own size."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.config.fields import refuse_unused
from ssl_models.config.shared import DataConfig
from ssl_models.console import with_progress
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.decode import ARRAY_SUFFIXES, SUFFIXES, BrokenImage
from ssl_models.data.folders import FileStore, suffix
from ssl_models.data.images import Images, plain_images
from ssl_models.data.label_sources import IMAGE_FOLDERS
from ssl_models.data.levels import Decoded, array_of, decode_as, in_0_to_255
from ssl_models.data.scenes import Scene
from ssl_models.data.sources import Source, absolute, every_image, open_source, refuse_table_settings
from ssl_models.data.splits import training_split
from ssl_models.data.views import Standardize
from ssl_models.data.workers import in_threads
from ssl_models.distributed import process_count, process_index
from ssl_models.errors import UserError
from ssl_models.methods.multitask.config import DEMO_SHAPES
from ssl_models.methods.multitask.data.demo import DemoShapes
from ssl_models.methods.multitask.loading import open_network
from ssl_models.methods.multitask.scores.maps import as_map
from ssl_models.methods.multitask.tasks import Task, parse_tasks
from ssl_models.methods.multitask.use.config import PredictionConfig
from ssl_models.methods.multitask.use.prediction_folder import PICTURE_SIDE, PICTURES, PredictionFolder
from ssl_models.methods.multitask.use.stitching import stitch
from ssl_models.training.hardware import cores_per_process
from ssl_models.training.run_folder import default_folder

log = logging.getLogger(__name__)


class _Predicted(NamedTuple):
    place: int
    picture: Image.Image
    maps: dict[Task, Tensor]


def predict(config: PredictionConfig, accelerator: Accelerator) -> None:
    """All processes call it."""
    network, description, _ = open_network(config.weights)
    if unknown := set(config.tasks) - set(network.tasks):
        raise UserError(
            f"--tasks names {', '.join(sorted(unknown))}, and this network has: {', '.join(network.tasks)}."
        )
    tasks = [task for task in network.spec.tasks if task.name in (config.tasks or network.tasks)]
    place = Path(config.output_dir or default_folder("predictions", config.data)).expanduser().absolute()
    images = _open_images(config, network.spec.tasks).read_as(description.preprocessing.values)
    tile = description.settings.get("tile_size") if config.tile_size is None else config.tile_size
    if tile:
        refuse_unused(config, "canvas_size", "--tile-size 0")
    broken, side = (
        BrokenFiles(config.max_broken_share, "It is left out."),
        config.canvas_size or network.spec.canvas_size,
    )
    standardize = Standardize(description.preprocessing).to(accelerator.device)
    threads = min(cores_per_process(), 8) if config.num_workers is None else config.num_workers
    own = range(process_index(), len(images), process_count())
    network.to(accelerator.device)

    def read(index: int) -> tuple[int, Scene | tuple[Decoded, tuple[int, int]] | BrokenImage]:
        try:
            return index, Scene(images, index) if tile else images.decode(index, side, exact=True)
        except BrokenImage as error:
            return index, error

    def inputs_of(image: Decoded) -> Tensor:
        pixels = torch.from_numpy(array_of(image)).to(accelerator.device).permute(2, 0, 1)[None]
        return standardize(in_0_to_255(pixels, torch.get_default_dtype()))

    def outputs_of(inputs: Tensor) -> dict[str, Tensor]:
        with torch.no_grad(), accelerator.autocast():
            outputs = network.predict_in_frame(inputs, network.spec.frame(*inputs.shape[2:]), [x.name for x in tasks])
        return {name: x[0] for name, x in outputs.items()}

    def picture_of(image: Decoded, inputs: Tensor) -> Image.Image:
        return image if isinstance(image, Image.Image) else to_pil_image(standardize.undo(inputs)[0])

    def of_scene(index: int, scene: Scene, size: int) -> _Predicted:
        scale = min(PICTURE_SIDE / max(scene.shape), 1)
        overview = Image.new("RGB", [math.ceil(x * scale) for x in scene.shape[::-1]])

        def of_tile(top: int, left: int) -> dict[str, Tensor]:
            image = decode_as(scene.window(top, left, size), images.values, size)[0]
            small = math.ceil(image.width * scale), math.ceil(image.height * scale)
            inputs = inputs_of(image)
            overview.paste(picture_of(image, inputs).resize(small), (round(left * scale), round(top * scale)))
            return outputs_of(inputs)

        return _Predicted(index, overview, stitch(scene.shape, size, tasks, of_tile))

    def predicted() -> Iterator[_Predicted]:
        for index, found in with_progress(in_threads(read, own, threads), len(own), "Images predicted"):
            try:
                if isinstance(found, BrokenImage):
                    raise found
                if isinstance(found, Scene):
                    yield of_scene(index, found, tile or side)
                else:
                    outputs = outputs_of(inputs := inputs_of(found[0]))
                    maps = {task: as_map(task, outputs[task.name], found[1][::-1]) for task in tasks}
                    yield _Predicted(index, picture_of(found[0], inputs), maps)
            except BrokenImage as error:
                broken.note({images.name(index): str(error)})

    def write(found: _Predicted) -> None:
        folder.write(found.place, found.maps)
        if config.pictures:
            folder.draw(*found)

    with closing(PredictionFolder(place, network, description, images)) as folder:
        for _ in in_threads(write, predicted(), 0 if tile else threads):
            pass
        broken.report(len(images))
    if len(broken.known) == len(images):
        raise UserError(f"None of the images in {config.data} can be read.")
    pictures = f", and {PICTURES}/ shows them beside each image in that order" if config.pictures else ""
    names = ", ".join(task.name for task in tasks)
    log.info(f"Predicted {len(images) - len(broken.known):,} image(s). {place} holds {names}{pictures}.")


def _open_images(config: PredictionConfig, tasks: Sequence[Task]) -> Images:
    place, file = DataConfig(data=config.data, image_column=config.image_column), Path(absolute(config.data))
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
    """A training folder's labels are image files too."""
    names = [images.name(index) for index in range(len(images))]
    folders = [set(name.removeprefix(root).casefold().replace(":", "/").split("/")[:-1]) for name in names]
    is_dense = any(own & {*IMAGE_FOLDERS} for own in folders)
    sources = {task.source.casefold() for task in tasks} if is_dense else set()
    kept = np.flatnonzero([not own & sources for own in folders])
    if not len(kept):
        raise UserError(f"{root} holds only labels. Give a folder of images as --data.")
    if len(kept) < len(images):
        log.info(f"{len(images) - len(kept):,} file(s) are labels, by their folders, and are left out.")
    return images.take(kept)
