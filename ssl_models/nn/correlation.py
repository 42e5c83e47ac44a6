"""The D x D products of two embeddings over the global batch, without that matrix where the batch is smaller."""

import torch
from torch import Tensor

from ssl_models.core.distributed import all_stack, all_sum


def sum_over_processes(values: Tensor, processes: int) -> Tensor:
    """Return the sum of `values` over all processes or, with `processes` at 1, this process's values."""
    return all_sum(values) if processes > 1 else values


def mean_products(first: Tensor, second: Tensor, processes: int) -> tuple[Tensor, Tensor]:
    """Return the diagonal of C = first^T second / rows, (D,), and the sum of the squares of C's other entries.

    `first` and `second` are this process's (B, D) rows of the global batch. All `processes` call this with the same B,
    and get the same values. Once DDP has averaged the gradients, they are those of one process.
    """
    rows = len(first) * processes
    width = first.shape[1]
    if rows > width:
        products = sum_over_processes(first.T @ second, processes) / rows
        diagonal = products.diagonal()
        sum_of_squares = products.square().sum()
    else:
        diagonal = sum_over_processes((first * second).sum(0), processes) / rows
        sum_of_squares = sum_over_processes(_share_of_squares(first, second, processes), processes) / rows**2
    return diagonal, sum_of_squares - diagonal.square().sum()


def _share_of_squares(first: Tensor, second: Tensor, processes: int) -> Tensor:
    """Return this process's rows' share of sum(A A^T * B B^T), which equals the sum of the squares of A^T B."""
    gathered = all_stack(torch.stack([first, second]).detach(), processes)  # (processes, 2, B, D)
    global_first, global_second = gathered.transpose(0, 1).flatten(1, 2)
    share = ((first @ global_first.T) * (second @ global_second.T)).sum()
    # Both Gram matrices are symmetric, so an embedding's gradient as a column equals its gradient as a row.
    # Doubling the second gives the sum of both, and no gradient has to travel back through the gather.
    return 2 * share - share.detach()
