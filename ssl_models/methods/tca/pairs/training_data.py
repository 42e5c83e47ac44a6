"""Opening the pairs that a run trains on, and the videos that it is evaluated on."""

import hashlib
import logging
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil
import torch
from torch import Tensor

from ssl_models.core.distributed import local_process_count, on_main
from ssl_models.core.errors import UserError
from ssl_models.core.settings.data import SourceConfig
from ssl_models.data.loading.loader import load_batches
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.sources.locating import short_name
from ssl_models.data.stores import Rows
from ssl_models.methods.tca.config import TcaConfig
from ssl_models.methods.tca.pairs.batches import PairBatch, PairReader, Unpacked, unpack
from ssl_models.methods.tca.pairs.draws import PairDraws, Windows
from ssl_models.methods.tca.pairs.evaluation import Families, hold_out_a_share, open_given_evaluation, unseen_part
from ssl_models.training.plan import usual_batch_size
from ssl_models.video.features.sources import DEMO_CLIPS, open_videos
from ssl_models.video.relations.related import Relations
from ssl_models.video.relations.sources import choose_pairs, open_relations
from ssl_models.video.retrieval.protocols import Protocol
from ssl_models.video.retrieval.seen import read_seen, write_seen

log = logging.getLogger(__name__)

_DEFAULT_NEGATIVES = 16
_MAX_SHARE_OF_FREE_MEMORY = 0.4


@dataclass(frozen=True, kw_only=True)
class PairData:
    """The data of a TCA run, for `Run`. A script calls `record_training_videos`, `on_device` and `unpack`."""

    kind: ClassVar[str] = "videos"
    unit: ClassVar[str] = "pairs"

    train: Rows
    """The videos that a batch may hold, rising."""
    samples: int
    """How many videos the run may take, held out or not."""
    relations: Relations
    """The relations among the training videos."""
    reader: PairReader
    seen: set[str]
    """The content keys of the videos that this run, or that of its starting weights, trains on."""
    full_evaluation: Protocol | None
    """All that is held out, or given for evaluation."""
    evaluation: Protocol | None
    """`full_evaluation` without the videos in `seen`. None if nothing is left to score."""

    def record_training_videos(self, run_folder: Path) -> None:
        """Note in the run's folder which videos it trains on, so that later scores leave them out.

        All processes must call it.
        """
        on_main(lambda: write_seen(run_folder, self.seen))

    def on_device(self, wanted: bool | None, device: torch.device) -> Tensor | None:
        """Copy all training features to `device` and return them, for `unpack`. Call it before the first step.

        With `wanted` False, or None and too little memory, it returns None and the workers read each batch's features.
        """
        videos = self.reader.videos
        size = torch.float16.itemsize * videos.width * int(videos.lengths[self.train].sum())
        free = _free_memory(device)
        if wanted is None:
            wanted = size < _MAX_SHARE_OF_FREE_MEMORY * free
        where = "kept on the device" if wanted else "prefetched"
        log.info(f"The features take {size / 2**20:,.1f} MiB, and are {where}.")
        return self.reader.load(self.train, device) if wanted else None

    def unpack(self, batch: PairBatch, features: Tensor | None) -> Unpacked:
        """Return one of a step's batches as `anchors`, `positives`, `negatives`, `families` and `negative_families`.

        `features` is what `on_device` returned.
        """
        return unpack(batch, features, self.reader.windows.longest)

    @property
    def epoch_samples(self) -> int:
        """The number of pairs in an epoch."""
        return len(self.reader.draws)

    def batches(self, order: StepSampler, workers: int, device: torch.device) -> Generator[Any, None, None]:
        """Yield the batches that `order` asks for, on `device`."""
        return load_batches(self.reader, order, workers, device)

    def summary(self, config: SourceConfig) -> dict[str, Any]:
        """Return what the stored weights say of their data."""
        return {"name": short_name(config.data or DEMO_CLIPS), "videos": len(self.train), "pairs": self.epoch_samples}

    def fingerprints(self) -> dict[str, str | None]:
        """Return digests of the training and evaluation data, by which a resume notices a change."""
        # Positions among the training videos, unlike indices, stay the same when the store gains other videos.
        video_lists = [*map(np.asarray, self.relations.groups), self.reader.pool]
        positions = b"|".join(self.train.searchsorted(videos).tobytes() for videos in video_lists)
        training = self.reader.videos.fingerprint(self.train) + hashlib.sha256(positions).hexdigest()
        protocol = self.full_evaluation
        if protocol is None:
            return {"data": training}
        evaluated = np.union1d(protocol.queries, protocol.database)
        return {"data": training, "eval_data": protocol.videos.fingerprint(evaluated)}


