"""The batches of a run, from its first step on."""

from collections.abc import Generator
from typing import Any

import torch

from ssl_models.data.device_jpeg import JpegReader
from ssl_models.data.loader import load_batches
from ssl_models.data.readers import StreamReader
from ssl_models.data.sampler import StepSampler
from ssl_models.data.training_data import RunData
from ssl_models.distributed import process_index
from ssl_models.training.plan import Plan


def training_batches(
    data: RunData, plan: Plan, seed: int, first_step: int, side: int, workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """This process's micro-batches. The loader is not prepared by Accelerate, which would reshuffle a resumed run."""
    if data.stream is not None:
        reader = StreamReader(data.stream, side, plan.micro_batch_size, seed, first_step)
        return load_batches(reader, None, min(workers, data.stream.shards_per_process(plan.processes)), device)
    sampler = StepSampler(
        samples=data.epoch_samples,
        batch_size=plan.batch_size,
        seed=seed,
        steps=range(first_step, plan.total_steps),
        accumulation_steps=plan.accumulation_steps,
        rank=process_index(),
        processes=plan.processes,
        pairs=data.pairs,
    )
    indexed = data.reader(side, seed)
    return load_batches(
        indexed, sampler, workers, device, indexed.complete if isinstance(indexed, JpegReader) else None
    )
