"""BatchNorm over the batches of all processes.

Unlike `nn.SyncBatchNorm` it runs on the CPU, compiles, and never waits for the host. It takes one
collective in each direction.
"""

from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_models.distributed import all_stack, all_sum
from ssl_models.errors import UserError
from ssl_models.nn.precision import at_least_float32


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


class _Normalize(torch.autograd.Function):
    """Normalises with statistics of the global batch, and differentiates through them.

    Plain autograd would give the same gradient, but keep several float32 copies of each activation.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse_std: Tensor, count: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, inverse_std, count)
        centred = x - _per_channel(mean, x)
        y = torch.addcmul(_per_channel(bias, x), centred, _per_channel(weight * inverse_std, x))
        # Compiled on torch 2.11, an output that aliases an intermediate, as a needless `to` does, loses its gradient.
        return y if y.dtype == x.dtype else y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, count = ctx.saved_tensors
        gradient = gradient.to(mean.dtype)
        standard = (x - _per_channel(mean, x)) * _per_channel(inverse_std, x)
        bias_gradient, weight_gradient = gradient.sum(_other_dims(x)), (gradient * standard).sum(_other_dims(x))
        means = all_sum(torch.stack([bias_gradient, weight_gradient])) / count
        residual = gradient - _per_channel(means[0], x) - standard * _per_channel(means[1], x)
        x_gradient = (residual * _per_channel(weight * inverse_std, x)).to(x.dtype)
        # The parameters' gradients stay local, since DDP averages them.
        return x_gradient, weight_gradient, bias_gradient, None, None, None


class CrossProcessBatchNorm(_BatchNorm):
    """Takes over the tensors of `norm`, so state-dict keys and optimizers are unaffected."""

    def __init__(self, norm: _BatchNorm, processes: int) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        self.processes = processes
        # timm's BatchNormAct2d carries these two.
        self.drop = getattr(norm, "drop", nn.Identity())
        self.act = getattr(norm, "act", nn.Identity())
        self.train(norm.training)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected an input of shape (B, C, ...), got {tuple(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        normalized = self._normalize_globally(input) if self.training else super().forward(input)
        return self.act(self.drop(normalized))

    def _normalize_globally(self, x: Tensor) -> Tensor:
        weight, bias = (self.weight, self.bias) if self.affine else (None, None)
        y, mean, variance = normalize_globally(x, weight, bias, self.eps, self.processes)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, share)
            self.running_var.lerp_(variance, share)
        return y


def normalize_globally(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, processes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """(B, C, ...) normalised, and each channel's mean and unbiased variance, which carry no gradient."""
    with torch.no_grad():
        # Pooling means and variances avoids the cancellation that sums of squares suffer in float32.
        precise = at_least_float32(x)
        variance, mean = torch.var_mean(precise, _other_dims(x), correction=0)
        local = torch.stack([mean, variance, torch.full_like(mean, x.numel() // x.shape[1])])
        means, variances, counts = all_stack(local, processes).unbind(1)  # each (processes, C)
        count = counts.sum(0)
        mean = (means * counts).sum(0) / count
        variance = ((variances + (means - mean).square()) * counts).sum(0) / count
    weight, bias = (torch.ones_like(mean), torch.zeros_like(mean)) if weight is None else (weight, bias)
    return (
        _Normalize.apply(x, weight, bias, mean, (variance + eps).rsqrt(), count),
        mean,
        variance * count / (count - 1),
    )


def share_batch_norm(module: nn.Module, processes: int) -> None:
    """Replace, in place, every BatchNorm below `module`."""
    for name, child in module.named_children():
        if type(child) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d):
            setattr(module, name, CrossProcessBatchNorm(child, processes))  # type: ignore[arg-type]
        elif isinstance(child, _BatchNorm) and not isinstance(child, CrossProcessBatchNorm):
            raise UserError(
                f"This backbone's {type(child).__name__} layers cannot share statistics between processes. "
                "Choose another --backbone, or train with one process."
            )
        else:
            share_batch_norm(child, processes)