def open_pair_data(config: TcaConfig) -> tuple[PairData, TcaConfig]:
    """Open the features of `--data`, find the related videos, and keep some out of training to score on.

    Returns:
        The data, and `config` with the settings that follow from it filled in, such as the batch size.
    """
    location = config.data.data or DEMO_CLIPS
    if location == DEMO_CLIPS:
        log.info("This is the built-in demo, on clips of digits. To train on your own videos, add --data STORE.")
    videos = open_videos(location)
    pairs = choose_pairs(config.data.pairs, videos)
    relations = open_relations(pairs, videos)
    is_usable = np.full(len(videos), pairs == "copies")  # Altered copies serve only where they are the pairs.
    is_usable[videos.without_copies()] = True
    families = Families(relations, relations.families(videos), is_usable)

    if config.data.has_given_evaluation:
        split = open_given_evaluation(config.data, videos, families)
    else:
        split = hold_out_a_share(config.data, videos, families, config.monitor.eval_samples)
    is_trained_on = is_usable & ~split.is_held_out
    relations = relations.within(is_trained_on)
    if not relations.groups:
        raise UserError(
            f"--eval-pairs {split.settings.eval_pairs} names all the related videos of {location}, so none is left to "
            "train on. Leave out --eval-pairs and --eval-data to hold out a share, or give other videos as --eval-data."
        )

    pool = np.flatnonzero(is_trained_on) if relations.negatives is None else relations.negatives
    if not len(pool) or families.count_among(np.union1d(pool, relations.queries())) < 2:
        raise UserError(f"By --pairs {pairs}, no video of {location} can serve as a negative. Add unrelated videos.")
    negatives = config.sampling.negatives or min(_DEFAULT_NEGATIVES, len(pool))
    if negatives > len(pool):
        raise UserError(f"--negatives is {negatives}, and there are only {len(pool):,} videos to draw them from.")
    train = np.union1d(np.concatenate(relations.groups), pool)
    draws = PairDraws(relations)
    log.info(f"Data: {len(train):,} videos from {location}, in {len(draws):,} pairs by {pairs}.")

    seen = {videos.content_key(index) for index in train.tolist()} | read_seen(config.network.weights)
    needs_scores = config.data.has_given_evaluation and config.data.hold_out_eval
    longest = min(config.sampling.max_frames, int(videos.lengths[train].max()))
    windows = Windows(longest=longest, scattered=config.sampling.random_frames)
    data = PairData(
        train=train,
        samples=int(is_usable.sum()),
        relations=relations,
        reader=PairReader(videos, draws, pool, families.numbers, negatives, windows),
        seen=seen,
        full_evaluation=split.protocol,
        evaluation=unseen_part(split.protocol, seen, is_required=needs_scores),
    )
    return data, replace(
        config,
        data=replace(split.settings, pairs=pairs),
        sampling=replace(config.sampling, negatives=negatives),
        run=replace(config.run, batch_size=config.run.batch_size or max(2, usual_batch_size(len(draws)))),
    )


def _free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still take on `device`."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // local_process_count()
