"""The work of embed_images.py, from its settings to a finished folder of embeddings."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ssl_models.core.console import quietly
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import claim_folder
from ssl_models.core.settings.fields import filled
from ssl_models.core.settings.pixels import PixelsConfig
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.pixels.pixel_samples import has_more_than_photos, sample_values
from ssl_models.data.pixels.value_survey import shared_true_colour
from ssl_models.data.sources.locating import absolute
from ssl_models.data.sources.opening import every_image, open_source, refuse_table_settings
from ssl_models.data.sources.split_names import training_split
from ssl_models.evaluation.backbone import BackboneWithPreprocessing, open_backbone_with_preprocessing
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.embedding.config import EmbeddingConfig, EveryImageConfig
from ssl_models.evaluation.embedding.drawing import draw_dense, draw_neighbours
from ssl_models.evaluation.embedding.folder import EmbeddingFolder, stored_job
from ssl_models.evaluation.embedding.shards import INDEX_FILE
from ssl_models.training.run_folder import default_folder

log = logging.getLogger(__name__)


def embed_images(config: EmbeddingConfig, accelerator: Accelerator) -> Path:
    """Embed the images that have no embedding yet or have changed, and return the folder. All processes call this."""
    path = Path(config.output_dir).expanduser() if config.output_dir else default_folder("embeddings", config.data)
    earlier_job = on_main(lambda: stored_job(path))
    network_config = filled(config.network, crop=earlier_job["crop"]) if earlier_job else config.network
    network = open_backbone_with_preprocessing(network_config)
    images = open_every_image(config)

    embedder = Embedder(accelerator, network, config.source, config.batch_size)
    mapped_from_data = _with_earlier_value_mapping(network, images, config, earlier_job)
    network = mapped_from_data or _with_fixed_mapping(network, images, config.pixels, earlier_job)
    embedder.use(network)
    identity = on_main(lambda: job_identity(network, images, is_mapped_from_data=mapped_from_data is not None))
    folder = EmbeddingFolder(path, images, network.preprocessing.reading, config.shard_size, identity)

    with ExitStack() as resources:

        def claim() -> None:
            resources.enter_context(claim_folder(path, "embeddings"))

        on_main(claim)
        index = folder.write(embedder, network.summary() | _source_settings(config))
        log.info(f"The embeddings of {index['images']:,} images are in {path}; {INDEX_FILE} lists the files.")
        on_main(lambda: _draw_pictures(config, embedder, images, folder))
    return path


def open_every_image(config: EveryImageConfig) -> Images:
    """Return the images of --split, or else those of all splits."""
    source = open_source(config.data, config.source)
    refuse_table_settings(config.source, source)
    if config.split is None:
        return every_image(source)
    open_split = source.splits[training_split(source.splits, config.split, config.data)]
    return open_split()


def _with_earlier_value_mapping(
    network: BackboneWithPreprocessing, images: Images, config: EmbeddingConfig, earlier_job: Mapping[str, Any] | None
) -> BackboneWithPreprocessing | None:
    """Return the network of an earlier job that found its mapping of pixel values from the images, or else None.

    New rows in that job's folder must be made with the same mapping, or they would not be comparable with the old ones.
    """
    if earlier_job is None or not earlier_job["is_mapped_from_data"]:
        return None
    earlier_digest = earlier_job["network"]
    pixels = replace(config.pixels, scales_by_modality=False)
    with quietly(), suppress(UserError):
        fitted = network.fitted_to(images, pixels, has_begun=True, stored_digest=earlier_digest)
        is_same_network = on_main(lambda: fitted.digest(earlier_digest) == earlier_digest)
        if is_same_network and fitted.preprocessing.values:
            return fitted
    return None


def _with_fixed_mapping(
    network: BackboneWithPreprocessing, images: Images, pixels: PixelsConfig, earlier_job: Mapping[str, Any] | None
) -> BackboneWithPreprocessing:
    """Return the network as the flags make it. RGB weights get the true colours of files with many bands.

    A folder whose rows were made from all bands goes on in that way.
    """
    preprocessing = network.preprocessing
    may_choose = not (pixels.maps_values or pixels.as_photos or preprocessing.values or preprocessing.as_photos)
    bands = tuple(on_main(lambda: _true_colour_among_many(images))) if may_choose else ()
    if bands:
        with quietly():
            coloured = network.for_embedding(images, replace(pixels, true_colour=bands))
        if earlier_job is None or on_main(lambda: coloured.digest() == earlier_job["network"]):
            log.info(
                f"Bands {bands[0]}, {bands[1]} and {bands[2]} are embedded as red, green and blue. --bands overrides."
            )
            return coloured
    return network.for_embedding(images, pixels)


def _true_colour_among_many(images: Images) -> tuple[int, ...]:
    samples = sample_values(images) if has_more_than_photos(images) else []
    have_many_bands = all(sample.raster.bands > 3 and not sample.raster.is_picture for sample in samples)
    return shared_true_colour(samples) if have_many_bands else ()


def job_identity(network: BackboneWithPreprocessing, images: Images, is_mapped_from_data: bool) -> dict[str, Any]:
    """Return what each shard stores, so that a later job can tell whether it continues this one."""
    return {
        "network": network.digest(),
        "names": images.names_digest(),
        "crop": network.config.crop,
        "is_mapped_from_data": is_mapped_from_data,
    }


def _source_settings(config: EmbeddingConfig) -> dict[str, Any]:
    """Return the settings with which the same images can be opened again."""
    names = ("split", "image_column", "name_pattern", "exclude", "tile_size")
    return {"data": absolute(config.data)} | {name: getattr(config, name) for name in names}


def _draw_pictures(config: EmbeddingConfig, embedder: Embedder, images: Images, folder: EmbeddingFolder) -> None:
    """Write the pictures that --show-neighbours and --show-dense ask for."""
    pictures = [
        ("neighbours.png", draw_neighbours, config.show_neighbours),
        ("dense.png", draw_dense, config.show_dense),
    ]
    for name, draw, count in pictures:
        if count:
            file = folder.path / name
            write_atomically(file, draw(embedder, images, folder, count))
            log.info(f"Drew {file}.")
