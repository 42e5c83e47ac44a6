"""A network's blocks: the units that are recomputed to save memory, or compiled one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The innermost members of a sequence that have two or more weight matrices, such as a ResNet's bottlenecks."""
    blocks = []
    for child in module.children():
        if inner := find_blocks(child):
            blocks += inner
        elif _is_sequence(module) and not _is_sequence(child) and sum(x.ndim > 1 for x in child.parameters()) > 1:
            blocks.append(child)
    return blocks


def _is_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList)


def recompute_in_backward(block: nn.Module) -> None:
    """The block keeps only its input, and runs again in the backward pass (Chen et al. 2016)."""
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
    buffers = [buffer.data for buffer in block.buffers()]
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Those that have a twin of the same shapes and settings."""
    blocks = find_blocks(model)
    forms = Counter(map(repr, blocks))
    return [block for block in blocks if forms[repr(block)] > 1]


def compile_apart(block: nn.Module) -> None:
    """Inside a compiled model the block becomes a graph of its own, which its twins reuse. Elsewhere it stays eager."""
    forward: Callable[..., Any] = block.forward
    block.forward = torch.compiler.disable(lambda *inputs, **options: forward(*inputs, **options), recursive=False)
