"""Muon, with batched products that never read a value back to the host."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from ssl_models.core.settings.optimizer import ADAM_BETA2

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 3
"""The authors take five. Three learn as well here, at three fifths of the cost."""

_SMALLEST_RADIUS_PER_ELEMENT = 0.01
"""A matrix that starts smaller than this root mean square, as one of zeros does, moves as if it had it."""
_SMALLEST_NORM = 1e-30
"""Stands for a norm of zero, by which nothing can be divided."""
_ADAM_EPS = 1e-8


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return (N, R, C) matrices with their singular values moved towards 1, by Newton-Schulz iterations.

    An iteration is X <- P X, with P = a + b A + c A^2 and A = X X^T. All P and A commute, so the iterations here work
    on those small squares alone, and X is multiplied only once. For a 3x3 kernel that halves the cost.

    Args:
        matrices: (N, R, C). One of zeros stays zero.
        dtype: The precision of the products and of the result. Unset: that of `matrices`.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    scaled = (matrices / _norms(matrices)).to(dtype or matrices.dtype)
    gram = scaled @ scaled.mT
    polynomial = _polynomial(gram)
    product = polynomial
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = _polynomial(gram)
        product = polynomial @ product
    return product @ scaled


class Muon(torch.optim.Optimizer):
    """Nesterov momentum that is orthogonalised for each matrix (Jordan et al. 2024), and AdamW for other parameters.

    A kernel counts as the matrix of its outputs by all else. Each matrix has a radius, which is its first norm. A step
    has the length `lr` * radius, and a matrix that it takes beyond its radius is scaled back, much as in Hyperball
    (Wen et al. 2026). So the learning rate is the share by which a matrix moves, and no weight grows without bound.

    AdamW takes vectors, and all parameters of a group whose "no_decay" is true, at `adam_share` of the learning rate.
    Under autocast the products have its precision. As with torch's fused optimizers, a step changes nothing while the
    attribute `found_inf` holds 1.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        adam_share: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "adam_share": adam_share, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "no_decay": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            matrices: list[Tensor] = []
            others: list[Tensor] = []
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                is_matrix = 1 < len(torch.atleast_1d(weight)) < weight.numel() and not group["no_decay"]
                (matrices if is_matrix else others).append(weight)
            if matrices:
                self._update_matrices(matrices, group)
            if others:
                self._update_with_adamw(others, group)
        return loss

    @property
    def _skipped(self) -> Tensor | None:
        return getattr(self, "found_inf", None)

    @torch.no_grad()
    def _update_matrices(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for weight in weights:
            by_shape[len(weight), weight[0].numel()].append(weight)
        weights = [weight for members in by_shape.values() for weight in members]
        states = [self._matrix_state(weight) for weight in weights]
        radii = torch.stack([state["radius"] for state in states])

        # One buffer holds the directions of each shape, in their weights' layout. Channels-last only reorders the
        # columns, which orthogonalisation does not notice. A skipped step leaves the directions at zero.
        batches = [members[0].new_zeros(len(members), *shape) for shape, members in by_shape.items()]
        rows = [row for batch in batches for row in batch]
        directions = [row.as_strided(weight.shape, weight.stride()) for row, weight in zip(rows, weights, strict=True)]
        gradients = [weight.grad for weight in weights]
        velocities = [state["velocity"] for state in states]
        self._descend(directions, gradients, lr=1.0, velocities=velocities, momentum=group["momentum"])

        dtype = _autocast_dtype(radii)
        for batch, batch_radii in zip(batches, radii.split([len(batch) for batch in batches]), strict=True):
            batch.copy_(orthogonalize(batch, dtype))
            batch.mul_(-batch_radii[:, None, None] / _norms(batch))  # The descent above has reversed the sign.
        self._descend(weights, directions, lr=group["lr"], weight_decay=group["weight_decay"])
        self._keep_within(weights, radii)

    def _descend(
        self,
        values: list[Tensor],
        gradients: list[Any],
        lr: float,
        velocities: list[Any] | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        """Take a step of torch's fused SGD on `values`, unless it is skipped. Any momentum is Nesterov's."""
        sgd(
            values,
            gradients,
            velocities if velocities and momentum else [None] * len(values),
            fused=True,
            found_inf=self._skipped,
            weight_decay=weight_decay,
            momentum=momentum,
            lr=lr,
            dampening=0.0,
            nesterov=momentum > 0,
            maximize=False,
        )

    def _keep_within(self, weights: list[Tensor], radii: Tensor) -> None:
        """Scale each weight that has outgrown its radius back to it."""
        factors = (radii / torch.stack(torch._foreach_norm(weights))).clamp(max=1)
        if self._skipped is not None:
            factors = torch.where(self._skipped > 0, 1, factors)  # Rounding can leave a weight just outside.
        torch._foreach_mul_(weights, list(factors.unbind()))

    def _matrix_state(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
            state["radius"] = weight.norm().clamp(min=_SMALLEST_RADIUS_PER_ELEMENT * math.sqrt(weight.numel()))
        return state

    @torch.no_grad()
    def _update_with_adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
        adamw(
            weights,
            [weight.grad for weight in weights if weight.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=self._skipped,
            amsgrad=False,
            beta1=float(group["momentum"]),
            beta2=ADAM_BETA2,
            lr=group["lr"] * group["adam_share"],
            weight_decay=group["weight_decay"],
            eps=_ADAM_EPS,
            maximize=False,
        )


def _polynomial(gram: Tensor) -> Tensor:
    """Return a + b A + c A^2 for the (N, R, R) matrices A."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    return polynomial


def _norms(matrices: Tensor) -> Tensor:
    """Return the (N, 1, 1) Frobenius norms of (N, R, C) matrices, none of them zero."""
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM)


def _autocast_dtype(example: Tensor) -> torch.dtype | None:
    """Return the precision that autocast gives to products of tensors like `example`, or None if it leaves them."""
    device_type = example.device.type
    if example.dtype == torch.float32 and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None
