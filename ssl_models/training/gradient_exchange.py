"""How processes exchange their gradients: DDP's mean, PowerSGD or Adasum."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DDPCommunicationHookType
from torch import Tensor, nn

from ssl_models.core.distributed import all_stack, all_sum, process_count, process_index
from ssl_models.core.settings.training import RunConfig
from ssl_models.weights.files import with_prefix

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MOST_STORED_RESIDUALS = 8


def needs_ordered_average(config: RunConfig, on_cpu: bool, processes: int) -> bool:
    """A ring adds three or more terms in an order that follows DDP's buckets, and those change after a process's
    first step: a resumed run would round differently. torch's bf16 hook, for its part, needs a CUDA build."""
    return on_cpu and processes > 1 and (processes > 2 or config.gradient_compression == "bf16")


def accelerate_hook(config: RunConfig, on_cpu: bool, processes: int) -> DDPCommunicationHookType:
    if config.gradient_compression in _HALVES and not needs_ordered_average(config, on_cpu, processes):
        return DDPCommunicationHookType(config.gradient_compression)
    return DDPCommunicationHookType.NO


def ordered_average(compression: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook that adds the processes' gradients in rank order."""
    gradients = bucket.buffer()
    shares = all_stack((gradients / process_count()).to(_HALVES.get(compression, gradients.dtype)), process_count())
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(gradients.copy_(reduce(torch.add, shares.to(gradients.dtype))))
    return done


def powersgd_rank(config: RunConfig) -> int | None:
    """None without PowerSGD."""
    return (config.powersgd_rank or 4) if config.gradient_compression == "powersgd" else None


class Exchange:
    """DDP averages the gradients during the backward pass, so little is left to do. All processes call each method."""

    by_ddp = True

    def share(self, loss_scale: Tensor) -> None:
        """After the last backward pass, while the gradients are still multiplied by `loss_scale`."""

    def common_norm(self, norm: Tensor) -> Tensor:
        """From this process's gradient norm, one that is the same on all."""
        return norm

    def step(self, optimizer: torch.optim.Optimizer, applied: Tensor) -> None:
        optimizer.step()

    def state(self, optimizer: dict[str, Tensor]) -> dict[str, Tensor]:
        """What a checkpoint holds, given this process's optimizer state."""
        return optimizer

    def state_alone(self, optimizer: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `state`, for the main process when it cannot ask the others. Its optimizer state stands for theirs."""
        return optimizer

    def load_state(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns this process's optimizer state. It may be Adasum's, since one process can continue such a run."""
        each = {key: _own(rows) for key, rows in with_prefix(stored, "each/optimizer/").items()}
        return with_prefix(stored, "optimizer/") | each


def choose_exchange(model: nn.Module, config: RunConfig) -> Exchange:
    if rank := powersgd_rank(config):
        return PowerSgd(model, rank)
    return Adasum(model, config.gradient_compression) if config.merges_steps and process_count() > 1 else Exchange()


def _own(rows: Tensor) -> Tensor:
    """This process's row or, where another number of processes stored them, their mean."""
    return rows[process_index()] if len(rows) == process_count() else rows.mean(0)


class PowerSgd(Exchange):
    """Low-rank gradient averaging with error feedback (Vogels, Karimireddy and Jaggi 2019).

    torch's hook keeps its state by DDP bucket, which cannot be restored; this keeps it by parameter.
    The method is linear, so any number of processes gives the same result.
    """

    by_ddp = False

    def __init__(self, model: nn.Module, rank: int) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.matrices = {
            name: x for name, x in trained.items() if x.ndim > 1 and x.numel() > 2 * rank * (len(x) + x[0].numel())
        }
        self.others = [x for name, x in trained.items() if name not in self.matrices]
        generator = torch.Generator().manual_seed(0)
        self.bases = {
            name: torch.randn(x[0].numel(), rank, generator=generator).to(x) for name, x in self.matrices.items()
        }
        self.residuals = {name: x.new_zeros(len(x), x[0].numel()) for name, x in self.matrices.items()}
        self._proposed: dict[str, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def share(self, loss_scale: Tensor) -> None:
        """Replace each local gradient with the approximate mean."""
        gradients = [_gradient(x) for x in self.matrices.values()]
        exact = [_gradient(x) for x in self.others]
        wanted = [g.flatten(1) / loss_scale + r for g, r in zip(gradients, self.residuals.values(), strict=True)]
        first = _mean([*(m @ basis for m, basis in zip(wanted, self.bases.values(), strict=True)), *exact])
        for gradient, mean in zip(exact, first[len(wanted) :], strict=True):
            gradient.copy_(mean)
        lefts = [torch.linalg.qr(product).Q for product in first[: len(wanted)]]
        rights = _mean([m.T @ left for m, left in zip(wanted, lefts, strict=True)]) if wanted else []
        for name, gradient, matrix, left, right in zip(self.matrices, gradients, wanted, lefts, rights, strict=True):
            sent = left @ right.T
            gradient.copy_((sent * loss_scale).view(gradient.shape))
            # A zero gradient, as behind a zeroed BatchNorm scale, must not wipe the basis.
            length = right.norm(dim=0)
            self._proposed[name] = torch.where(length > 0, right / length, self.bases[name]), matrix - sent

    def step(self, optimizer: torch.optim.Optimizer, applied: Tensor) -> None:
        optimizer.step()
        for name, (basis, residual) in self._proposed.items():
            self.bases[name] = torch.where(applied, basis, self.bases[name])
            self.residuals[name] = torch.where(applied, residual, self.residuals[name])
        self._proposed = {}

    def state(self, optimizer: dict[str, Tensor]) -> dict[str, Tensor]:
        """Only the residuals' mean matters, but each process's own makes a resume bit-exact."""
        count, state = process_count(), {f"powersgd/basis/{name}": basis for name, basis in self.bases.items()}
        for name, own in self.residuals.items():
            rows = all_stack(own, count) if count <= _MOST_STORED_RESIDUALS else all_sum(own)[None] / count
            state[f"powersgd/residual/{name}"] = rows.cpu()
        return optimizer | state

    def state_alone(self, optimizer: dict[str, Tensor]) -> dict[str, Tensor]:
        """One process's residual says little about the mean of several, so those begin again at zero."""
        state = {f"powersgd/basis/{name}": basis for name, basis in self.bases.items()}
        for name, residual in self.residuals.items():
            rows = residual.cpu()[None]
            state[f"powersgd/residual/{name}"] = rows if process_count() == 1 else torch.zeros_like(rows)
        return optimizer | state

    def load_state(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name in self.matrices:
            self.residuals[name].copy_(_own(stored[f"powersgd/residual/{name}"]))
            self.bases[name].copy_(stored[f"powersgd/basis/{name}"])
        return super().load_state(stored)


class Adasum(Exchange):
    """Each process takes its own optimizer step, and the changes are merged (Maleki et al. 2021).

    Orthogonal changes add up, and equal ones average. The processes' optimizer states differ.
    """

    by_ddp = False

    def __init__(self, model: nn.Module, compression: str) -> None:
        self._weights = [x for x in model.parameters() if x.requires_grad]
        self._half = _HALVES.get(compression)

    @torch.no_grad()
    def share(self, loss_scale: Tensor) -> None:
        """A gradient that is not finite on one process becomes so on all, which then skip the step together."""
        gradients = [_gradient(x) for x in self._weights]
        gradients[0].add_(0 * all_sum(nn.utils.get_total_norm(gradients, float("inf"))))

    def common_norm(self, norm: Tensor) -> Tensor:
        return all_sum(norm) / process_count()

    def state(self, optimizer: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"each/{key}": all_stack(x, process_count()).cpu() for key, x in optimizer.items()}

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, applied: Tensor) -> None:
        before = [x.clone() for x in self._weights]
        optimizer.step()
        own = torch.cat([(x - start).flatten() for x, start in zip(self._weights, before, strict=True)])
        changes = all_stack(own.to(self._half or own.dtype), process_count()).to(own.dtype)
        for x, start, rows in zip(self._weights, before, changes.split([x.numel() for x in before], 1), strict=True):
            x.copy_(start + adasum(rows).view(x.shape))


def adasum(rows: Tensor) -> Tensor:
    """(processes, N) -> (N,), in pairs up a binary tree. An odd one out waits for the next level."""
    while len(rows) > 1:
        first, second = rows[: len(rows) // 2 * 2].unflatten(0, (-1, 2)).unbind(1)
        overlap = (first * second).sum(1, keepdim=True)
        a, b = ((overlap / x.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0) for x in (first, second))
        rows = torch.cat([(1 - a / 2) * first + (1 - b / 2) * second, rows[2 * len(first) :]])
    return rows[0]


def _gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _mean(tensors: list[Tensor]) -> list[Tensor]:
    """Over the processes, in one collective."""
    flat = all_sum(torch.cat([tensor.flatten() for tensor in tensors])) / process_count()
    return [part.view(x.shape) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True)]
