"""Forward, backward and the optimizer's step, without a read from the device."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.core.distributed import all_sum
from ssl_models.core.errors import UserError
from ssl_models.core.randomness import hash_keys
from ssl_models.core.settings.training import RunConfig
from ssl_models.nn.batch_norm import share_batch_norm
from ssl_models.nn.blocks import find_blocks, recompute_in_backward
from ssl_models.nn.fusion import fold_stems, fuse_norms
from ssl_models.training.compiling import is_compiled, prepare_model
from ssl_models.training.gradient_exchange import (
    choose_exchange,
    needs_ordered_average,
    ordered_average,
)

log = logging.getLogger(__name__)


class _Dispatcher(nn.Module):
    """Reaches any method of a model through `forward`, which alone DDP, autocast and the compiler wrap."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, method: str = "forward") -> Any:
        return getattr(self.model, method)(*inputs)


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
        log.info("--gradient-compression has no effect, as one process exchanges no gradients.")
    if processes == 1 and config.merges_steps:
        log.info("--adasum has no effect, as one process has no steps to merge.")
    if accelerator.device.type == "cuda" and accelerator.mixed_precision != "no":
        fold_stems(model)
    if is_compiled(accelerator):
        fuse_norms(model)
    if config.activation_checkpointing:
        if not (blocks := [x for x in find_blocks(model) if any(weight.requires_grad for weight in x.parameters())]):
            raise UserError("--activation-checkpointing finds no trained blocks in this network. Leave it out.")
        for block in blocks:
            recompute_in_backward(block)
    prepared = prepare_model(_Dispatcher(model), accelerator, accumulation_steps, config.activation_checkpointing)
    if needs_ordered_average(config, accelerator.device.type == "cpu", processes):
        prepared.register_comm_hook(config.gradient_compression, ordered_average)
    return prepared


def skips_on_device(device: torch.device) -> bool:
    """Whether the fused optimizers honour `found_inf` there. On Apple's GPU they ignore it before torch 2.13."""
    return device.type != "mps"


