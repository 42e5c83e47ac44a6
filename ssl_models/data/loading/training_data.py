"""What a run asks of its data, and the batches of a run on images."""

from __future__ import annotations

from collections.abc import Generator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch

from ssl_models.core.errors import UserError
from ssl_models.core.preprocessing import DEFAULT_IMAGE_SIZE, ValueMap
from ssl_models.core.settings.data import DEMO_DATA, SourceConfig
from ssl_models.core.settings.pretraining import PretrainingDataConfig
from ssl_models.data.images import Images
from ssl_models.data.loading.batches import BatchPacker
from ssl_models.data.loading.device_jpeg import JpegReader
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.readers import BatchReader
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.loading.stream_batches import StreamBatches
from ssl_models.data.pixels.levels import gives_levels
from ssl_models.data.sources.locating import short_name
from ssl_models.data.splits.division import Division
from ssl_models.data.splits.fingerprints import fingerprint
from ssl_models.data.splits.identities import IdentityPairs
from ssl_models.data.splits.pretraining import DividedData

if TYPE_CHECKING:
    from ssl_models.data.sources.streams import Stream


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
    learns_labels: bool = False
    """Whether the network learns from the labels. The run then records its images, so that they are never scored."""
    decodes_on_device: bool = False
    division: Division[Any] | None = None
    """How `train` and `evaluation` were chosen, with their images as they were before any were cached."""

    def __post_init__(self) -> None:
        if gives_levels(self.value_map) and self.decodes_on_device:
            raise UserError("--decode-on-device takes only 8-bit photos as they are. Leave it out.")

    @cached_property
    def stream_batches(self) -> StreamBatches | None:
        """What reads the `stream`, and knows its place for a checkpoint."""
        return None if self.stream is None else StreamBatches(self.stream)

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
        if self.stream_batches is not None:
            return self.stream_batches.batches(BatchPacker(self.canvas_size, self.value_map), order, workers, device)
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


def training_data(divided: DividedData, config: PretrainingDataConfig, value_map: ValueMap | None) -> TrainingData:
    """Return a run's data, whose batches decode the divided images by `value_map`."""
    return TrainingData(
        train=divided.train,
        evaluation=divided.evaluation,
        samples=None if divided.stream else divided.division.samples,
        division=divided.division,
        value_map=value_map,
        canvas_size=config.canvas_for(DEFAULT_IMAGE_SIZE),
        stream=divided.stream,
        pairs=divided.pairs,
        learns_labels=divided.pairs is not None,
        decodes_on_device=config.decode_on_device,
    )
