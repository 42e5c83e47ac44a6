"""Sums and counts that stay on the device between log steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Tally:
    def __init__(self, device: torch.device) -> None:
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self._names: list[str] = []
        self._sums = torch.zeros((), dtype=self._dtype, device=device)
        self._applied, self._skipped, self._streak, self._longest = torch.zeros(4, dtype=torch.int64, device=device)

    def add(self, names: Sequence[str], values: Tensor, applied: Tensor, failed: Tensor) -> None:
        """A step that was not `applied` stays out of the means. One that `failed` lengthens the streak."""
        self._names = list(names)
        self._sums = self._sums + torch.where(applied, values.to(self._dtype), 0)
        self._applied, self._skipped = self._applied + applied, self._skipped + ~applied
        self._streak = torch.where(applied, 0, self._streak + failed)
        self._longest = torch.maximum(self._longest, self._streak)

    def streaks(self) -> tuple[int, int]:
        """Failed steps in a row: up to now, and the most since `take_means`."""
        return int(self._streak), int(self._longest)

    def take_means(self) -> dict[str, float]:
        """The means of the steps applied since the last call, and "skipped_steps" if there were any."""
        applied, skipped = int(self._applied), int(self._skipped)
        means = dict(zip(self._names, (self._sums / applied).tolist(), strict=True)) if applied else {}
        self._sums, self._applied, self._skipped = map(torch.zeros_like, (self._sums, self._applied, self._skipped))
        self._longest = self._streak
        return {**means, "skipped_steps": skipped} if skipped else means

    def state(self) -> dict[str, Any]:
        counts = [int(count) for count in (self._applied, self._skipped, self._streak, self._longest)]
        return {"names": self._names, "sums": self._sums.tolist(), "counts": counts}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._names, self._sums = state["names"], self._sums.new_tensor(state["sums"])
        self._applied, self._skipped, self._streak, self._longest = self._applied.new_tensor(state["counts"])
