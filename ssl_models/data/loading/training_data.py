"""The images that a run trains and evaluates on: opening and dividing them, and their batches."""

from __future__ import annotations

import logging
from collections.abc import Generator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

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
from ssl_models.data.sources.opening import open_train_and_evaluation, open_training_stream
from ssl_models.data.splits.division import Division, divide
from ssl_models.data.splits.fingerprints import fingerprint
from ssl_models.data.splits.holdout import FOR_PRETRAINING, HoldOut, choose_groups, choose_identities
from ssl_models.data.splits.identities import IdentityPairs, PairRule, has_company, require_identities

if TYPE_CHECKING:
    from ssl_models.data.sources.streams import Stream

log = logging.getLogger(__name__)

ImagesT = TypeVar("ImagesT", bound=Images)

_DEFAULT_IMAGE_SIZE = 224


class RunData(Protocol):
    """What a run asks of its data, be they images or videos."""

    kind: ClassVar[str]
    """What the files are, such as "images", for messages."""

    @property
    def train(self) -> Sized:
        """The files to train on."""

    @property
    def samples(self) -> int | None:
        """How many files there are for training, those held out included. None if that is unknown."""

    @property
    def epoch_samples(self) -> int | None:
        """How many samples an epoch has. None for data without epochs."""

    @property
    def unit(self) -> str:
        """What a sample is, such as "pairs", for messages."""

    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]:
        """Yield this process's micro-batches on `device`."""

    def summary(self, config: SourceConfig) -> dict[str, Any]:
        """Return what a model card says about the data."""

    def fingerprints(self) -> dict[str, str | None]:
        """Return the fingerprints that a resumed run compares, by the name of their setting."""


@dataclass(frozen=True, kw_only=True)
class DividedData:
    """Images that are opened and divided, before it is known how to decode them. `TrainingData` explains the fields."""

    train: Images
    evaluation: Images | None
    division: Division[Images]
    stream: Stream | None
    pairs: IdentityPairs | None


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The `RunData` of a run on images."""

    kind: ClassVar[str] = "images"

    train: Images
    """The images to train on. With a `stream`, only a sample of it."""
    evaluation: Images | None
    """The images to score on. None where there are too few images to spare any."""
    samples: int | None
    """How many images `--data` holds for training, those held out included; unknown for a stream."""
    value_map: ValueMap | None
    """How stored values become channels: the `reading` of the run's preprocessing. None reads 8-bit photos."""
    canvas_size: int
    """Images with a longer side are shrunk as they are decoded."""
    stream: Stream | None = None
    pairs: IdentityPairs | None = None
    """Set where a sample is two images of one identity."""
    decodes_on_device: bool = False
    division: Division[Any] | None = None
    """How `train` and `evaluation` were chosen, with their images as they were before any were cached."""

    def __post_init__(self) -> None:
        if gives_levels(self.value_map) and self.decodes_on_device:
            raise UserError("--decode-on-device takes only 8-bit photos as they are. Leave it out.")

    @property
    def epoch_samples(self) -> int | None:
        """How many images or pairs an epoch has. None for a stream."""
        if self.stream:
            return None
        return len(self.train if self.pairs is None else self.pairs)

    @property
    def unit(self) -> str:
        """What a sample is, for messages."""
        return "images" if self.pairs is None else "pairs"

    def power_of_two(self, share: float, least: int, most: int) -> int:
        """Return the largest power of two within a `share` of the training images, clamped to `least` and `most`.

        A stream counts as endless.
        """
        if self.stream:
            return most
        limit = max(int(len(self.train) * share), 1)
        power = 1 << (limit.bit_length() - 1)
        return min(max(power, least), most)

    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]:
        """Yield this process's micro-batches on `device`.

        Accelerate does not prepare the loader, as it would reshuffle a resumed run.
        """
        if self.stream is not None:
            packer = BatchPacker(self.canvas_size, self.value_map)
            stream_reader = StreamReader(self.stream, packer, order.micro_batch_size, order.seed, order.steps.start)
            workers = min(workers, self.stream.shards_per_process(order.processes))
            return load_batches(stream_reader, None, workers, device)
        order = replace(order, pairs=self.pairs)
        spare_pairs = None if self.pairs is None else self.pairs.draw(order.seed, epoch=0)
        if self.decodes_on_device:
            jpeg_reader = JpegReader(self.train, self.value_map, self.canvas_size, spare_pairs)
            return load_batches(jpeg_reader, order, workers, device, jpeg_reader.complete)
        reader = BatchReader(self.train, self.value_map, self.canvas_size, replace=True, spare_pairs=spare_pairs)
        return load_batches(reader, order, workers, device)

    def summary(self, config: SourceConfig) -> dict[str, Any]:
        """Return what a model card says about the data. It knows a folder only by the end of its path."""
        if config.eval_data:
            evaluated_on = short_name(config.eval_data)
        elif self.evaluation:
            evaluated_on = "other images of it"
        else:
            evaluated_on = "the same images, without labels"
        label_kind = "classes" if self.pairs is None else "identities"
        return {
            "name": short_name(config.data or DEMO_DATA),
            "images": None if self.stream else len(self.train),
            label_kind: len(self.train.classes) or None,
            "evaluated_on": evaluated_on,
        }

    def fingerprints(self) -> dict[str, str | None]:
        """Return the fingerprints of the training and the evaluation images, by the name of their setting."""
        uncached = self.division or self
        stored = self.division.earlier_fingerprints if self.division else {}
        fingerprints: dict[str, str | None] = {}
        for setting, images in (("data", uncached.train), ("eval_data", uncached.evaluation)):
            if images is None:
                fingerprints[setting] = None
            else:
                fingerprints[setting] = self._fingerprint(images, stored.get(setting))
        return fingerprints

    def _fingerprint(self, images: Any, stored: str | None) -> str:
        """Return one split's fingerprint. Data with files of labels override this, to cover those too."""
        return fingerprint(images, self.value_map, stored)


