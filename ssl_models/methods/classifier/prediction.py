"""The work of predict_classes.py.

The logits are kept in a folder of embeddings, which resumes and notices changed files. The table is written from those.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from accelerate import Accelerator

from ssl_models.core.distributed import on_main
from ssl_models.core.outputs import claim_folder
from ssl_models.core.settings.fields import filled
from ssl_models.data.formats.spreadsheets import as_csv
from ssl_models.data.images import Images
from ssl_models.evaluation.backbone import open_backbone_with_preprocessing
from ssl_models.evaluation.embedder import Embedder
from ssl_models.evaluation.embedding.folder import EmbeddingFolder
from ssl_models.evaluation.embedding.job import job_identity, open_every_image
from ssl_models.evaluation.network_config import NetworkConfig
from ssl_models.methods.classifier.prediction_config import PredictionConfig
from ssl_models.methods.classifier.prediction_folder import (
    COLUMNS,
    LOGITS_FOLDER,
    PREDICTIONS_FILE,
    PROBABILITY_PREFIX,
    UNREADABLE_FILE,
    PredictionFolder,
)
from ssl_models.nn.classifier import decide, probabilities_of
from ssl_models.training.run_folder import default_folder
from ssl_models.weights.classifiers import Classes, read_head
from ssl_models.weights.start import read_described

log = logging.getLogger(__name__)

_SHARD_SIZE = 10_000


def predict_classes(config: PredictionConfig, accelerator: Accelerator) -> Path:
    """Classify the images that have no logits yet or have changed, and return the folder. All processes call this."""
    _, tensors, metadata = read_described(config.weights)
    head = read_head(config.weights, tensors, metadata)
    del tensors
    config = filled(config, tile_size=metadata.tile_size)
    images = open_every_image(config)

    network = open_backbone_with_preprocessing(NetworkConfig(weights=config.weights))
    network = replace(network.for_embedding(images, config.pixels), projector=head)
    # Images are shrunk as they were for the classifier's scores, unless they are now cut in another way.
    canvas_size = metadata.settings.get("canvas_size") if config.tile_size == metadata.tile_size else None
    embedder = Embedder(accelerator, network, replace(config.source, canvas_size=canvas_size), config.batch_size)
    embedder.use(network)

    path = Path(config.output_dir).expanduser() if config.output_dir else default_folder("classes", config.data)
    identity = on_main(lambda: job_identity(network, images, is_mapped_from_data=False))
    folder = PredictionFolder(path, identity["network"], head.classes)
    logits = EmbeddingFolder(path / LOGITS_FOLDER, images, network.preprocessing.reading, _SHARD_SIZE, identity)
    with ExitStack() as resources:

        def claim() -> None:
            resources.enter_context(claim_folder(path, "predicted classes"))
            folder.open()

        on_main(claim)
        index = logits.write(embedder, network.summary())
        rows = _rows(logits, images, head.classes, config.probabilities)
        on_main(lambda: folder.write(as_csv(rows), index["unreadable"]))

    log.info(f"The classes of {index['images']:,} images are in {path / PREDICTIONS_FILE}.")
    if index["unreadable"]:
        log.warning(f"{len(index['unreadable']):,} file(s) could not be read. {path / UNREADABLE_FILE} lists them.")
    return path


def _rows(logits: EmbeddingFolder, images: Images, classes: Classes, with_probabilities: bool) -> Iterator[list[str]]:
    """Yield the header of predictions.csv, and then each readable image's cells."""
    shown_classes = classes.names if with_probabilities else ()
    yield [*COLUMNS, *(PROBABILITY_PREFIX + name for name in shown_classes)]
    for indices, shard in logits.read():
        predicted, confidences = decide(shard, classes.is_multi_label)
        shown = probabilities_of(shard, classes.is_multi_label)[:, : len(shown_classes)]
        for row, index in enumerate(indices.tolist()):
            numbers = [float(confidences[row]), *shown[row].tolist()]
            yield [images.name(index), classes.joined(predicted[row]), *(f"{number:.4f}" for number in numbers)]
