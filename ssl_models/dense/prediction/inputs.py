"""The images that predict_multitask is given: one file, the demo, or any source that pretraining takes."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import DEMO_SHAPES, DataConfig
from ssl_models.data.formats.photos import ARRAY_SUFFIXES, SUFFIXES
from ssl_models.data.images import Images, plain_images
from ssl_models.data.sources.folders import FileStore, suffix
from ssl_models.data.sources.label_names import IMAGE_FOLDERS
from ssl_models.data.sources.locating import absolute
from ssl_models.data.sources.opening import Source, every_image, open_source, refuse_shaping, refuse_table_settings
from ssl_models.data.sources.split_names import training_split
from ssl_models.data.splits.patients import holds_dicom
from ssl_models.data.volumes.series import SeriesStore
from ssl_models.dense.config import PredictionConfig
from ssl_models.dense.data.demo import DemoShapes
from ssl_models.dense.tasks import Task, parse_tasks

log = logging.getLogger(__name__)


def open_input_images(config: PredictionConfig, tasks: Sequence[Task], takes_series: bool) -> Images:
    """Return the images or whole volumes of --data, without the label files of `tasks` that lie among them.

    With `takes_series`, the DICOM files of a folder are one volume.
    """
    data_config = DataConfig(
        data=config.data, image_column=config.image_column, name_pattern=config.name_pattern, exclude=config.exclude
    )
    path = Path(absolute(config.data))
    if config.data == DEMO_SHAPES:
        refuse_shaping(data_config, config.data)
        source = Source(dict(DemoShapes().splits(parse_tasks(["depth"]))))
    elif suffix(path.name) in SUFFIXES | ARRAY_SUFFIXES and path.is_file():
        refuse_shaping(data_config, config.data)
        source = Source({"": lambda: plain_images(FileStore(path.parent, [path.name]), np.arange(1))})
    else:
        source = open_source(config.data, data_config, slices_volumes=False)
    refuse_table_settings(data_config, source)

    if config.split is None:
        images = every_image(source)
    else:
        split = training_split(source.splits, config.split, config.data)
        images = source.splits[split]()
    if source.is_table:
        return images
    images = _without_labels(images, str(path), tasks)
    if takes_series and holds_dicom(images):
        series = SeriesStore(images)
        return plain_images(series, np.arange(len(series)))
    return images


def _without_labels(images: Images, root: str, tasks: Sequence[Task]) -> Images:
    """Leave out the files in folders that are named after a task, if a folder such as images/ shows that layout."""
    folders_of_files = [_folder_names(images.name(index).removeprefix(root)) for index in range(len(images))]
    has_image_folder = any(not folders.isdisjoint(IMAGE_FOLDERS) for folders in folders_of_files)
    label_folders = {task.source.casefold() for task in tasks} if has_image_folder else set()
    image_indices = np.flatnonzero([folders.isdisjoint(label_folders) for folders in folders_of_files])
    if not len(image_indices):
        raise UserError(f"{root} holds only labels. Give a folder of images as --data.")
    if len(image_indices) < len(images):
        log.info(f"{len(images) - len(image_indices):,} file(s) are labels, by their names, and are left out.")
    return images.take(image_indices)


def _folder_names(path: str) -> set[str]:
    """Return the lower-case names of the folders and archives that a file lies in."""
    *folders, _ = path.casefold().replace(":", "/").split("/")
    return set(folders)
