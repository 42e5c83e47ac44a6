"""From a plain model to the one that trains: on its device, tuned, shared among the processes and compiled."""

import logging

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn

from ssl_models.config.shared import RunConfig
from ssl_models.errors import UserError
from ssl_models.nn.batch_norm import share_batch_norm
from ssl_models.nn.blocks import find_blocks, recompute_in_backward
from ssl_models.nn.fusion import fuse_norms
from ssl_models.nn.stem import fold_stems
from ssl_models.training.compiling import is_compiled, prepare_model
from ssl_models.training.gradient_exchange import (
    needs_ordered_average,
    ordered_average,
)

log = logging.getLogger(__name__)


def prepare_for_training(
    accelerator: Accelerator, model: nn.Module, config: RunConfig, accumulation_steps: int
) -> nn.Module:
    processes = accelerator.num_processes
    model.to(accelerator.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    if processes > 1:
        share_batch_norm(model, processes)
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)
    elif config.gradient_compression in ("fp16", "bf16"):
        log.info(f"One process exchanges no gradients, so --gradient-compression {config.gradient_compression} rests.")
    if processes == 1 and config.merges_steps:
        log.info("One process has no steps to merge, so --adasum rests.")
    if accelerator.device.type == "cuda" and accelerator.mixed_precision != "no":
        fold_stems(model)
    if is_compiled(accelerator):
        fuse_norms(model)
    if config.activation_checkpointing:
        if not (blocks := [x for x in find_blocks(model) if any(weight.requires_grad for weight in x.parameters())]):
            raise UserError("--activation-checkpointing finds no trained blocks in this network. Leave it out.")
        for block in blocks:
            recompute_in_backward(block)
    prepared = prepare_model(model, accelerator, accumulation_steps, config.activation_checkpointing)
    if needs_ordered_average(config, accelerator.device.type == "cpu", processes):
        prepared.register_comm_hook(config.gradient_compression, ordered_average)
    return prepared
