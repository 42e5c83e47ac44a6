"""BatchNorm over the batches of all processes.

Unlike `nn.SyncBatchNorm` it runs on the CPU, compiles, and never waits for the host. It takes one
collective in each direction. Compiled, it can take over the ReLU and the pool that follow it; see `fusion`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_models.core.distributed import all_stack, all_sum
from ssl_models.core.errors import UserError
from ssl_models.nn import pooling
from ssl_models.nn.precision import at_least_float32

Then = Literal["relu", "relu_and_pool"] | None

_UPDATES_UNTIL_SETTLED = 100


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def stored(x: Tensor) -> Tensor:
    """The same tensor. Compiled, it is written to memory once, and not computed anew by each kernel that reads it."""
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    return x.as_strided(x.shape, x.stride())


def _affine(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(_per_channel(bias, x), x - _per_channel(mean, x), _per_channel(scale, x))


class _Normalize(torch.autograd.Function):
    """Normalises with statistics of the global batch, and differentiates through them.

    Plain autograd would give the same gradient, but keep several float32 copies of each activation.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        count: Tensor,
        processes: int,
        then: Then,
    ) -> Tensor:
        kept, places = x, None
        if then == "relu_and_pool":
            # Norm and ReLU keep or reverse a channel's order, so the pool can go first and save most of their work.
            # With `take` here as well as in the backward pass, the compiler would keep its result in memory.
            sign = _per_channel(weight.sign(), x)
            largest, places = pooling.largest_and_places(x * sign)
            kept = largest * sign
        ctx.save_for_backward(x, weight, bias, mean, inverse_std, count, places)
        ctx.processes, ctx.then = processes, then
        y = _affine(kept, mean, weight * inverse_std, bias)
        y = y.relu() if then else y
        # Compiled on torch 2.11, an output that aliases an intermediate, as a needless `to` does, loses its gradient.
        return y if y.dtype == x.dtype else y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, inverse_std, count, places = ctx.saved_tensors
        kept, scale = x if places is None else pooling.take(x, places), stored(weight * inverse_std)
        if ctx.then:
            # ReLU's mask follows from the input, which is read anyway, so the output is not.
            gradient = gradient.where(kept * _per_channel(scale, x) > _per_channel(stored(mean * scale - bias), x), 0)
        gradient = (gradient if places is None else stored(gradient)).to(mean.dtype)
        bias_gradient = gradient.sum(_other_dims(x))
        weight_gradient = (gradient * (kept - _per_channel(mean, x))).sum(_other_dims(x)) * inverse_std
        shift, slope = bias_gradient, weight_gradient
        if ctx.processes > 1:
            shift, slope = all_sum(torch.stack([shift, slope]))
        if places is not None:
            gradient = pooling.put_back(gradient, places, x.shape[2:])
        residual = gradient - _affine(x, mean, slope * inverse_std / count, shift / count)
        x_gradient = (residual * _per_channel(scale, x)).to(x.dtype)
        # The parameters' gradients stay local, since DDP averages them.
        return x_gradient, weight_gradient, bias_gradient, None, None, None, None, None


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

    def forward(self, input: Tensor, pool: bool = False) -> Tensor:
        """With `pool`, a ResNet's max-pool follows. It and ReLU are fused only when compiled, where that pays."""
        fuses = torch.compiler.is_compiling() and (type(self.drop), type(self.act)) == (nn.Identity, nn.ReLU)
        if self.training and fuses:
            return self._normalize_globally(input, "relu_and_pool" if pool else "relu")
        y = self.act(self.drop(self._normalize_globally(input) if self.training else super().forward(input)))
        return F.max_pool2d(y, 3, stride=2, padding=1) if pool else y

    def _normalize_globally(self, x: Tensor, then: Then = None) -> Tensor:
        weight, bias = (self.weight, self.bias) if self.affine else (None, None)
        y, mean, variance = normalize_globally(x, weight, bias, self.eps, self.processes, then)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, share)
            self.running_var.lerp_(variance, share)
        return y


def normalize_globally(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, processes: int, then: Then = None
) -> tuple[Tensor, Tensor, Tensor]:
    """(B, C, ...) normalised, and each channel's mean and unbiased variance, which carry no gradient."""
    with torch.no_grad():
        # Pooling means and variances avoids the cancellation that sums of squares suffer in float32.
        precise = at_least_float32(x)
        variance, mean = torch.var_mean(precise, _other_dims(x), correction=0)
        count = torch.full_like(mean, x.numel() // x.shape[1])
        if processes > 1:
            means, variances, counts = all_stack(torch.stack([mean, variance, count]), processes).unbind(1)
            count = counts.sum(0)
            mean = (means * counts).sum(0) / count
            variance = ((variances + (means - mean).square()) * counts).sum(0) / count
    weight, bias = (torch.ones_like(mean), torch.zeros_like(mean)) if weight is None else (weight, bias)
    return (
        _Normalize.apply(x, weight, bias, mean, (variance + eps).rsqrt(), count, processes, then),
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


def _tracking_norms(module: nn.Module) -> list[Any]:
    return [x for x in module.modules() if getattr(x, "num_batches_tracked", None) is not None]


def is_settling(module: nn.Module) -> bool:
    """Whether its running statistics have begun to move, and still owe much to their first values."""
    counts = [norm.num_batches_tracked for norm in _tracking_norms(module)]
    return bool(counts) and 0 < int(counts[0]) < _UPDATES_UNTIL_SETTLED


@contextmanager
def by_batch_statistics(module: nn.Module) -> Iterator[None]:
    """In eval mode, each norm then takes its input's own statistics, without an exchange. None of its own change."""

    def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].to(norm.running_mean.dtype).transpose(0, 1).flatten(1)
        norm.running_var, norm.running_mean = torch.var_mean(values, 1, correction=0)

    with ExitStack() as undo:
        for norm in _tracking_norms(module):
            undo.callback(norm.register_forward_pre_hook(measure).remove)
            for name in ("running_mean", "running_var"):
                undo.callback(setattr, norm, name, getattr(norm, name))
        yield
