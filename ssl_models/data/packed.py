"""A sequence of byte strings in two allocations."""

from array import array
from collections.abc import Iterable


class PackedBytes:
    """Reading a Python list changes reference counts, so each forked worker would end up with its own copy of it."""

    def __init__(self, items: Iterable[bytes]) -> None:
        self._content, self._ends = bytearray(), array("q", [0])
        for item in items:
            self._content += item
            self._ends.append(len(self._content))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(memoryview(self._content)[self._ends[index] : self._ends[index + 1]])
