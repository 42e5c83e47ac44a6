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

FusedLayers = Literal["relu", "relu_and_pool"] | None
"""The layers after a norm that are computed together with it."""

_REPLACEABLE_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d)
_UPDATES_UNTIL_SETTLED = 100


def share_batch_norm(module: nn.Module, processes: int) -> None:
    """Replace, in place, every BatchNorm below `module` with one that shares its statistics among `processes`."""
    for name, child in module.named_children():
        if type(child) in _REPLACEABLE_NORMS:
            setattr(module, name, CrossProcessBatchNorm(child, processes))  # type: ignore[arg-type]
        elif isinstance(child, _BatchNorm) and not isinstance(child, CrossProcessBatchNorm):
            raise UserError(
                f"This backbone's {type(child).__name__} layers cannot share statistics between processes. "
                "Choose another --backbone, or train with one process."
            )
        else:
            share_batch_norm(child, processes)


class CrossProcessBatchNorm(_BatchNorm):
    """A BatchNorm that trains with the statistics of all processes' batches.

    It takes over the tensors of `norm`, so state-dict keys and optimizers are unaffected.
    """

    def __init__(self, norm: _BatchNorm, processes: int) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        self.processes = processes
        # timm's BatchNormAct2d carries these two.
        self.drop = getattr(norm, "drop", nn.Identity())
        self.act = getattr(norm, "act", nn.Identity())
        self.train(norm.training)

    def forward(self, input: Tensor, pool: bool = False) -> Tensor:
        """Normalise (B, C, ...) and apply any activation. With `pool`, a ResNet's max-pool follows.

        The ReLU and the pool are fused with the norm only when compiled, where that pays.
        """
        ends_in_plain_relu = type(self.drop) is nn.Identity and type(self.act) is nn.ReLU
        if self.training and ends_in_plain_relu and torch.compiler.is_compiling():
            return self._normalize_and_track(input, "relu_and_pool" if pool else "relu")
        normalized = self._normalize_and_track(input) if self.training else super().forward(input)
        output = self.act(self.drop(normalized))
        return F.max_pool2d(output, 3, stride=2, padding=1) if pool else output

    def _normalize_and_track(self, inputs: Tensor, fused: FusedLayers = None) -> Tensor:
        """Normalise with the global batch's statistics, and move the running ones towards them."""
        output, mean, variance = normalize_globally(inputs, self.weight, self.bias, self.eps, self.processes, fused)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, share)
            self.running_var.lerp_(variance, share)
        return output

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected an input of shape (B, C, ...), got {tuple(input.shape)}")


