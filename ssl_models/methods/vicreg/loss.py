"""The VICReg loss (Bardes, Ponce and LeCun 2022, eq. 1 to 6)."""

import torch
from torch import Tensor

from ssl_models.methods.vicreg.config import VicregModelConfig
from ssl_models.nn.correlation import mean_products, sum_over_processes
from ssl_models.nn.precision import at_least_float32

_EPS = 1e-4


def vicreg_loss(first: Tensor, second: Tensor, config: VicregModelConfig, processes: int = 1) -> dict[str, Tensor]:
    """Return the scalar "loss" and its three unweighted terms, over the batches of all `processes`.

    Args:
        first: (B, D) this process's embeddings of the first views.
        second: (B, D) those of the second views.
        config: The weights of the terms.
        processes: How many call this together, each with the same B.
    """
    rows = len(first) * processes
    width = first.shape[1]
    bessel = rows / (rows - 1)  # The paper's variances and covariances are unbiased.
    with torch.autocast(first.device.type, enabled=False):
        views = at_least_float32(torch.stack([first, second]))
        invariance = sum_over_processes((views[0] - views[1]).square().mean(), processes) / processes

        centred = views - sum_over_processes(views.mean(1, keepdim=True), processes) / processes
        variances, squared_covariances = zip(*(mean_products(view, view, processes) for view in centred), strict=True)
        standard_deviations = (bessel * torch.stack(variances) + _EPS).sqrt()
        variance = (1 - standard_deviations).relu().mean()
        covariance = bessel**2 * (squared_covariances[0] + squared_covariances[1]) / width

    loss = (
        config.invariance_weight * invariance
        + config.variance_weight * variance
        + config.covariance_weight * covariance
    )
    return {"loss": loss, "invariance_loss": invariance, "variance_loss": variance, "covariance_loss": covariance}
