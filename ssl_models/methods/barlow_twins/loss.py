"""The Barlow Twins loss (Zbontar et al. 2021, eq. 1), without its D x D matrix where the batch is smaller."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.distributed import all_stack, all_sum, process_count


def barlow_twins_loss(first: Tensor, second: Tensor, off_diagonal_weight: float = 0.0051) -> dict[str, Tensor]:
    """`correlation_loss` of two raw (B, D) embeddings. With several processes, all call it, and it covers them all."""
    twins, processes = at_least_float32(torch.stack([first, second])), process_count()
    centred = twins - all_sum(twins.mean(1, keepdim=True)) / processes
    variance = all_sum(centred.square().mean(1, keepdim=True)) / processes
    first, second = centred * (variance + 1e-5).rsqrt()
    return correlation_loss(first, second, off_diagonal_weight, processes)


def standardize(embeddings: Tensor) -> Tensor:
    """(B, D) by the batch's own mean and biased variance, in at least float32."""
    return F.batch_norm(at_least_float32(embeddings), None, None, training=True)


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def correlation_loss(
    first: Tensor, second: Tensor, off_diagonal_weight: float, processes: int = 1
) -> dict[str, Tensor]:
    """With C the cross-correlation of the two embeddings over the global batch, the scalars

    "invariance_loss", the sum of (C_ii - 1)^2; "redundancy_loss", the weighted sum of the other C_ij^2; and "loss".

    Args:
        first: (B, D) this process's embeddings, standardised over the global batch.
        second: (B, D) those of their twins.
        off_diagonal_weight: The paper's lambda.
        processes: All of them call this, with the same B, and get the same values. Once DDP has averaged the
            gradients, they are those of one process.
    """

    def over_processes(values: Tensor) -> Tensor:
        return all_sum(values) if processes > 1 else values

    # The squares of 2,048 dimensions already pass float16's range.
    with torch.autocast(first.device.type, enabled=False):
        first, second = at_least_float32(first), at_least_float32(second)
        rows, width = len(first) * processes, first.shape[1]
        if rows > width:
            correlation = over_processes(first.T @ second) / rows
            diagonal, squares = correlation.diagonal(), correlation.square().sum()
        else:
            diagonal = over_processes((first * second).sum(0)) / rows
            squares = over_processes(_share_of_squares(first, second, processes)) / rows**2
        invariance = (diagonal - 1).square().sum()
        redundancy = off_diagonal_weight * (squares - diagonal.square().sum())
    return {"loss": invariance + redundancy, "invariance_loss": invariance, "redundancy_loss": redundancy}


def _share_of_squares(first: Tensor, second: Tensor, processes: int) -> Tensor:
    """This process's rows of sum(A A^T * B B^T), which equals the sum of squares of A^T B."""
    gathered = all_stack(torch.stack([first, second]).detach(), processes)  # (processes, 2, B, D)
    every_first, every_second = gathered.transpose(0, 1).flatten(1, 2)
    share = ((first @ every_first.T) * (second @ every_second.T)).sum()
    # Both Gram matrices are symmetric, so an embedding's gradient as a column equals its gradient as a row.
    # Doubling the second gives the sum of both, and no gradient has to travel back through the gather.
    return 2 * share - share.detach()