def open_and_divide(
    config: PretrainingDataConfig,
    monitor: MonitorConfig,
    pair_rule: PairRule | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> DividedData:
    """Open `--data`, and divide it into images to train on and images to score on. All processes call it.

    Args:
        config: Where the images are, and how to hold some out.
        monitor: Says how many images the scores use.
        pair_rule: How pairs are drawn. With one, the labels are identities, and those held out are whole ones.
        earlier: The identity of the run that is continued, whose division of the images is kept.
    """
    location = config.data or DEMO_DATA
    if location == DEMO_DATA:
        log.info("This is the built-in demo, on handwritten digits. To train on your own images, add --data FOLDER.")
    if pair_rule and config.streaming:
        raise UserError(f"--pairs {pair_rule} needs all images of an identity at hand. Leave out --streaming.")

    stream = None
    if config.streaming:
        # A stream has no random access, so a sample of it stands in for it wherever that is needed.
        split, stream, evaluation_split = open_training_stream(config)
        train = stream.sample(monitor.knn_bank_size)
        if evaluation_split is None or isinstance(evaluation_split, Images):
            given_evaluation = evaluation_split
        else:
            given_evaluation = evaluation_split.sample(monitor.eval_samples)
    else:
        split, train, given_evaluation = open_train_and_evaluation(config)

    if pair_rule:
        division = _divide_identities(train, given_evaluation, config, earlier)
    else:
        division = _divide_images(train, given_evaluation, config, monitor.knn_bank_size, earlier)
    if stream and given_evaluation is None and division.evaluation:
        stream.hold_out(division.evaluation)
    division.tell(_describe(division.train, is_stream=bool(stream), has_identities=bool(pair_rule)), location, split)

    pairs = _make_pairs(division.train, pair_rule) if pair_rule else None
    train, evaluation = cached_if_wanted(config, division.train, division.evaluation)
    return DividedData(train=train, evaluation=evaluation, division=division, stream=stream, pairs=pairs)


def training_data(divided: DividedData, config: PretrainingDataConfig, value_map: ValueMap | None) -> TrainingData:
    """Return a run's data, whose batches decode the divided images by `value_map`."""
    return TrainingData(
        train=divided.train,
        evaluation=divided.evaluation,
        samples=None if divided.stream else divided.division.samples,
        division=divided.division,
        value_map=value_map,
        canvas_size=config.canvas_for(_DEFAULT_IMAGE_SIZE),
        stream=divided.stream,
        pairs=divided.pairs,
        decodes_on_device=config.decode_on_device,
    )


def fixed_subset(images: ImagesT, most: int) -> ImagesT:
    """Return up to `most` of the images in a fixed random order, so that the first few are not all of one class."""
    return images.take(permutation(len(images), Purpose.SUBSET)[:most])


def knn_bank(train: Images, most: int) -> Images:
    """Return the labelled training images with which a run's k-NN score compares the others."""
    labelled = train.take(np.flatnonzero(train.labels != UNLABELLED))
    return fixed_subset(labelled, most)


def cached_if_wanted(config: DataConfig, train: ImagesT, evaluation: ImagesT | None) -> tuple[ImagesT, ImagesT | None]:
    """Return both splits, read into memory if --cache-in-memory is given."""
    if not config.cache_in_memory:
        return train, evaluation
    train = train.in_memory(local_process_count())
    evaluation = evaluation.in_memory(local_process_count()) if evaluation else None
    return train, evaluation


def _divide_images(
    train: Images,
    evaluation: Images | None,
    config: PretrainingDataConfig,
    knn_bank_size: int,
    earlier: Mapping[str, Any] | None,
) -> Division[Images]:
    """Divide images whose classes are not trained on. Those reach only the k-NN score, through its bank."""

    def hold_out(images: Images) -> HoldOut:
        return choose_groups(images, config.holdout_share, FOR_PRETRAINING)

    return divide(train, evaluation, hold_out, earlier, learned=lambda images: knn_bank(images, knn_bank_size))


def _divide_identities(
    train: Images, evaluation: Images | None, config: PretrainingDataConfig, earlier: Mapping[str, Any] | None
) -> Division[Images]:
    """Divide images whose labels are identities, which are trained on."""
    require_identities(train, f"--data {config.data or DEMO_DATA}")
    if evaluation is not None:
        origin = f"--eval-data {config.eval_data}" if config.eval_data else "The evaluation split"
        require_identities(evaluation, origin)

    def hold_out(images: Images) -> HoldOut:
        return choose_identities(images, config.holdout_share)

    division = divide(train, evaluation, hold_out, earlier)
    if evaluation is not None or division.evaluation is None:
        return division
    return replace(
        division,
        train=_without_absent_classes(division.train),
        evaluation=_without_absent_classes(division.evaluation),
    )


def _without_absent_classes(images: Images) -> Images:
    return images.only(np.arange(len(images)))


def _describe(train: Images, is_stream: bool, has_identities: bool) -> str:
    """Return a phrase such as "1,200 images in 10 classes"."""
    amount = "a stream" if is_stream else f"{len(train):,} images"
    if len(train.classes) <= 1:
        return f"{amount} without labels"
    label_kind = "identities" if has_identities else "classes"
    return f"{amount} in {len(train.classes):,} {label_kind}"


def _make_pairs(train: Images, rule: PairRule) -> IdentityPairs:
    """Return the training images' pairs, and say how many there are."""
    pairs = IdentityPairs(train.labels, rule)
    message = f"An epoch has {len(pairs):,} pairs."
    without_partner = np.count_nonzero(~has_company(train.labels))
    if without_partner:
        message += f" {without_partner:,} image(s) have no partner."
    log.info(message)
    return pairs
