"""PowerSGD: low-rank gradient averaging with error feedback (Vogels, Karimireddy and Jaggi 2019)."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssl_models.core.distributed import all_stack, all_sum, process_count
from ssl_models.core.settings.training import RunConfig
from ssl_models.training.updates.gradient_exchange import Exchange, gradient_of, row_of_this_process

_DEFAULT_RANK = 4
_MOST_STORED_RESIDUALS = 8


def powersgd_rank(config: RunConfig) -> int | None:
    """Return the rank of the approximation, or None for a run without PowerSGD."""
    if config.gradient_compression != "powersgd":
        return None
    return config.powersgd_rank or _DEFAULT_RANK


class _Proposal(NamedTuple):
    """The state that one matrix takes on if the step is applied."""

    basis: Tensor
    residual: Tensor


class PowerSgd(Exchange):
    """Sends each large gradient as two thin matrices, and adds what they miss to the next step's.

    The method is linear, so any number of processes gives the same result. torch's hook keeps its state by DDP bucket,
    which cannot be restored; this keeps it by parameter.
    """

    by_ddp = False

    def __init__(self, model: nn.Module, rank: int) -> None:
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._compressed = {name: weight for name, weight in trained.items() if _is_worth_compressing(weight, rank)}
        self._uncompressed = [weight for name, weight in trained.items() if name not in self._compressed]
        self._bases: dict[str, Tensor] = {}
        self._residuals: dict[str, Tensor] = {}
        self._proposals: dict[str, _Proposal] = {}

        generator = torch.Generator().manual_seed(0)
        for name, weight in self._compressed.items():
            columns = weight[0].numel()
            self._bases[name] = torch.randn(columns, rank, generator=generator).to(weight)
            self._residuals[name] = weight.new_zeros(len(weight), columns)

    @torch.no_grad()
    def share(self, loss_scale: Tensor) -> None:
        """Replace each local gradient with the approximate mean, by one step of power iteration."""
        matrices = {
            name: gradient_of(weight).flatten(1) / loss_scale + self._residuals[name]
            for name, weight in self._compressed.items()
        }
        projections = [matrix @ self._bases[name] for name, matrix in matrices.items()]
        exact_gradients = [gradient_of(weight) for weight in self._uncompressed]
        means = _mean_over_processes([*projections, *exact_gradients])
        for gradient, mean in zip(exact_gradients, means[len(projections) :], strict=True):
            gradient.copy_(mean)
        if not matrices:
            return

        lefts = [torch.linalg.qr(projection).Q for projection in means[: len(projections)]]
        rights = _mean_over_processes([matrix.T @ left for matrix, left in zip(matrices.values(), lefts, strict=True)])
        for (name, matrix), left, right in zip(matrices.items(), lefts, rights, strict=True):
            approximation = left @ right.T
            gradient = gradient_of(self._compressed[name])
            gradient.copy_((approximation * loss_scale).view(gradient.shape))
            # A zero gradient, as behind a zeroed BatchNorm scale, must not wipe the basis.
            length = right.norm(dim=0)
            basis = torch.where(length > 0, right / length, self._bases[name])
            self._proposals[name] = _Proposal(basis, residual=matrix - approximation)

    def step(self, optimizer: torch.optim.Optimizer, applied: Tensor) -> None:
        optimizer.step()
        for name, proposal in self._proposals.items():
            self._bases[name] = torch.where(applied, proposal.basis, self._bases[name])
            self._residuals[name] = torch.where(applied, proposal.residual, self._residuals[name])
        self._proposals = {}

    def state(self, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add the bases and residuals. Only the residuals' mean matters, but each process's makes a resume exact."""
        processes = process_count()
        state = optimizer_state | self._stored_bases()
        for name, residual in self._residuals.items():
            if processes <= _MOST_STORED_RESIDUALS:
                rows = all_stack(residual, processes)
            else:
                rows = all_sum(residual)[None] / processes
            state[f"powersgd/residual/{name}"] = rows.cpu()
        return state

    def state_alone(self, optimizer_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add the same. One process's residual says little about the mean of several, so those begin again at zero."""
        state = optimizer_state | self._stored_bases()
        for name, residual in self._residuals.items():
            rows = residual.cpu()[None]
            state[f"powersgd/residual/{name}"] = rows if process_count() == 1 else torch.zeros_like(rows)
        return state

    def load_state(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name in self._compressed:
            self._residuals[name].copy_(row_of_this_process(stored[f"powersgd/residual/{name}"]))
            self._bases[name].copy_(stored[f"powersgd/basis/{name}"])
        return super().load_state(stored)

    def _stored_bases(self) -> dict[str, Tensor]:
        return {f"powersgd/basis/{name}": basis for name, basis in self._bases.items()}


def _is_worth_compressing(weight: Tensor, rank: int) -> bool:
    """Return whether the two thin matrices have less than half the weight's numbers."""
    if weight.ndim < 2:
        return False
    compressed_size = rank * (len(weight) + weight[0].numel())
    return weight.numel() > 2 * compressed_size


def _mean_over_processes(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's mean over the processes, from one collective."""
    flat = all_sum(torch.cat([tensor.flatten() for tensor in tensors])) / process_count()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
