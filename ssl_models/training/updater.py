"""Forward, backward and the optimizer's step, without a read from the device."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.config.shared import RunConfig
from ssl_models.distributed import all_sum
from ssl_models.nn.batch_norm import share_batch_norm
from ssl_models.training.gradient_exchange import PowerSgd, needs_ordered_average, ordered_average, powersgd_rank
from ssl_models.training.hardware import is_compiled
from ssl_models.training.tally import Tally
from ssl_models.weights.files import with_prefix

log = logging.getLogger(__name__)


class Updater:
    """Prepares `model` in place. A step whose loss, gradient or statistics are not finite changes nothing.

    The decision stays on the device: `optimizer` must honour the attribute `found_inf`, as `Lars` and
    torch's fused optimizers do.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        config: RunConfig,
        accumulation_steps: int,
    ) -> None:
        self.accelerator, self.model, self.optimizer = accelerator, model, optimizer
        self.accumulation_steps = accelerator.gradient_accumulation_steps = accumulation_steps
        self.prepared = _prepare(accelerator, model, config)
        self.tally = Tally(accelerator.device)
        self._buffers = _Snapshot(model)
        self._power_sgd = PowerSgd(model, rank) if (rank := powersgd_rank(config)) else None
        self._outputs: list[dict[str, Tensor]] = []

    def backward(self, *inputs: Any) -> None:
        """One micro-batch through the model, whose `forward` returns a dictionary of scalars that holds "loss"."""
        if not self._outputs:
            self._buffers.take()
        exchange = len(self._outputs) == self.accumulation_steps - 1 and self._power_sgd is None
        with nullcontext() if exchange else self.accelerator.no_sync(self.prepared):
            outputs = self.prepared(*inputs)
            self.accelerator.backward(outputs["loss"])
        self._outputs.append({name: value.detach() for name, value in outputs.items()})

    def step(self, learning_rate: float) -> Tensor:
        """Returns, as a boolean on the device, whether the step was applied."""
        if len(self._outputs) != self.accumulation_steps:
            raise RuntimeError(f"a step takes {self.accumulation_steps} micro-batches, not {len(self._outputs)}")
        names = list(self._outputs[0])
        local = torch.stack([torch.stack(list(outputs.values())) for outputs in self._outputs]).mean(0)
        values = all_sum(local) / self.accelerator.num_processes
        self._outputs = []

        scaler, one = self.accelerator.scaler, values.new_ones(())
        scale = one if scaler is None else scaler.scale(one)
        if self._power_sgd is not None:
            self._power_sgd.average(scale)
        if scaler is not None:
            scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([x.grad for x in self.model.parameters() if x.grad is not None])
        buffers = self._buffers.flat()
        checked = [values, *(part for part in buffers if part.is_floating_point())]
        sound = torch.stack([part.isfinite().all() for part in checked]).all()
        applied = sound & norm.isfinite()

        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.found_inf = (~applied).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._buffers.restore_unless(applied, buffers)
        if self._power_sgd is not None:
            self._power_sgd.commit(applied)
        if scaler is not None:
            scaler.update()
        # While the loss scale is still falling, a gradient that overflows is routine.
        failed = ~applied & ~(sound & (scale > 1))
        self.tally.add([*names, "gradient_norm"], torch.cat([values, norm[None]]), applied, failed)
        return applied

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All but the model, as tensors and as JSON. All processes call it."""
        tensors = {
            f"optimizer/{name}/{kind}": tensor
            for name, parameter in self.model.named_parameters()
            for kind, tensor in self.optimizer.state.get(parameter, {}).items()
        }
        if self._power_sgd is not None:
            tensors |= {f"powersgd/{name}": tensor for name, tensor in self._power_sgd.state().items()}
        scaler = self.accelerator.scaler
        return tensors, {"tally": self.tally.state(), "loss_scaler": None if scaler is None else scaler.state_dict()}

    def load_state(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        parameters = dict(self.model.named_parameters())
        for key, tensor in with_prefix(tensors, "optimizer/").items():
            name, _, kind = key.rpartition("/")
            self.optimizer.state[parameters[name]][kind] = tensor.to(parameters[name].device, copy=True)
        if self._power_sgd is not None:
            self._power_sgd.load_state(with_prefix(tensors, "powersgd/"))
        self.tally.load_state(values["tally"])
        if self.accelerator.scaler is not None and values["loss_scaler"]:
            self.accelerator.scaler.load_state_dict(values["loss_scaler"])


def _prepare(accelerator: Accelerator, model: nn.Module, config: RunConfig) -> nn.Module:
    processes = accelerator.num_processes
    model.to(accelerator.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    if processes > 1:
        share_batch_norm(model, processes)
        for buffer in model.buffers():
            dist.broadcast(buffer, 0)
    elif config.gradient_compression in ("fp16", "bf16"):
        log.info(f"One process exchanges no gradients, so --gradient-compression {config.gradient_compression} rests.")
    if is_compiled(accelerator):
        # Splitting the graph at DDP's buckets would cut through the cross-process BatchNorm's backward.
        torch._dynamo.config.optimize_ddp = False
    prepared = accelerator.prepare_model(model)
    if needs_ordered_average(config, accelerator.device.type == "cpu", processes):
        prepared.register_comm_hook(config.gradient_compression, ordered_average)
    return prepared


class _Snapshot:
    """A model's buffers as they were before a step, flat so that a few kernels handle all of them."""

    def __init__(self, model: nn.Module) -> None:
        self._groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        stored = model.state_dict().keys()  # The other buffers are constants.
        for name, buffer in model.named_buffers():
            if name in stored:
                self._groups[buffer.dtype].append(buffer.as_strided((buffer.numel(),), (1,)))
        self._before: list[Tensor] = []

    def flat(self) -> list[Tensor]:
        """Copies of the buffers as they are now, one tensor for each dtype."""
        return [torch.cat(group) for group in self._groups.values()]

    def take(self) -> None:
        self._before = self.flat()

    def restore_unless(self, applied: Tensor, now: list[Tensor]) -> None:
        for group, after, before in zip(self._groups.values(), now, self._before, strict=True):
            kept = torch.where(applied, after, before)
            torch._foreach_copy_(group, list(kept.split([len(buffer) for buffer in group])))
