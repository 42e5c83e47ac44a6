"""The D x D products of two embeddings over the global batch, without that matrix where the batch is smaller."""

import torch
from torch import Tensor

from ssl_models.core.distributed import all_stack, all_sum


def over_processes(values: Tensor, processes: int) -> Tensor:
    """The sum, or with `processes` at 1 this process's own values."""
    return all_sum(values) if processes > 1 else values


def mean_products(first: Tensor, second: Tensor, processes: int) -> tuple[Tensor, Tensor]:
    """Of C = first^T second / rows, for each process's (B, D): its diagonal, and the sum of its other squares.

    All `processes` call this with the same B, and get the same values. Once DDP has averaged the gradients, they are
    those of one process.
    """
    rows, width = len(first) * processes, first.shape[1]
    if rows > width:
        products = over_processes(first.T @ second, processes) / rows
        diagonal, squares = products.diagonal(), products.square().sum()
    else:
        diagonal = over_processes((first * second).sum(0), processes) / rows
        squares = over_processes(_share_of_squares(first, second, processes), processes) / rows**2
    return diagonal, squares - diagonal.square().sum()


def _share_of_squares(first: Tensor, second: Tensor, processes: int) -> Tensor:
    """This process's rows of sum(A A^T * B B^T), which equals the sum of squares of A^T B."""
    gathered = all_stack(torch.stack([first, second]).detach(), processes)  # (processes, 2, B, D)
    every_first, every_second = gathered.transpose(0, 1).flatten(1, 2)
    share = ((first @ every_first.T) * (second @ every_second.T)).sum()
    # Both Gram matrices are symmetric, so an embedding's gradient as a column equals its gradient as a row.
    # Doubling the second gives the sum of both, and no gradient has to travel back through the gather.
    return 2 * share - share.detach()
