"""Sums and counts that stay on the device between log steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Tally:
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