class RunningMeans:
    def __init__(self, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self._names: list[str] = []
        self._sums, self._terms = torch.zeros(2, 1, dtype=dtype, device=device)
        self._skipped, self._streak, self._longest = torch.zeros(3, dtype=torch.int64, device=device)

    def add(self, names: Sequence[str], values: Tensor, applied: Tensor, failed: Tensor) -> None:
        """Values that are not finite stay out of the means. A step that `failed` lengthens the streak."""
        self._names, finite = list(names), values.isfinite()
        self._sums, self._terms = self._sums + values.where(finite, 0), self._terms + finite
        self._skipped = self._skipped + ~applied
        self._streak = torch.where(applied, 0, self._streak + failed)
        self._longest = torch.maximum(self._longest, self._streak)

    def streaks(self) -> tuple[int, int]:
        """Failed steps in a row: up to now, and the most since `take_means`."""
        return int(self._streak), int(self._longest)

    def take_means(self) -> dict[str, float]:
        """The means since the last call, of the values that have any, and "skipped_steps" if there were some."""
        columns = zip(self._names, self._sums.tolist(), self._terms.tolist(), strict=True)
        means, skipped = {name: total / terms for name, total, terms in columns if terms}, int(self._skipped)
        self._sums, self._terms, self._skipped = map(torch.zeros_like, (self._sums, self._terms, self._skipped))
        self._longest = self._streak
        return {**means, "skipped_steps": skipped} if skipped else means

    def state(self) -> dict[str, Any]:
        counts = [int(count) for count in (self._skipped, self._streak, self._longest)]
        return {"names": self._names, "sums": self._sums.tolist(), "terms": self._terms.tolist(), "counts": counts}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._names = state["names"]
        self._sums, self._terms = self._sums.new_tensor([state["sums"], state["terms"]])
        self._skipped, self._streak, self._longest = self._skipped.new_tensor(state["counts"])


class BufferBackup:
    """A model's buffers as they were before a step, flat so that a few kernels handle all of them."""

    def __init__(self, model: nn.Module) -> None:
        self._groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._named: dict[torch.dtype, dict[str, Tensor]] = defaultdict(dict)
        stored = model.state_dict().keys()  # The other buffers are constants.
        for name, buffer in model.named_buffers():
            if name in stored:
                self._named[buffer.dtype][name] = buffer
                self._groups[buffer.dtype].append(buffer.as_strided((buffer.numel(),), (1,)))
        self._before: list[Tensor] = []

    def flat(self) -> list[Tensor]:
        """Copies of the buffers as they are now, one tensor for each dtype."""
        return [torch.cat(group) for group in self._groups.values()]

    def take(self) -> None:
        self._before = self.flat()

    def by_name(self, as_taken: bool) -> dict[str, Tensor]:
        """The buffers in their own shapes: as they were at the last `take`, or else as they are."""
        found = {}
        for named, values in zip(self._named.values(), self._before if as_taken else self.flat(), strict=True):
            parts = values.split([buffer.numel() for buffer in named.values()])
            for (name, buffer), part in zip(named.items(), parts, strict=True):
                found[name] = part.as_strided(buffer.shape, buffer.stride())
        return found

    def restore_unless(self, applied: Tensor, now: list[Tensor]) -> None:
        self._write([torch.where(applied, after, before) for after, before in zip(now, self._before, strict=True)])

    def restore(self) -> None:
        self._write(self._before)

    def _write(self, flat: list[Tensor]) -> None:
        for group, values in zip(self._groups.values(), flat, strict=True):
            torch._foreach_copy_(group, list(values.split([len(buffer) for buffer in group])))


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
        self.prepared = prepare_for_training(accelerator, model, config, accumulation_steps)
        self.means, self.epoch_means = RunningMeans(accelerator.device), RunningMeans(accelerator.device)
        self._buffers, self._max_norm = BufferBackup(model), config.max_gradient_norm
        self._is_compiled = is_compiled(accelerator)
        self._exchange = choose_exchange(model, config)
        self._outputs: list[dict[str, Tensor]] = []
        self._seed = 0
        self._is_in_step = False
        self.outputs: dict[str, Tensor] = {}
        """The last step's, as means over its micro-batches and processes."""

    def begin_step(self) -> None:
        """Keep the buffers as they are before the step's first forward pass. Until `step`, more calls do nothing."""
        if not self._is_in_step:
            self._buffers.take()
            self._is_in_step = True

    def backward(self, *inputs: Any) -> None:
        """One micro-batch through the model, whose `forward` returns a dictionary of scalars that holds "loss"."""
        if not self._outputs and self._is_compiled:  # Otherwise this would only import the compiler, in seconds.
            torch.compiler.cudagraph_mark_step_begin()
        self.begin_step()
        with self._exchanging(len(self._outputs) == self.accumulation_steps - 1):
            outputs = self.forward(*inputs)
            self.accelerator.backward(outputs["loss"])
        self._outputs.append({name: value.detach() for name, value in outputs.items()})

    def backward_whole(self, micro_batches: Sequence[Callable[[], tuple[Any, ...]]]) -> None:
        """The gradient of one loss over all micro-batches, in the memory of one (Gao et al. 2021).

        `model(*inputs, stage="embed")` gives "features", equally many rows for each micro-batch, and `model(features,
        stage="loss")` the scalars. Each of `micro_batches` makes one micro-batch's inputs, the same at every call.
        """
        self._seed = torch.initial_seed()
        if len(micro_batches) == 1:
            return self.backward(*micro_batches[0]())
        self.begin_step()
        embed = partial(self._embed, micro_batches)
        with self._exchanging(False):
            # Detached, and not under no_grad: that would compile a second graph, free to draw other dropout masks.
            later = [embed(index).detach() for index in range(1, len(micro_batches))]
            self._buffers.restore()  # Those count when they are replayed.
            first = embed(0)  # This one keeps its graph, and needs no replay.
        replays = first.requires_grad
        features = torch.cat([first.detach(), *later]).requires_grad_(replays)
        with self._exchanging(not replays):
            outputs = self.forward(features, method="loss")
            scaler = self.accelerator.scaler
            loss = outputs["loss"] if scaler is None else scaler.scale(outputs["loss"])
            if not replays:
                loss.backward()
        if replays:
            self._replay(loss, features, first, embed)
        self._outputs = [{name: value.detach() for name, value in outputs.items()}] * len(micro_batches)

    def _embed(self, micro_batches: Sequence[Callable[[], tuple[Any, ...]]], index: int) -> Tensor:
        torch.manual_seed(hash_keys(self._seed, index)[0])
        return self.forward(*micro_batches[index](), method="embed")

    def forward_again(self, micro_batches: Sequence[Callable[[], tuple[Any, ...]]]) -> dict[str, Tensor]:
        """The scalars for the inputs of the last `backward_whole`, with its random draws. No statistics change."""
        self._buffers.take()
        # A compiled model keeps its gradients on, and so its graph, for the reason given in `backward_whole`.
        with self._exchanging(False), torch.set_grad_enabled(self._is_compiled):
            if len(micro_batches) == 1:
                if self._is_compiled:
                    torch.compiler.cudagraph_mark_step_begin()
                torch.manual_seed(self._seed)
                outputs = self.forward(*micro_batches[0]())
            else:
                features = torch.cat(
                    [self._embed(micro_batches, index).detach() for index in range(len(micro_batches))]
                )
                outputs = self.forward(features.requires_grad_(self._is_compiled), method="loss")
        self._buffers.restore()
        return {name: value.detach() for name, value in outputs.items()}

    def _replay(self, loss: Tensor, features: Tensor, first: Tensor, embed: Callable[[int], Tensor]) -> None:
        trained = [x for x in self.model.parameters() if x.requires_grad]
        cached, *gradients = torch.autograd.grad(loss, [features, *trained], allow_unused=True)
        head = {x: gradient for x, gradient in zip(trained, gradients, strict=True) if gradient is not None}
        shares = cached.split(len(first))
        with self._exchanging(False):
            first.backward(shares[0])
            for index in range(1, len(shares) - 1):
                embed(index).backward(shares[index])
        with self._exchanging(True):
            # DDP exchanges once every parameter has had a gradient in this pass, so the head's arrive only now.
            torch.autograd.backward([embed(len(shares) - 1), *head], [shares[-1], *head.values()])

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.prepared(*inputs, **options)

    def _exchanging(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last and self._exchange.by_ddp else self.accelerator.no_sync(self.prepared)

    def step(self, scheduled: Mapping[str, float]) -> Tensor:
        """Returns, as a boolean on the device, whether the step was applied. `scheduled` comes from a `Schedule`."""
        if len(self._outputs) != self.accumulation_steps:
            raise RuntimeError(f"a step takes {self.accumulation_steps} micro-batches, not {len(self._outputs)}")
        self._is_in_step = False
        names = list(self._outputs[0])
        local = torch.stack([torch.stack(list(outputs.values())) for outputs in self._outputs]).mean(0)
        values = all_sum(local) / self.accelerator.num_processes
        self._outputs, self.outputs = [], dict(zip(names, values.unbind(), strict=True))

        scaler, one = self.accelerator.scaler, values.new_ones(())
        scale = one if scaler is None else scaler.scale(one)
        self._exchange.share(scale)
        if scaler is not None:
            scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([x.grad for x in self.model.parameters() if x.grad is not None])
        if self._max_norm is not None:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), self._max_norm, norm)
        norm = self._exchange.common_norm(norm)
        buffers = self._buffers.flat()
        checked = [values, *(tensor for tensor in buffers if tensor.is_floating_point())]
        is_finite = torch.stack([tensor.isfinite().all() for tensor in checked]).all()
        applied = is_finite & norm.isfinite()

        for group in self.optimizer.param_groups:
            group["lr"] = scheduled[group["rate"]] * group["rate_share"]
            if "weight_decay" in scheduled and not group["is_spared"]:
                group["weight_decay"] = scheduled["weight_decay"]
        self.optimizer.found_inf = (~applied).float()  # type: ignore[attr-defined]
        if skips_on_device(self.accelerator.device) or applied:
            self._exchange.step(self.optimizer, applied)
        self.optimizer.zero_grad()
        self._buffers.restore_unless(applied, buffers)
        if scaler is not None:
            scaler.update()
        # While the loss scale is still falling, a gradient that overflows is routine.
        failed = ~applied & ~(is_finite & (scale > 1))
        self.means.add([*names, "gradient_norm"], torch.cat([values, norm[None]]), applied, failed)
        self.epoch_means.add(names, values, applied, failed)
        return applied

    def model_state(self) -> dict[str, Tensor]:
        """The model's tensors after the last finished step, also while the next one's passes change its buffers."""
        return self.model.state_dict() | self._buffers.by_name(as_taken=self._is_in_step)

    def state(self, alone: bool = False) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All but the model, as tensors and as JSON. All processes call it, unless the main one does `alone`."""
        tensors = {
            f"optimizer/{name}/{kind}": tensor
            for name, parameter in self.model.named_parameters()
            for kind, tensor in self.optimizer.state.get(parameter, {}).items()
        }
        scaler = self.accelerator.scaler
        return self._exchange.state_alone(tensors) if alone else self._exchange.state(tensors), {
            "tally": self.means.state(),
            "epoch_tally": self.epoch_means.state(),
            "loss_scaler": None if scaler is None else scaler.state_dict(),
        }

    def load_state(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        parameters = dict(self.model.named_parameters())
        for key, tensor in self._exchange.load_state(tensors).items():
            name, _, kind = key.rpartition("/")
            weight = parameters[name]
            # Fused kernels walk raw memory, so a state needs its weight's layout, which may be channels-last.
            fresh = torch.empty_like(weight if tensor.shape == weight.shape else tensor, device=weight.device)
            self.optimizer.state[weight][kind] = fresh.copy_(tensor)
        self.means.load_state(values["tally"])
        self.epoch_means.load_state(values["epoch_tally"])
        if self.accelerator.scaler is not None and values["loss_scaler"]:
            self.accelerator.scaler.load_state_dict(values["loss_scaler"])
