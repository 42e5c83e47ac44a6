"""Collectives. All of them work with one process too.

Device collectives are custom ops: they trace without a graph break, and torch 2.11 compiles a bare
`all_reduce` inside an `autograd.Function` to a wrong gradient. Host collectives use a CPU group of
their own, so they never wait for the device.
"""

import json
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ssl_models.core.errors import UserError

T = TypeVar("T")

TIMEOUT = timedelta(hours=1)
"""The others wait while the main process checks data or writes to a slow disk. A dead process is noticed at once."""

# Gathering into a list would cost a GPU one more copy for each process. Newer torch has renamed this.
_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def process_index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def local_process_count() -> int:
    """The processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@torch.library.custom_op("ssl_models::all_sum", mutates_args=())
def all_sum(values: Tensor, after: Tensor | None = None) -> Tensor:
    """The sum over processes. Differentiable: with DDP's averaging, gradients equal one process's."""
    total = values.clone(memory_format=torch.contiguous_format)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total


all_sum.register_fake(lambda values, after=None: values.new_empty(values.shape))
all_sum.register_autograd(lambda ctx, gradient: (all_sum(gradient), None)[: len(ctx.needs_input_grad)])


@torch.library.custom_op("ssl_models::all_stack", mutates_args=())
def all_stack(values: Tensor, processes: int, after: Tensor | None = None) -> Tensor:
    """Every process's `values`, stacked in rank order. Not differentiable.

    The number of processes is an argument so that it is part of the compiler's cache key.
    """
    if processes == 1:
        return values[None].clone(memory_format=torch.contiguous_format)
    stacked = values.new_empty(processes, *values.shape)
    _gather_flat(stacked.view(-1), values.contiguous().view(-1))
    return stacked


all_stack.register_fake(lambda values, processes, after=None: values.new_empty(processes, *values.shape))


def chain_collectives(graph: torch.fx.Graph) -> None:
    """Give each collective the result of the one before as `after`, which it ignores, so that no compiler swaps them.

    Inductor orders independent work by its size, which can differ between processes. They would then hang, or
    exchange the wrong tensors. torch's own ordered effects would do, but keep the graph out of the compiler's cache.
    """
    ops = (torch.ops.ssl_models.all_sum.default, torch.ops.ssl_models.all_stack.default)
    for earlier, later in pairwise(node for node in graph.nodes if node.target in ops):
        later.args = (*later.args, earlier)
        if traced := later.meta.get("eager_input_vals"):  # Inductor lays out each argument as its example here.
            later.meta["eager_input_vals"] = (*traced[0], earlier.meta["val"]), traced[1]


@cache
def _host_group() -> Any:
    return None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=TIMEOUT)


def gather_rows(rows: Tensor) -> list[Tensor]:
    """Each process's CPU tensor, in rank order. They may differ in their number of rows."""
    if process_count() == 1:
        return [rows]
    counts = torch.zeros(process_count(), 1, dtype=torch.int64)
    dist.all_gather(list(counts), torch.tensor([len(rows)]), group=_host_group())
    padded = rows.new_zeros(max(int(counts.max()), 1), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group=_host_group())
    return [part[:count] for part, count in zip(parts, counts.flatten().tolist(), strict=True)]


def gather_json(value: T) -> list[T]:
    """Each process's value, in rank order. It travels as JSON, so nothing is unpickled."""
    if process_count() == 1:
        return [value]
    encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(part.numpy().tobytes()) for part in gather_rows(encoded)]


def largest_on_host(*values: int) -> list[int]:
    """The largest of each value over the processes."""
    if process_count() == 1:
        return list(values)
    largest = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=_host_group())
    return largest.tolist()


def on_main(work: Callable[[], T]) -> T:
    """Do `work` on the main process while the others wait. All get its JSON result, or its `UserError`."""
    outcome: dict[str, Any] = {}
    if process_index() == 0:
        try:
            outcome = {"result": work()}
        except UserError as error:
            outcome = {"error": str(error)}
    outcome = gather_json(outcome)[0]
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def all_failed_alike() -> bool:
    """Whether every process calls this, after the same number of collectives.

    Otherwise one of them still waits inside a collective, and would take a later one's data for its own.
    """
    if process_count() == 1:
        return True
    group = dist.distributed_c10d._get_default_group()
    place, store = f"out_of_memory/{group._get_sequence_number_for_group()}", group.get_group_store()  # type: ignore[attr-defined]
    try:
        store.set(f"{place}/{process_index()}", "")
        store.wait([f"{place}/{rank}" for rank in range(process_count())], timedelta(seconds=60))
    except dist.DistError:
        return False
    return True
