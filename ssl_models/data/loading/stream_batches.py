"""The batches of a stream, and the record by which a resumed run gets those that an unbroken one would.

Each process reads in one or more lanes, which take turns to give its micro-batches. So the step alone says how many
batches each lane has given, and a lane that starts from an earlier bookmark passes over the difference.
"""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ssl_models.core.distributed import gather_json
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.formats.photos import BrokenImage
from ssl_models.data.loading.batches import BatchPacker, ImageBatch
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.readers import MAX_FAILURES_IN_A_ROW, nothing_readable
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.pixels.levels import decode_as
from ssl_models.data.sources.stream_order import Place, start_of_pass

if TYPE_CHECKING:
    from ssl_models.data.sources.streams import Stream

log = logging.getLogger(__name__)


class Bookmark(TypedDict):
    """Where a lane stood after so many batches."""

    lane: int
    """Its number within its process."""
    batches: int
    place: Place


class StreamRecord(TypedDict):
    """What a checkpoint holds of a stream."""

    first_step: int
    """The step at which these lanes began."""
    layout: list[int]
    """The number of processes, and the size of a micro-batch."""
    bookmarks: list[list[Bookmark]]
    """By process and by lane."""


class StreamBatches:
    """Gives a process its micro-batches of a stream, and remembers how far each lane has come."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._record: StreamRecord | None = None
        self._own_bookmarks: list[Bookmark] = []

    def restore(self, record: StreamRecord | None) -> None:
        """Take what a checkpoint holds."""
        self._record = record

    def record(self, alone: bool) -> StreamRecord | None:
        """Return what a checkpoint holds. A process that is `alone` gives the bookmarks that were last gathered."""
        if self._record is not None and not alone:
            self._record = {**self._record, "bookmarks": gather_json(self._own_bookmarks)}
        return self._record

    def batches(
        self, packer: BatchPacker, order: StepSampler, workers: int, device: torch.device
    ) -> Generator[ImageBatch, None, None]:
        """Return the micro-batches of the steps of `order`, on `device`."""
        layout = [order.processes, order.micro_batch_size]
        if self._record is None or self._record["layout"] != layout:
            if order.steps.start > 0:
                log.warning(
                    "The stream begins a new pass. It can go on at its place only from a checkpoint that holds one, "
                    "with the same number of processes and the same micro-batches."
                )
            lanes = self._stream.lanes_per_process(order.processes, workers)
            fresh = [Bookmark(lane=lane, batches=0, place=start_of_pass(0)) for lane in range(lanes)]
            self._record = {"first_step": order.steps.start, "layout": layout, "bookmarks": [fresh] * order.processes}
        self._own_bookmarks = list(self._record["bookmarks"][order.rank])

        first_step = self._record["first_step"]
        reader = StreamReader(
            stream=self._stream,
            packer=packer,
            order=order,
            first_step=first_step,
            bookmarks=tuple(self._own_bookmarks),
        )
        lanes = len(self._own_bookmarks)
        return self._noting_bookmarks(load_batches(reader, None, lanes if lanes > 1 else min(workers, 1), device))

    def _noting_bookmarks(self, batches: Generator[ImageBatch, None, None]) -> Generator[ImageBatch, None, None]:
        with closing(batches):
            for batch in batches:
                self._own_bookmarks[batch.bookmark["lane"]] = batch.bookmark
                yield batch


@dataclass(kw_only=True, eq=False)
class StreamReader(IterableDataset[ImageBatch | UserError]):
    """Yields one lane's full batches without end, in the worker of that lane. A broken image gives way to the next."""

    stream: Stream
    packer: BatchPacker
    order: StepSampler
    first_step: int
    """The step at which the lanes began."""
    bookmarks: Sequence[Bookmark]
    """This process's, by lane."""

    def __iter__(self) -> Iterator[ImageBatch | UserError]:
        worker = get_worker_info()
        lanes = len(self.bookmarks)
        done = (self.order.steps.start - self.first_step) * self.order.accumulation_steps
        # A loader asks its first worker first, so that one takes the lane whose turn it is.
        lane = (done + (worker.id if worker else 0)) % lanes
        done_by_lane = len(range(lane, done, lanes))
        bookmark = self.bookmarks[lane]
        try:
            yield from islice(self._batches(bookmark), done_by_lane - bookmark["batches"], None)
        except UserError as error:
            yield error

    def _batches(self, start: Bookmark) -> Iterator[ImageBatch]:
        order = self.order
        lane_among_all = order.rank * len(self.bookmarks) + start["lane"]
        all_lanes = order.processes * len(self.bookmarks)
        randomness = (order.seed, self.first_step)
        batches = start["batches"]
        failures_in_a_row = 0
        broken: dict[str, str] = {}
        for name, content, place in self.stream.files(randomness, lane_among_all, all_lanes, start["place"]):
            try:
                image, _ = decode_as(content, self.packer.value_map, self.packer.side)
                self.packer.add(image)
                failures_in_a_row = 0
            except BrokenImage as error:
                broken[name] = str(error)
                failures_in_a_row += 1
                if failures_in_a_row == MAX_FAILURES_IN_A_ROW:
                    raise nothing_readable(broken) from None
            if len(self.packer) == order.micro_batch_size:
                keys = hash_keys(Purpose.VIEWS, *randomness, lane_among_all, batches, np.arange(len(self.packer)))
                batches += 1
                bookmark = Bookmark(lane=start["lane"], batches=batches, place=place)
                yield replace(self.packer.finish(keys, broken=broken), bookmark=bookmark)
                broken = {}
