"""Preparing a model for training: its device and layout, its rewrites for speed, DDP and the compiler."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn

from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import RunConfig
from ssl_models.nn.batch_norm import share_batch_norm
from ssl_models.nn.blocks import find_blocks, recompute_in_backward
from ssl_models.nn.fusion import fold_stems, fuse_norms
from ssl_models.training.machine.compiling import is_compiled, prepare_model
from ssl_models.training.updates.gradient_exchange import needs_ordered_average, ordered_average

log = logging.getLogger(__name__)


class _Dispatcher(nn.Module):
    """Reaches any method of a model through `forward`, which alone DDP, autocast and the compiler wrap."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, method: str | None = None) -> Any:
        if method is None:
            return self.model(*inputs)
        return getattr(self.model, method)(*inputs)


def prepare_for_training(
    accelerator: Accelerator, model: nn.Module, config: RunConfig, accumulation_steps: int
) -> nn.Module:
    """Change `model` in place, and return the wrapper through which training calls it.

    `wrapper(*inputs)` calls the model, and `wrapper(*inputs, method="embed")` calls its method of that name.
    """
    processes = accelerator.num_processes
    model.to(accelerator.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    if processes > 1:
        share_batch_norm(model, processes)
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)
    else:
        _tell_what_needs_several_processes(config)

    if accelerator.device.type == "cuda" and accelerator.mixed_precision != "no":
        fold_stems(model)
    if is_compiled(accelerator):
        fuse_norms(model)
    if config.activation_checkpointing:
        _recompute_trained_blocks(model)

    wrapper = prepare_model(_Dispatcher(model), accelerator, accumulation_steps)
    if needs_ordered_average(config, accelerator.device.type == "cpu", processes):
        wrapper.register_comm_hook(config.gradient_compression, ordered_average)
    return wrapper


def _tell_what_needs_several_processes(config: RunConfig) -> None:
    if config.gradient_compression in ("fp16", "bf16"):
        log.info("--gradient-compression has no effect, as one process exchanges no gradients.")
    if config.merges_steps:
        log.info("--adasum has no effect, as one process has no steps to merge.")


def _recompute_trained_blocks(model: nn.Module) -> None:
    blocks = [block for block in find_blocks(model) if any(weight.requires_grad for weight in block.parameters())]
    if not blocks:
        raise UserError("--activation-checkpointing finds no trained blocks in this network. Leave it out.")
    for block in blocks:
        recompute_in_backward(block)
