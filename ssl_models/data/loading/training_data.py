"""The images that a run trains and evaluates on."""

from __future__ import annotations

import logging
from collections.abc import Generator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
import torch

from ssl_models.core.distributed import local_process_count
from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import ValueMap
from ssl_models.core.randomness import Purpose, permutation
from ssl_models.core.settings.data import DEMO_DATA, DataConfig, SourceConfig
from ssl_models.core.settings.pretraining import MonitorConfig, PretrainingDataConfig
from ssl_models.data.images import UNLABELLED, Images
from ssl_models.data.loading.batches import BatchPacker
from ssl_models.data.loading.device_jpeg import JpegReader
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.readers import BatchReader, StreamReader
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.pixels.levels import gives_levels
from ssl_models.data.sources.locating import short_name
from ssl_models.data.sources.opening import open_splits
from ssl_models.data.splits.division import Division, divide
from ssl_models.data.splits.fingerprints import fingerprint
from ssl_models.data.splits.holdout import FOR_PRETRAINING, HoldOut, choose_groups, choose_identities
from ssl_models.data.splits.identities import IdentityPairs, PairRule, has_company, require_identities

if TYPE_CHECKING:
    from ssl_models.data.sources.streams import Stream

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Images)

_USUAL_IMAGE_SIZE = 224


class RunData(Protocol):
    """What a run asks of its data. `TrainingData` says what each means."""

    kind: ClassVar[str]

    @property
    def train(self) -> Sized: ...
    @property
    def samples(self) -> int | None: ...
    @property
    def epoch_samples(self) -> int | None: ...
    @property
    def unit(self) -> str: ...
    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]: ...
    def summary(self, config: SourceConfig) -> dict[str, Any]: ...
    def fingerprints(self) -> dict[str, str | None]: ...


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    kind: ClassVar[str] = "images"

    train: Images
    """With a `stream`, only a sample of it."""
    evaluation: Images | None
    """None where there are too few images to spare any."""
    samples: int | None
    """How many images `--data` holds for training, those held out included; unknown for a stream."""
    canvas_size: int
    stream: Stream | None = None
    pairs: IdentityPairs | None = None
    """Set where a sample is two images of one identity."""
    decodes_on_device: bool = False
    division: Division[Any] | None = None
    """How `train` and `evaluation` were chosen, with their images as they were before any were cached."""

    @property
    def epoch_samples(self) -> int | None:
        """None for a stream."""
        return None if self.stream else len(self.train if self.pairs is None else self.pairs)

    @property
    def unit(self) -> str:
        return "images" if self.pairs is None else "pairs"

    def read_as(self, values: ValueMap | None) -> Self:
        if gives_levels(values) and self.decodes_on_device:
            raise UserError("--decode-on-device takes only 8-bit photos as they are. Leave it out.")
        return replace(
            self, train=self.train.read_as(values), evaluation=self.evaluation and self.evaluation.read_as(values)
        )

    def power_of_two(self, share: float, least: int, most: int) -> int:
        """The largest within a `share` of the training images and the two limits. A stream counts as endless."""
        fitting = most if self.stream else 1 << max(int(len(self.train) * share).bit_length() - 1, 0)
        return min(max(fitting, least), most)

    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]:
        """This process's micro-batches. Accelerate does not prepare the loader, as it would reshuffle a resumed run."""
        if self.stream is not None:
            packer = BatchPacker(self.canvas_size, self.train.values)
            rows = StreamReader(self.stream, packer, order.micro_batch_size, order.seed, order.steps.start)
            return load_batches(rows, None, min(workers, self.stream.shards_per_process(order.processes)), device)
        order = replace(order, pairs=self.pairs)
        spare_pairs = None if self.pairs is None else self.pairs.draw(order.seed, epoch=0)
        if self.decodes_on_device:
            jpegs = JpegReader(self.train, self.canvas_size, spare_pairs)
            return load_batches(jpegs, order, workers, device, jpegs.complete)
        return load_batches(BatchReader(self.train, self.canvas_size, True, spare_pairs), order, workers, device)

    def summary(self, config: SourceConfig) -> dict[str, Any]:
        """For a model card. A folder is known only by the end of its path."""
        return {
            "name": short_name(config.data or DEMO_DATA),
            "images": None if self.stream else len(self.train),
            "classes" if self.pairs is None else "identities": len(self.train.classes) or None,
            "evaluated_on": short_name(config.eval_data)
            if config.eval_data
            else "other images of it"
            if self.evaluation
            else "the same images, without labels",
        }

    def fingerprints(self) -> dict[str, str | None]:
        chosen = self.division or self
        stored = self.division.earlier_fingerprints if self.division else {}
        parts = {"data": chosen.train, "eval_data": chosen.evaluation}
        return {
            name: None if images is None else self._fingerprint(images.read_as(self.train.values), stored.get(name))
            for name, images in parts.items()
        }

    def _fingerprint(self, images: Any, stored: str | None) -> str:
        return fingerprint(images, stored)


