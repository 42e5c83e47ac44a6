"""Exchange values between the processes of a run. Every function also works with a single process.

Collectives on the device are custom ops: they trace without a graph break, and torch 2.11 compiles a bare
`all_reduce` inside an `autograd.Function` to a wrong gradient. Collectives on the host use a CPU group of their own,
so they never wait for the device.
"""

import json
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ssl_models.core.errors import UserError

T = TypeVar("T")

TIMEOUT = timedelta(hours=1)
"""How long the others wait while the main process checks data or writes to a slow disk. A death is noticed at once."""

_WAIT_FOR_OTHER_FAILURES = timedelta(seconds=60)

# Gathering into a list would cost a GPU one more copy for each process. Newer torch has renamed this function.
_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def process_count() -> int:
    """Return the number of processes on all machines, or 1 before they have connected."""
    return dist.get_world_size() if dist.is_initialized() else 1


def process_index() -> int:
    """Return this process's rank, or 0 before the processes have connected."""
    return dist.get_rank() if dist.is_initialized() else 0


def local_process_count() -> int:
    """Return the number of processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@torch.library.custom_op("ssl_models::all_sum", mutates_args=())
def all_sum(values: Tensor, after: Tensor | None = None) -> Tensor:
    """Return the sum of `values` over the processes. Only `chain_collectives` passes `after`.

    It is differentiable. With DDP's averaging, the gradients equal those of one process that has the whole batch.
    """
    total = values.clone(memory_format=torch.contiguous_format)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total


@all_sum.register_fake
def _all_sum_shape(values: Tensor, after: Tensor | None = None) -> Tensor:
    return values.new_empty(values.shape)


def _all_sum_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Return a gradient for each argument that `all_sum` was called with: `values`, and perhaps `after`."""
    gradients = (all_sum(gradient), None)
    return gradients[: len(ctx.needs_input_grad)]


all_sum.register_autograd(_all_sum_backward)


def all_rows(rows: Tensor) -> Tensor:
    """Return every process's (B, ...) `rows`, joined in rank order. It is differentiable, as `all_sum` is."""
    if process_count() == 1:
        return rows
    parts = [rows if rank == process_index() else torch.zeros_like(rows) for rank in range(process_count())]
    return all_sum(torch.cat(parts))


@torch.library.custom_op("ssl_models::all_stack", mutates_args=())
def all_stack(values: Tensor, processes: int, after: Tensor | None = None) -> Tensor:
    """Return every process's `values`, stacked in rank order as (processes, ...). It is not differentiable.

    The number of processes is an argument so that it is part of the compiler's cache key. Only `chain_collectives`
    passes `after`.
    """
    if processes == 1:
        return values[None].clone(memory_format=torch.contiguous_format)
    stacked = values.new_empty(processes, *values.shape)
    _gather_flat(stacked.view(-1), values.contiguous().view(-1))
    return stacked


@all_stack.register_fake
def _all_stack_shape(values: Tensor, processes: int, after: Tensor | None = None) -> Tensor:
    return values.new_empty(processes, *values.shape)


def chain_collectives(graph: torch.fx.Graph) -> None:
    """Give each collective the result of the one before as `after`, which it ignores, so that no compiler swaps them.

    Inductor orders independent work by its size, which can differ between processes. They would then hang, or
    exchange the wrong tensors. torch's own ordered effects would do, but keep the graph out of the compiler's cache.
    """
    collective_ops = (torch.ops.ssl_models.all_sum.default, torch.ops.ssl_models.all_stack.default)
    collectives = [node for node in graph.nodes if node.target in collective_ops]
    for earlier, later in pairwise(collectives):
        later.args = (*later.args, earlier)
        examples = later.meta.get("eager_input_vals")  # Inductor lays out each argument as its example here.
        if examples:
            example_args, example_kwargs = examples
            later.meta["eager_input_vals"] = (*example_args, earlier.meta["val"]), example_kwargs


def gather_rows(rows: Tensor) -> list[Tensor]:
    """Return each process's CPU tensor, in rank order. The tensors may differ in their number of rows."""
    if process_count() == 1:
        return [rows]
    counts = torch.zeros(process_count(), 1, dtype=torch.int64)
    dist.all_gather(list(counts), torch.tensor([len(rows)]), group=_host_group())

    # all_gather needs tensors of one shape.
    most_rows = max(int(counts.max()), 1)
    padded = rows.new_zeros(most_rows, *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group=_host_group())
    return [part[:count] for part, count in zip(parts, counts.flatten().tolist(), strict=True)]


@torch.no_grad()
def load_from_main(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy the main process's `tensors` into those of the same names in every process's `model`.

    Devices may round differently, so a value that each has computed for itself must not enter a shared model. All
    processes give the same names and shapes.
    """
    state = model.state_dict()
    for name, values in tensors.items():
        state[name].copy_(values)
        if process_count() > 1:
            shared = state[name].contiguous()
            dist.broadcast(shared, 0)
            state[name].copy_(shared)


def gather_json(value: T) -> list[T]:
    """Return each process's value, in rank order. It travels as JSON, so nothing is unpickled."""
    if process_count() == 1:
        return [value]
    encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(part.numpy().tobytes()) for part in gather_rows(encoded)]


def largest_on_host(*values: int) -> list[int]:
    """Return the largest of each value over the processes."""
    if process_count() == 1:
        return list(values)
    largest = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=_host_group())
    return largest.tolist()


def on_main(work: Callable[[], T]) -> T:
    """Do `work` on the main process while the others wait. All return its JSON result, or raise its `UserError`."""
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
    """Return whether every process calls this too, after the same number of collectives.

    Otherwise one of them still waits inside a collective, and would take a later one's data for its own. The answer
    therefore comes through the group's key-value store, and not through another collective.
    """
    if process_count() == 1:
        return True
    group: Any = dist.group.WORLD
    if not hasattr(group, "_get_sequence_number_for_group"):  # It is private to torch.
        return False
    collectives_so_far = group._get_sequence_number_for_group()
    store = group.get_group_store()
    keys = [f"out_of_memory/{collectives_so_far}/{rank}" for rank in range(process_count())]
    try:
        store.set(keys[process_index()], "")
        store.wait(keys, _WAIT_FOR_OTHER_FAILURES)
    except dist.DistError:
        return False
    return True


@cache
def _host_group() -> Any:
    """Return the process group for CPU tensors. None stands for the default group, where that runs on the CPU."""
    if dist.get_backend() == "gloo":
        return None
    return dist.new_group(backend="gloo", timeout=TIMEOUT)
