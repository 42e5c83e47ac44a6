"""The work of embed_images, and the pictures that it can draw."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from ssl_models.core.console import quietly
from ssl_models.core.distributed import on_main
from ssl_models.core.errors import UserError
from ssl_models.core.outputs import claim_folder
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.core.settings.fields import filled
from ssl_models.core.storage import write_atomically
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import ImageBatch
from ssl_models.data.sources.locating import absolute
from ssl_models.data.sources.opening import every_image, open_source, refuse_table_settings
from ssl_models.data.sources.split_names import training_split
from ssl_models.evaluation.embedder import Embedder, Network, open_network
from ssl_models.evaluation.embedding.config import EmbeddingConfig
from ssl_models.evaluation.embedding.folder import INDEX_FILE, EmbeddingFolder, stored_job
from ssl_models.evaluation.knn import Neighbours
from ssl_models.evaluation.pictures import feature_colours, png_grid, tiles
from ssl_models.training.run_folder import default_folder

log = logging.getLogger(__name__)

_NEIGHBOURS = 8
_COLUMNS = 8


def embed_images(config: EmbeddingConfig, accelerator: Accelerator) -> Path:
    """Returns the folder."""
    folder = Path(config.output_dir).expanduser() if config.output_dir else default_folder("embeddings", config.data)
    earlier = on_main(lambda: stored_job(folder))
    network = open_network(filled(config.network, crop=earlier["crop"]) if earlier else config.network)
    source = open_source(config.data, config.source)
    refuse_table_settings(config.source, source)
    images = (
        every_image(source)
        if config.split is None
        else source.splits[training_split(source.splits, config.split, config.data)]()
    )
    embedder = Embedder(accelerator, network, config.source, config.batch_size)
    mapped_from_data = _as_mapped_from_data(network, images, config, earlier)
    embedder.use(mapped_from_data or network.for_embedding(images, config.pixels))
    identity = on_main(
        lambda: {
            "network": embedder.network.digest(),
            "names": images.names_digest(),
            "crop": embedder.network.config.crop,
            "is_mapped_from_data": mapped_from_data is not None,
        }
    )
    stored = EmbeddingFolder(folder, embedder.decoded(images), config.shard_size, identity)
    pictures = {
        "neighbours.png": (draw_neighbours, config.show_neighbours),
        "dense.png": (draw_dense, config.show_dense),
    }

    with ExitStack() as resources:

        def claim() -> None:
            resources.enter_context(claim_folder(folder, "embeddings"))

        def draw() -> None:
            for name, (picture, count) in pictures.items():
                if count:
                    write_atomically(folder / name, picture(embedder, images, stored, count))
                    log.info(f"Drew {folder / name}.")

        on_main(claim)
        index = stored.write(embedder, embedder.network.summary() | _about_source(config))
        log.info(f"The embeddings of {index['images']:,} images are in {folder}; {INDEX_FILE} lists the files.")
        on_main(draw)
    return folder


def _about_source(config: EmbeddingConfig) -> dict[str, Any]:
    """Return the settings with which the same images can be opened again."""
    names = ("split", "image_column", "name_pattern", "exclude", "tile_size")
    return {"data": absolute(config.data)} | {name: getattr(config, name) for name in names}


def _as_mapped_from_data(
    network: Network, images: Images, config: EmbeddingConfig, earlier: Mapping[str, Any] | None
) -> Network | None:
    """Return the network of a folder whose mapping of values was found from its images, so that its rows stay alike."""
    if earlier is None or not earlier["is_mapped_from_data"]:
        return None
    with quietly(), suppress(UserError):
        fitted = network.fitted_to(images, config.pixels, has_begun=True)
        is_the_same = on_main(lambda: fitted.digest(earlier["network"]) == earlier["network"])
        if is_the_same and fitted.description.preprocessing.values:
            return fitted
    return None


def draw_neighbours(embedder: Embedder, images: Images, stored: EmbeddingFolder, count: int) -> bytes:
    """A PNG with a row for each query: the query, then its nearest neighbours by cosine."""
    own, queries = _some(stored, count)
    neighbours = Neighbours(queries, _NEIGHBOURS, own)
    for indices, embeddings in stored.read():
        neighbours.add(indices, embeddings)
    shown = torch.cat([own[:, None], neighbours.indices[:, neighbours.similarities[0].isfinite()]], dim=1)
    rows = [tiles(embedder.centre.standardize.undo(embedder.centre(_read(embedder, images, row)))) for row in shown]
    return png_grid(torch.cat(rows), shown.shape[1])


def draw_dense(embedder: Embedder, images: Images, stored: EmbeddingFolder, count: int) -> bytes:
    """A PNG with each image above its feature map. Cells with like features have like colours, across images too."""
    batches = [_read(embedder, images, part) for part in _some(stored, count)[0].split(_COLUMNS)]
    with torch.no_grad():
        colours = tiles(feature_colours(torch.cat([embedder.maps(batch) for batch in batches])))
    shown = torch.cat(
        [tiles(embedder.uncropped.standardize.undo(embedder.uncropped(batch))).cpu() for batch in batches]
    )
    columns = len(batches[0])
    blank = torch.ones(-len(shown) % columns, *shown.shape[1:])
    rows = [torch.cat([x, blank]).unflatten(0, (-1, columns)) for x in (shown, colours)]
    return png_grid(torch.stack(rows, dim=1).flatten(0, 2), columns)


def _some(stored: EmbeddingFolder, count: int) -> tuple[Tensor, Tensor]:
    """The indices and embeddings of a fixed random choice."""
    chosen: list[Tensor] = []
    for shard in stored.read():
        pool = [torch.cat(pair) for pair in zip(chosen, shard, strict=True)] if chosen else list(shard)
        order = np.argsort(hash_keys(Purpose.SUBSET, pool[0].numpy()))[:count]
        chosen = [x[order] for x in pool]
    return chosen[0], chosen[1]


def _read(embedder: Embedder, images: Images, indices: Tensor) -> ImageBatch:
    batch = embedder.passes.batch(embedder.decoded(images), indices.numpy())
    if batch is None or batch.broken:
        raise UserError("Some images can no longer be read, so there is no picture. check_data says which.")
    return batch