def open_training_data(
    config: PretrainingDataConfig,
    monitor: MonitorConfig,
    pair_rule: PairRule | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> TrainingData:
    """With a `pair_rule` the labels are identities, and those held out are whole ones.

    `earlier` is the identity of the run that is continued, whose division of the images is kept.
    """
    location = config.data or DEMO_DATA
    if location == DEMO_DATA:
        log.info("This is the built-in demo, on handwritten digits. To train on your own images, add --data FOLDER.")
    if pair_rule and config.streaming:
        raise UserError(f"--pairs {pair_rule} needs all images of an identity at hand. Leave out --streaming.")
    split, train, evaluation = open_splits(config)

    stream = None
    if config.streaming:
        stream, train = train, train.sample(monitor.knn_bank_size)
    if evaluation is not None and not isinstance(evaluation, Images):
        evaluation = evaluation.sample(monitor.eval_samples)
    if pair_rule:
        require_identities(train, f"--data {location}")
        if evaluation is not None:
            require_identities(
                evaluation, f"--eval-data {config.eval_data}" if config.eval_data else "The evaluation split"
            )

    def hold_out(images: Images) -> HoldOut:
        if pair_rule:
            return choose_identities(images, config.holdout_share)
        return choose_groups(images, config.holdout_share, FOR_PRETRAINING)

    def learned(images: Images) -> Images:
        """Identities are trained on. Classes only reach the k-NN score, through its bank."""
        return images if pair_rule else knn_bank(images, monitor.knn_bank_size)

    holds_out = evaluation is None
    division = divide(train, evaluation, hold_out, earlier, learned)
    if pair_rule and holds_out and division.evaluation is not None:
        division = replace(division, train=_own_classes(division.train), evaluation=_own_classes(division.evaluation))
    train, evaluation = division.train, division.evaluation
    if stream and holds_out and evaluation:
        stream.hold_out(evaluation)
    kinds = "identities" if pair_rule else "classes"
    labels = f"in {len(train.classes):,} {kinds}" if len(train.classes) > 1 else "without labels"
    division.tell(f"{'a stream' if stream else f'{len(train):,} images'} {labels}", location, split)
    pairs = IdentityPairs(train.labels, pair_rule) if pair_rule else None
    if pairs is not None:
        alone = np.count_nonzero(~has_company(train.labels))
        log.info(f"An epoch has {len(pairs):,} pairs.{f' {alone:,} image(s) have no partner.' if alone else ''}")
    train, evaluation = cached_if_wanted(config, train, evaluation)
    return TrainingData(
        train=train,
        evaluation=evaluation,
        samples=None if stream else division.samples,
        division=division,
        canvas_size=config.canvas_for(_USUAL_IMAGE_SIZE),
        stream=stream,
        pairs=pairs,
        decodes_on_device=config.decode_on_device,
    )


def _own_classes(images: Images) -> Images:
    return images.only(np.arange(len(images)))


def fixed_subset(images: S, most: int) -> S:
    """In a fixed random order, so that its first few images are not all of one class."""
    return images.take(permutation(len(images), Purpose.SUBSET)[:most])


def knn_bank(train: Images, most: int) -> Images:
    """Return the labelled training images with which a run's k-NN score compares the others."""
    return fixed_subset(train.take(np.flatnonzero(train.labels != UNLABELLED)), most)


def cached_if_wanted(config: DataConfig, train: S, evaluation: S | None) -> tuple[S, S | None]:
    if not config.cache_in_memory:
        return train, evaluation
    return train.in_memory(local_process_count()), evaluation.in_memory(local_process_count()) if evaluation else None