def normalize_globally(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, processes: int, fused: FusedLayers = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise (B, C, ...) with the statistics of all `processes`, each of which must call this.

    Returns:
        The output, and each channel's mean and unbiased variance, (C,), which carry no gradient.
    """
    mean, variance, count = _global_statistics(inputs, processes)
    if weight is None:
        weight = torch.ones_like(mean)
        bias = torch.zeros_like(mean)
    inverse_std = (variance + eps).rsqrt()
    output = _Normalize.apply(inputs, weight, bias, mean, inverse_std, count, processes, fused)
    return output, mean, variance * count / (count - 1)


def _global_statistics(inputs: Tensor, processes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's mean, biased variance and number of values, over all processes."""
    with torch.no_grad():
        variance, mean = torch.var_mean(at_least_float32(inputs), _all_but_channels(inputs), correction=0)
        count = torch.full_like(mean, inputs.numel() // inputs.shape[1])
        if processes > 1:
            # Pooling means and variances avoids the cancellation that sums of squares suffer in float32.
            means, variances, counts = all_stack(torch.stack([mean, variance, count]), processes).unbind(1)
            count = counts.sum(0)
            mean = (means * counts).sum(0) / count
            variance = ((variances + (means - mean).square()) * counts).sum(0) / count
    return mean, variance, count


class _Normalize(torch.autograd.Function):
    """Normalises with statistics of the global batch, and differentiates through them.

    Plain autograd would give the same gradient, but keep several float32 copies of each activation.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        count: Tensor,
        processes: int,
        fused: FusedLayers,
    ) -> Tensor:
        selected = inputs  # The values that reach the output.
        argmax = None
        if fused == "relu_and_pool":
            # Norm and ReLU keep or reverse a channel's order, so the pool can go first and save most of their work.
            # With `select` here as well as in the backward pass, the compiler would keep its result in memory.
            sign = _per_channel(weight.sign(), inputs)
            largest, argmax = pooling.max_and_argmax(inputs * sign)
            selected = largest * sign
        ctx.save_for_backward(inputs, weight, bias, mean, inverse_std, count, argmax)
        ctx.processes = processes
        ctx.fused = fused
        output = _affine(selected, mean, weight * inverse_std, bias)
        if fused:
            output = output.relu()
        # Compiled on torch 2.11, an output that aliases an intermediate, as a needless `to` does, loses its gradient.
        return output if output.dtype == inputs.dtype else output.to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, mean, inverse_std, count, argmax = ctx.saved_tensors
        selected = inputs if argmax is None else pooling.select(inputs, argmax)
        scale = materialized(weight * inverse_std)
        if ctx.fused:
            # ReLU's mask follows from the input, which is read anyway, so the output is not.
            scaled = selected * _per_channel(scale, inputs)
            threshold = _per_channel(materialized(mean * scale - bias), inputs)
            gradient = gradient.where(scaled > threshold, 0)
        if argmax is not None:
            gradient = materialized(gradient)
        gradient = gradient.to(mean.dtype)

        # The parameters' gradients stay local, since DDP averages them.
        dims = _all_but_channels(inputs)
        bias_gradient = gradient.sum(dims)
        weight_gradient = (gradient * (selected - _per_channel(mean, inputs))).sum(dims) * inverse_std

        # The inputs also act through the global mean and variance, which takes the sums of all processes.
        global_bias_gradient = bias_gradient
        global_weight_gradient = weight_gradient
        if ctx.processes > 1:
            global_bias_gradient, global_weight_gradient = all_sum(torch.stack([bias_gradient, weight_gradient]))
        if argmax is not None:
            gradient = pooling.select_backward(gradient, argmax, inputs.shape[2:])
        slope = global_weight_gradient * inverse_std / count
        through_statistics = _affine(inputs, mean, slope, global_bias_gradient / count)
        input_gradient = ((gradient - through_statistics) * _per_channel(scale, inputs)).to(inputs.dtype)
        return input_gradient, weight_gradient, bias_gradient, None, None, None, None, None


def materialized(values: Tensor) -> Tensor:
    """Return the same values. Compiled, they are written to memory once, and not computed anew by each reader."""
    if values.ndim == 4:
        values = values.contiguous(memory_format=torch.channels_last)
    return values.as_strided(values.shape, values.stride())


def _affine(inputs: Tensor, mean: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Return (inputs - mean) * scale + bias, where the last three have a value for each channel."""
    return torch.addcmul(_per_channel(bias, inputs), inputs - _per_channel(mean, inputs), _per_channel(scale, inputs))


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Return (C,) values in a shape that broadcasts over `like`, (B, C, ...)."""
    return values.view(-1, *[1] * (like.ndim - 2))


def _all_but_channels(inputs: Tensor) -> list[int]:
    return [0, *range(2, inputs.ndim)]


def is_settling(module: nn.Module) -> bool:
    """Return whether its running statistics have begun to move, and still owe much to their first values."""
    norms = _tracking_norms(module)
    return bool(norms) and 0 < int(norms[0].num_batches_tracked) < _UPDATES_UNTIL_SETTLED


@contextmanager
def by_batch_statistics(module: nn.Module) -> Iterator[None]:
    """Let each norm in eval mode use the statistics of its input, with no exchange between processes.

    The running statistics are the same afterwards.
    """

    def use_batch_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        by_channel = inputs[0].to(norm.running_mean.dtype).transpose(0, 1).flatten(1)
        norm.running_var, norm.running_mean = torch.var_mean(by_channel, 1, correction=0)

    with ExitStack() as undo:
        for norm in _tracking_norms(module):
            hook = norm.register_forward_pre_hook(use_batch_statistics)
            undo.callback(hook.remove)
            for name in ("running_mean", "running_var"):
                undo.callback(setattr, norm, name, getattr(norm, name))
        yield


def _tracking_norms(module: nn.Module) -> list[Any]:
    """Return the norms below `module` that keep running statistics."""
    return [part for part in module.modules() if getattr(part, "num_batches_tracked", None) is not None]
