"""The Barlow Twins loss (Zbontar et al. 2021, eq. 1)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl_models.core.distributed import all_sum, process_count
from ssl_models.nn.correlation import mean_products
from ssl_models.nn.precision import at_least_float32


def barlow_twins_loss(first: Tensor, second: Tensor, off_diagonal_weight: float = 0.0051) -> dict[str, Tensor]:
    """Return the scalar "loss" and its terms, from two raw (B, D) embeddings; see `correlation_loss`.

    With several processes, all call it, and it covers the batches of all.
    """
    twins = at_least_float32(torch.stack([first, second]))
    processes = process_count()
    centred = twins - all_sum(twins.mean(1, keepdim=True)) / processes
    variance = all_sum(centred.square().mean(1, keepdim=True)) / processes
    first, second = centred * (variance + 1e-5).rsqrt()
    return correlation_loss(first, second, off_diagonal_weight, processes)


def standardize(embeddings: Tensor) -> Tensor:
    """Standardise (B, D) embeddings by the batch's own mean and biased variance, in at least float32."""
    return F.batch_norm(at_least_float32(embeddings), None, None, training=True)


def correlation_loss(
    first: Tensor, second: Tensor, off_diagonal_weight: float, processes: int = 1
) -> dict[str, Tensor]:
    """Return the scalars "invariance_loss", "redundancy_loss" and their sum, "loss".

    With C the cross-correlation of the two embeddings over the global batch, the first is the sum of (C_ii - 1)^2, and
    the second the weighted sum of the other C_ij^2.

    Args:
        first: (B, D) this process's embeddings, standardised over the global batch.
        second: (B, D) those of their twins.
        off_diagonal_weight: The paper's lambda.
        processes: See `mean_products`.
    """
    # The squares of 2,048 dimensions already pass float16's range.
    with torch.autocast(first.device.type, enabled=False):
        diagonal, other_squares = mean_products(at_least_float32(first), at_least_float32(second), processes)
        invariance = (diagonal - 1).square().sum()
        redundancy = off_diagonal_weight * other_squares
    return {"loss": invariance + redundancy, "invariance_loss": invariance, "redundancy_loss": redundancy}
