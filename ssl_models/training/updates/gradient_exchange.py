"""How processes exchange their gradients. The usual way is DDP's mean; PowerSGD and Adasum build on this."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DDPCommunicationHookType
from torch import Tensor

from ssl_models.core.distributed import all_stack, process_count, process_index
from ssl_models.core.settings.training import RunConfig
from ssl_models.weights.files import with_prefix

HALF_PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16}
"""The values of --gradient-compression that halve the bytes."""


class Exchange:
    """DDP's mean. It is taken during the backward pass, so little is left to do. All processes call each method."""

    by_ddp = True
    """Whether DDP averages the gradients. A subclass that exchanges them itself says no."""

    def share(self, loss_scale: Tensor) -> None:
        """Exchange the gradients after the last backward pass, while they are still multiplied by `loss_scale`."""

    def common_norm(self, norm: Tensor) -> Tensor:
        """Return a gradient norm that is the same on all processes, given this process's."""
        return norm

    def step(self, optimizer: torch.optim.Optimizer, applied: Tensor) -> None:
        """Take the optimizer's step. If it is not `applied`, no state may change."""
        optimizer.step()

    def state(self, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return what a checkpoint holds, given this process's optimizer state."""
        return optimizer_state

    def state_alone(self, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the same when the main process cannot ask the others. Its optimizer state stands for theirs."""
        return optimizer_state

    def load_state(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return this process's optimizer state. It may be Adasum's, since one process can continue such a run."""
        shared = with_prefix(stored, "optimizer/")
        by_process = with_prefix(stored, "each/optimizer/")
        return shared | {key: row_of_this_process(rows) for key, rows in by_process.items()}


def row_of_this_process(rows: Tensor) -> Tensor:
    """Return this process's row or, where another number of processes stored them, their mean."""
    if len(rows) == process_count():
        return rows[process_index()]
    return rows.mean(0)


def gradient_of(parameter: Tensor) -> Tensor:
    """Return a parameter's gradient, which is set to zeros if it has none."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def needs_ordered_average(config: RunConfig, on_cpu: bool, processes: int) -> bool:
    """Return whether DDP needs the hook `ordered_average`.

    A ring adds three or more terms in an order that follows DDP's buckets. Those change after a process's first step,
    so a resumed run would round differently. And torch's own bf16 hook needs a CUDA build.
    """
    return on_cpu and processes > 1 and (processes > 2 or config.gradient_compression == "bf16")


def accelerate_hook(config: RunConfig, on_cpu: bool, processes: int) -> DDPCommunicationHookType:
    """Return the hook that Accelerate should give DDP."""
    if config.gradient_compression in HALF_PRECISIONS and not needs_ordered_average(config, on_cpu, processes):
        return DDPCommunicationHookType(config.gradient_compression)
    return DDPCommunicationHookType.NO


def ordered_average(compression: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket's gradients by adding them in the order of the ranks. It is a communication hook of DDP."""
    gradients = bucket.buffer()
    sent = (gradients / process_count()).to(HALF_PRECISIONS.get(compression, gradients.dtype))
    by_rank = all_stack(sent, process_count()).to(gradients.dtype)
    gradients.copy_(reduce(torch.add, by_rank))
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(gradients)
    return future
