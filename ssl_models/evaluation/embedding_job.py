"""The work of embed_images."""

import logging
from contextlib import ExitStack
from pathlib import Path

from accelerate import Accelerator

from ssl_models.data.sources import absolute, every_image, open_source
from ssl_models.data.splits import training_split
from ssl_models.data.training_data import refuse_table_settings
from ssl_models.distributed import on_main
from ssl_models.evaluation.config import EmbeddingConfig
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.embedding_pictures import draw_dense, draw_neighbours
from ssl_models.evaluation.embeddings import INDEX_FILE, EmbeddingFolder
from ssl_models.evaluation.network import open_network
from ssl_models.storage import write_atomically
from ssl_models.training.run_folder import default_folder, lock_folder

log = logging.getLogger(__name__)


def embed_images(config: EmbeddingConfig, accelerator: Accelerator) -> Path:
    """Returns the folder."""
    network, source = open_network(config.network), open_source(config.data, config.source)
    refuse_table_settings(config.source, source)
    images = (
        every_image(source)
        if config.split is None
        else source.splits[training_split(source.splits, config.split, config.data)]()
    )
    folder = Path(config.output_dir).expanduser() if config.output_dir else default_folder("embeddings", config.data)
    identity = on_main(
        lambda: {"network": network.digest(), "data": images.fingerprint(), "names": images.names_digest()}
    )
    stored = EmbeddingFolder(folder, images, config.shard_size, identity)
    embedder = Embedder(accelerator, network, config.source, config.batch_size)
    pictures = {
        "neighbours.png": (draw_neighbours, config.show_neighbours),
        "dense.png": (draw_dense, config.show_dense),
    }

    with ExitStack() as resources:

        def claim() -> None:
            resources.enter_context(lock_folder(folder))

        def draw() -> None:
            for name, (picture, count) in pictures.items():
                if count:
                    write_atomically(folder / name, picture(embedder, images, stored, count))
                    log.info(f"Drew {folder / name}.")

        on_main(claim)
        index = stored.write(embedder, {**network.summary(), "data": absolute(config.data)})
        log.info(f"The embeddings of {index['images']:,} images are in {folder}; {INDEX_FILE} lists the files.")
        on_main(draw)
    return folder
