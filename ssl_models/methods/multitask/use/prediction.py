"""A network's predictions for a user's images, at each image's own size."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ssl_models.config.shared import DataConfig
from ssl_models.console import with_progress
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.decode import SUFFIXES, BrokenImage, decode
from ssl_models.data.folders import FileStore, suffix
from ssl_models.data.images import Images, plain_images
from ssl_models.data.label_sources import IMAGE_FOLDERS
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
from ssl_models.methods.multitask.use.prediction_folder import PICTURES, PredictionFolder
from ssl_models.training.hardware import cores_per_process
from ssl_models.training.run_folder import default_folder

log = logging.getLogger(__name__)


class _Decoded(NamedTuple):
    place: int
    image: Image.Image
    """Shrunk for the network."""
    size: tuple[int, int]
    """The height and width that it had."""


def predict(config: PredictionConfig, accelerator: Accelerator) -> None:
    """All processes call it."""
    network, description, _ = open_network(config.weights)
    if unknown := set(config.tasks) - set(network.tasks):
        raise UserError(
            f"--tasks names {', '.join(sorted(unknown))}, and this network has: {', '.join(network.tasks)}."
        )
    tasks = [task for task in network.spec.tasks if task.name in (config.tasks or network.tasks)]
    place = Path(config.output_dir or default_folder("predictions", config.data)).expanduser().absolute()
    images = _open_images(config, network.spec.tasks)
    broken, side = (
        BrokenFiles(config.max_broken_share, "It is left out."),
        config.canvas_size or network.spec.canvas_size,
    )
    standardize = Standardize(description.preprocessing).to(accelerator.device)
    threads = min(cores_per_process(), 8) if config.num_workers is None else config.num_workers
    own = range(process_index(), len(images), process_count())
    network.to(accelerator.device)

    def read(index: int) -> _Decoded | None:
        try:
            image, (width, height) = decode(images.read(index), side, exact=True)
        except BrokenImage as error:
            broken.note({images.name(index): str(error)})
            return None
        return _Decoded(index, image, (height, width))

    def predicted() -> Iterator[tuple[_Decoded, dict[Task, Tensor]]]:
        for one in filter(None, with_progress(in_threads(read, own, threads), len(own), "Images predicted")):
            inputs = standardize(pil_to_tensor(one.image)[None].to(accelerator.device))
            with torch.no_grad(), accelerator.autocast():
                frame = network.spec.frame(one.image.height, one.image.width)
                outputs = network.predict_in_frame(inputs, frame, [task.name for task in tasks])
            yield one, {task: as_map(task, outputs[task.name][0], one.size) for task in tasks}

    def write(found: tuple[_Decoded, dict[Task, Tensor]]) -> None:
        one, maps = found
        folder.write(one.place, maps)
        if config.pictures:
            folder.draw(one.place, one.image, maps)

    with closing(PredictionFolder(place, network, description, images)) as folder:
        for _ in in_threads(write, predicted(), threads):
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
    elif suffix(file.name) in SUFFIXES and file.is_file():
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
