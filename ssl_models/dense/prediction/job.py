"""The work of predict_multitask: a network's predictions for a user's images, at each image's own size."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from accelerate import Accelerator
from PIL import Image
from torch import Tensor

from ssl_models.core.distributed import process_count, process_index
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.progress import with_progress
from ssl_models.core.settings.fields import refuse_unused
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.images import Images
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.pixels.levels import decode_as
from ssl_models.data.sources.scenes import Scene
from ssl_models.data.volumes.names import are_volumes
from ssl_models.data.volumes.opened import open_volume, refusing_broken
from ssl_models.data.workers import in_threads
from ssl_models.dense.config import PredictionConfig
from ssl_models.dense.network import DenseNetwork, with_known_reading
from ssl_models.dense.prediction.folder import OVERLAYS, PICTURES, PredictionFolder
from ssl_models.dense.prediction.geo_maps import PlacedOutputs
from ssl_models.dense.prediction.inputs import open_input_images
from ssl_models.dense.prediction.predictor import Prediction, Predictor
from ssl_models.dense.prediction.volumes import predict_volume
from ssl_models.dense.tasks import MASK_KINDS, Task
from ssl_models.training.machine.cores import cores_per_process
from ssl_models.training.run_folder import default_folder
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)

_MAX_DEFAULT_THREADS = 8

_Prepare = Callable[[Images, int], Callable[[], Prediction]]
"""Opens the image at an index, and returns the call that predicts it, so that only the main thread runs the network."""


def predict(config: PredictionConfig, accelerator: Accelerator, network: DenseNetwork, metadata: ModelMetadata) -> None:
    """Write the network's predictions for the images of --data into --output-dir. All processes call it."""
    tasks = _choose_tasks(config.tasks, network)
    if config.probabilities and not any(task.has_classes for task in tasks):
        raise UserError("--probabilities is for tasks with classes, and none is predicted. Leave it out.")
    output_dir = Path(config.output_dir or default_folder("predictions", config.data)).expanduser().absolute()
    trained_mapping = metadata.preprocessing.values
    knows_volumes = trained_mapping is not None and trained_mapping.is_for_volumes
    images = open_input_images(config, network.spec.tasks, takes_series=knows_volumes)
    if config.probabilities and are_volumes(images):
        raise UserError(f"--probabilities is for GeoTIFFs, and {images.name(0)} is a volume. Leave it out.")
    metadata = with_known_reading(metadata, images, config.as_photos)
    value_map = metadata.preprocessing.reading
    tile_size = metadata.settings.get("tile_size") if config.tile_size is None else config.tile_size
    if tile_size:
        refuse_unused(config, "canvas_size", "--tile-size 0")
    canvas_size = config.canvas_size or network.spec.canvas_size
    threads = min(cores_per_process(), _MAX_DEFAULT_THREADS) if config.num_workers is None else config.num_workers
    broken = BrokenFiles(config.max_broken_share, "It is left out.")
    predictor = Predictor(network, tasks, metadata, accelerator)
    prepare = partial(_prepare, predictor, value_map, canvas_size, tile_size)

    with closing(PredictionFolder(output_dir, network, metadata, images)) as folder:

        def write(indexed: tuple[int, Prediction]) -> None:
            index, prediction = indexed
            maps = prediction.maps
            if isinstance(maps, PlacedOutputs):
                try:
                    maps = folder.write_geotiffs(index, tasks, maps, config.probabilities)
                except BrokenImage as error:  # A scene's tiles are read only now.
                    broken.note({images.name(index): str(error)})
                    return
            elif config.probabilities:
                raise UserError(f"--probabilities is for GeoTIFFs, and {images.name(index)} is none. Leave it out.")
            else:
                folder.write(index, maps)
            if config.pictures:
                folder.draw(index, prediction.picture, maps)

        if are_volumes(images):
            _predict_volumes(images, tasks, prepare, folder, config.pictures)
        else:
            # A scene's maps are large, so none waits in a queue, and writing a GeoTIFF's is what runs the network.
            writing_threads = 0 if tile_size else threads
            for _ in in_threads(write, _predict_each(images, prepare, threads, broken), writing_threads):
                pass
        broken.report(len(images))

    predicted_count = len(images) - len(broken.known)
    if not predicted_count:
        raise UserError(f"None of the images in {config.data} can be read.")
    unit = "volume" if are_volumes(images) else "image"
    _log_outputs(f"{predicted_count:,} {unit}(s)", output_dir, tasks, config.pictures)


def _choose_tasks(names: Sequence[str], network: DenseNetwork) -> list[Task]:
    """Return the named tasks in the network's order, or all of them if none is named."""
    unknown = sorted(set(names) - set(network.tasks))
    if unknown:
        raise UserError(f"--tasks names {', '.join(unknown)}, and this network has: {', '.join(network.tasks)}.")
    return [task for task in network.spec.tasks if not names or task.name in names]


def _prepare(
    predictor: Predictor,
    value_map: ValueMap | None,
    canvas_size: int,
    tile_size: int | None,
    images: Images,
    index: int,
) -> Callable[[], Prediction]:
    """Open an image, and return the call that predicts it. Both may raise `BrokenImage`."""
    if tile_size:
        return partial(predictor.predict_scene, Scene(images, index), tile_size)
    content = images.read(index)
    image, stored_size = decode_as(content, value_map, canvas_size, exact=True)
    return partial(predictor.predict_image, image, stored_size, predictor.find_placement(content))


def _predict_volumes(
    volumes: Images, tasks: Sequence[Task], prepare: _Prepare, folder: PredictionFolder, draws: bool
) -> None:
    """Write the predictions for this process's share of the volumes."""

    def predict_slice(slices: Images, index: int) -> tuple[Image.Image, dict[Task, Tensor]]:
        picture, maps = prepare(slices, index)()
        assert isinstance(maps, dict)  # A slice is no GeoTIFF.
        return picture, maps

    indices = range(process_index(), len(volumes), process_count())
    for index in with_progress(indices, len(indices), "Volumes predicted"):
        name = volumes.name(index)
        with refusing_broken(name):
            predicted = predict_volume(open_volume(volumes.read(index)), name, tasks, predict_slice)
        folder.write_volumes(index, predicted.files)
        if draws:
            folder.draw(index, predicted.picture, predicted.maps)


def _predict_each(
    images: Images, prepare: _Prepare, threads: int, broken: BrokenFiles
) -> Iterator[tuple[int, Prediction]]:
    """Yield the index and prediction of each readable image of this process's share. Threads read ahead."""

    def read(index: int) -> Callable[[], Prediction] | BrokenImage:
        try:
            return prepare(images, index)
        except BrokenImage as error:
            return error

    indices = range(process_index(), len(images), process_count())
    pending_calls = with_progress(in_threads(read, indices, threads), len(indices), "Images predicted")
    for pending, index in zip(pending_calls, indices, strict=True):
        try:
            if isinstance(pending, BrokenImage):
                raise pending
            yield index, pending()  # A scene may prove broken only at one of its tiles.
        except BrokenImage as error:
            broken.note({images.name(index): str(error)})


def _log_outputs(amount: str, output_dir: Path, tasks: Sequence[Task], has_pictures: bool) -> None:
    names = ", ".join(task.name for task in tasks)
    log.info(f"Predicted {amount}. {output_dir} holds {names}.")
    if not has_pictures:
        return
    sentence = f"{PICTURES}/ shows them beside each image in that order"
    if any(task.kind in MASK_KINDS for task in tasks):
        sentence += f", and {OVERLAYS}/ lays the masks over it"
    log.info(f"{sentence}.")
