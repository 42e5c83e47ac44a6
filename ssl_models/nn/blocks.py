"""A network's blocks: the units that are frozen, or recomputed to save memory, one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the innermost members of sequences that have two or more weight matrices, such as bottlenecks."""
    blocks = []
    for child in module.children():
        inner_blocks = find_blocks(child)
        if inner_blocks:
            blocks += inner_blocks
        elif _is_sequence(module) and not _is_sequence(child) and len(_weight_matrices(child)) > 1:
            blocks.append(child)
    return blocks


def _is_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList)


def _weight_matrices(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.ndim > 1]


def recompute_in_backward(block: nn.Module) -> None:
    """Change the block in place, to keep only its input and run again in the backward pass (Chen et al. 2016)."""
    forward = block.forward

    def recomputed(*inputs: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*inputs, **options)
        if not torch.compiler.is_compiling():  # A compiled graph updates the statistics once as it is.
            options["context_fn"] = lambda: (nullcontext(), _keeping_statistics(block))
        return checkpoint(forward, *inputs, use_reentrant=False, **options)

    block.forward = recomputed


@contextmanager
def _keeping_statistics(block: nn.Module) -> Iterator[None]:
    """Restore the block's buffers afterwards, so that its second pass does not update BatchNorm's statistics again."""
    buffers = [buffer.data for buffer in block.buffers()]
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)
