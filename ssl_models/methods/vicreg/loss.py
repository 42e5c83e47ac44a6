"""The VICReg loss (Bardes, Ponce and LeCun 2022, eq. 1 to 6)."""

import torch
from torch import Tensor

from ssl_models.methods.vicreg.config import VicregModelConfig
from ssl_models.nn.correlation import mean_products, over_processes
from ssl_models.nn.precision import at_least_float32

_EPS = 1e-4


def vicreg_loss(first: Tensor, second: Tensor, config: VicregModelConfig, processes: int = 1) -> dict[str, Tensor]:
    """The scalar "loss" and its three unweighted terms, over the batches of all `processes`.

    `first` and `second` are (B, D): this process's embeddings of the two views.
    """
    with torch.autocast(first.device.type, enabled=False):
        views = at_least_float32(torch.stack([first, second]))
        rows, width = len(first) * processes, first.shape[1]
        invariance = over_processes((views[0] - views[1]).square().mean(), processes) / processes
        centred = views - over_processes(views.mean(1, keepdim=True), processes) / processes
        products = [mean_products(view, view, processes) for view in centred]
        unbiased = rows / (rows - 1)
        stds = (unbiased * torch.stack([diagonal for diagonal, _ in products]) + _EPS).sqrt()
        variance = (1 - stds).relu().mean()
        covariance = unbiased**2 * (products[0][1] + products[1][1]) / width
    loss = config.invariance_weight * invariance + config.variance_weight * variance
    return {
        "loss": loss + config.covariance_weight * covariance,
        "invariance_loss": invariance,
        "variance_loss": variance,
        "covariance_loss": covariance,
    }
