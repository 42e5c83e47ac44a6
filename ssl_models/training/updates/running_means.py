"""The means of a model's outputs over several steps. They stay on the device until they are logged."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Streaks(NamedTuple):
    """How many steps in a row have failed."""

    current: int
    """Up to the last step."""

    longest: int
    """At most, since the means were last taken."""


class RunningMeans:
    """Sums each step's values, and counts the steps that were skipped. Only `add` never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64  # Apple's GPU has no float64.
        self._names: list[str] = []
        self._sums, self._terms = torch.zeros(2, 1, dtype=dtype, device=device)
        self._skipped, self._streak, self._longest_streak = torch.zeros(3, dtype=torch.int64, device=device)

    def add(self, names: Sequence[str], values: Tensor, applied: Tensor, failed: Tensor) -> None:
        """Count one step.

        Args:
            names: What the values are.
            values: (len(names),). Those that are not finite stay out of the means.
            applied: Whether the step changed the weights.
            failed: Whether it lengthens the streak. A step that only lowers the loss scale does not.
        """
        is_finite = values.isfinite()
        self._names = list(names)
        self._sums = self._sums + values.where(is_finite, 0)
        self._terms = self._terms + is_finite
        self._skipped = self._skipped + ~applied
        self._streak = torch.where(applied, 0, self._streak + failed)
        self._longest_streak = torch.maximum(self._longest_streak, self._streak)

    def streaks(self) -> Streaks:
        return Streaks(current=int(self._streak), longest=int(self._longest_streak))

    def take_means(self) -> dict[str, float]:
        """Return the means since the last call, and "skipped_steps" if there were any. Then begin again."""
        columns = zip(self._names, self._sums.tolist(), self._terms.tolist(), strict=True)
        means = {name: total / terms for name, total, terms in columns if terms}
        skipped = int(self._skipped)
        if skipped:
            means["skipped_steps"] = skipped

        self._sums = torch.zeros_like(self._sums)
        self._terms = torch.zeros_like(self._terms)
        self._skipped = torch.zeros_like(self._skipped)
        self._longest_streak = self._streak
        return means

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint holds, as JSON."""
        counts = [int(count) for count in (self._skipped, self._streak, self._longest_streak)]
        return {"names": self._names, "sums": self._sums.tolist(), "terms": self._terms.tolist(), "counts": counts}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._names = state["names"]
        self._sums, self._terms = self._sums.new_tensor([state["sums"], state["terms"]])
        self._skipped, self._streak, self._longest_streak = self._skipped.new_tensor(state["counts"])
