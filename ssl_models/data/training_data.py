"""The images that a run trains and evaluates on."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ssl_models.config.fields import refuse_unused
from ssl_models.config.shared import DEMO_DATA, DataConfig, MonitorConfig
from ssl_models.data.images import Images
from ssl_models.data.randomness import Purpose, permutation
from ssl_models.data.sources import Source, open_source
from ssl_models.data.splits import WHOLE, evaluation_split, training_split
from ssl_models.distributed import local_process_count
from ssl_models.errors import UserError

if TYPE_CHECKING:
    from ssl_models.data.streams import Stream

log = logging.getLogger(__name__)

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 20, 1000


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    train: Images
    """With a `stream`, only a sample of it."""
    evaluation: Images | None
    """None where there are too few images to spare any."""
    samples: int | None
    """How many images `--data` holds for training, those held out included; unknown for a stream."""
    stream: Stream | None = None

    def fingerprints(self) -> dict[str, str | None]:
        return {
            "data": self.train.fingerprint(),
            "eval_data": self.evaluation.fingerprint() if self.evaluation else None,
        }


def open_training_data(config: DataConfig, monitor: MonitorConfig) -> TrainingData:
    location = config.data or DEMO_DATA
    if location == DEMO_DATA:
        log.info("This is the built-in demo, on handwritten digits. To train on your own images, add --data FOLDER.")
    source = open_source(location, config)
    other = None if config.eval_data is None else open_source(config.eval_data, config, "--eval-data")
    refuse_table_settings(config, source, other)

    split = training_split(source.splits, config.split, location)
    train = source.splits[split]()
    if other is None or config.eval_data is None:
        name = evaluation_split(
            set(source.splits) - {split} if split and not config.eval_split else source.splits,
            config.eval_split,
            location,
        )
        evaluation = None if name is None else source.splits[name]()
        if WHOLE not in source.splits and (unused := sorted(set(source.splits) - {split, name})):
            log.info(f"Splits of {location} that are not used: {', '.join(unused)}.")
    else:
        name = evaluation_split(other.splits, config.eval_split, config.eval_data)
        evaluation = other.splits[training_split(other.splits, None, config.eval_data) if name is None else name]()

    stream = None
    if config.streaming:
        stream, train = train, train.sample(monitor.knn_bank_size)
    if evaluation is not None and not isinstance(evaluation, Images):
        evaluation = evaluation.sample(monitor.eval_samples)
    samples = None if stream else len(train)
    purpose = "others for evaluation"
    if evaluation is None:
        train, evaluation = _hold_out(train, config.holdout_share)
        purpose = "held out for evaluation"
        if stream and evaluation:
            stream.hold_out(evaluation)
    log.info(
        f"Data: {'a stream' if stream else f'{len(train):,} images'}"
        f"{f' in {len(train.classes):,} classes' if len(train.classes) > 1 else ' without labels'}"
        f" from {location}{f' ({split})' if split else ''}; "
        + (f"{len(evaluation):,} {purpose}." if evaluation else "none is held out, so evaluation uses them too.")
    )
    if config.cache_in_memory:
        train = train.in_memory(local_process_count())
        evaluation = evaluation.in_memory(local_process_count()) if evaluation else None
    return TrainingData(train=train, evaluation=evaluation, samples=samples, stream=stream)


def refuse_table_settings(config: DataConfig, source: Source, other: Source | None = None) -> None:
    if config.streaming and not source.is_table:
        raise UserError(
            f"--streaming is for Parquet, WebDataset shards and Hub ids. {config.data} is read in place; leave it out."
        )
    if not source.is_table and not (other and other.is_table):
        for name in ("image_column", "label_column"):
            refuse_unused(config, name, "a table as --data, such as Parquet or a Hub id")


def _hold_out(images: Images, share: float) -> tuple[Images, Images | None]:
    """The choice ignores the seed, so runs on the same data are scored on the same images."""
    count = min(round(len(images) * share), _MOST_HELD_OUT)
    if count < _FEWEST_HELD_OUT:
        return images, None
    order = permutation(len(images), Purpose.SUBSET)
    return images.take(np.sort(order[count:])), images.take(np.sort(order[:count]))
