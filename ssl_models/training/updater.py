"""Forward, backward and the optimizer's step, without a read from the device."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.config.shared import RunConfig
from ssl_models.data.randomness import hash_keys
from ssl_models.distributed import all_sum
from ssl_models.training.gradient_exchange import choose_exchange
from ssl_models.training.preparing import prepare_for_training
from ssl_models.training.snapshot import Snapshot
from ssl_models.training.tally import Tally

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
        self.prepared = prepare_for_training(accelerator, model, config, accumulation_steps)
        self.tally, self.epoch_tally = Tally(accelerator.device), Tally(accelerator.device)
        self._buffers, self._max_norm = Snapshot(model), config.max_gradient_norm
        self._exchange = choose_exchange(model, config)
        self._outputs: list[dict[str, Tensor]] = []

    def backward(self, *inputs: Any) -> None:
        """One micro-batch through the model, whose `forward` returns a dictionary of scalars that holds "loss"."""
        if not self._outputs:
            torch.compiler.cudagraph_mark_step_begin()
            self._buffers.take()
        with self._exchanging(len(self._outputs) == self.accumulation_steps - 1):
            outputs = self.forward(*inputs)
            self.accelerator.backward(outputs["loss"])
        self._outputs.append({name: value.detach() for name, value in outputs.items()})

    def backward_whole(self, parts: Sequence[Callable[[], Tensor]]) -> None:
        """The gradient of one loss over all micro-batches, in the memory of one (Gao et al. 2021).

        `model(images, stage="embed")` gives "features" with a row for each sample, and `model(features, stage="loss")`
        the scalars. Each of `parts` makes one micro-batch's images, the same at every call.
        """
        if len(parts) == 1:
            return self.backward(parts[0]())
        self._buffers.take()
        first_seed = torch.initial_seed()

        def embed(index: int) -> Tensor:
            torch.manual_seed(hash_keys(first_seed, index)[0])
            return self.forward(parts[index](), stage="embed")["features"]

        with self._exchanging(False):
            # Detached, and not under no_grad: that would compile a second graph, free to draw other dropout masks.
            later = [embed(index).detach() for index in range(1, len(parts))]
            self._buffers.restore()  # Those count when they are replayed.
            first = embed(0)  # This one keeps its graph, and needs no replay.
        replays = first.requires_grad
        features = torch.cat([first.detach(), *later]).requires_grad_(replays)
        with self._exchanging(not replays):
            outputs = self.forward(features, stage="loss")
            scaler = self.accelerator.scaler
            loss = outputs["loss"] if scaler is None else scaler.scale(outputs["loss"])
            if not replays:
                loss.backward()
        if replays:
            self._replay(loss, features, first, embed)
        self._outputs = [{name: value.detach() for name, value in outputs.items()}] * len(parts)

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

    def forward(self, *inputs: Any, **options: Any) -> dict[str, Tensor]:
        return self.prepared(*inputs, **options)

    def _exchanging(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last and self._exchange.by_ddp else self.accelerator.no_sync(self.prepared)

    def step(self, rates: Mapping[str, float]) -> Tensor:
        """Returns, as a boolean on the device, whether the step was applied. `rates` come from a `Schedule`."""
        if len(self._outputs) != self.accumulation_steps:
            raise RuntimeError(f"a step takes {self.accumulation_steps} micro-batches, not {len(self._outputs)}")
        names = list(self._outputs[0])
        local = torch.stack([torch.stack(list(outputs.values())) for outputs in self._outputs]).mean(0)
        values = all_sum(local) / self.accelerator.num_processes
        self._outputs = []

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
        checked = [values, *(part for part in buffers if part.is_floating_point())]
        sound = torch.stack([part.isfinite().all() for part in checked]).all()
        applied = sound & norm.isfinite()

        for group in self.optimizer.param_groups:
            group["lr"] = rates[group["rate"]] * group["rate_share"]
        self.optimizer.found_inf = (~applied).float()  # type: ignore[attr-defined]
        self._exchange.step(self.optimizer, applied)
        self.optimizer.zero_grad()
        self._buffers.restore_unless(applied, buffers)
        if scaler is not None:
            scaler.update()
        # While the loss scale is still falling, a gradient that overflows is routine.
        failed = ~applied & ~(sound & (scale > 1))
        self.tally.add([*names, "gradient_norm"], torch.cat([values, norm[None]]), applied, failed)
        self.epoch_tally.add(names, values, applied, failed)
        return applied

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All but the model, as tensors and as JSON. All processes call it."""
        tensors = {
            f"optimizer/{name}/{kind}": tensor
            for name, parameter in self.model.named_parameters()
            for kind, tensor in self.optimizer.state.get(parameter, {}).items()
        }
        scaler = self.accelerator.scaler
        return self._exchange.state(tensors), {
            "tally": self.tally.state(),
            "epoch_tally": self.epoch_tally.state(),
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
        self.tally.load_state(values["tally"])
        if "epoch_tally" in values:
            self.epoch_tally.load_state(values["epoch_tally"])
        if self.accelerator.scaler is not None and values["loss_scaler"]:
            self.accelerator.scaler.load_state_dict(values["loss_scaler"])
