"""A task's classes, with their names, the numbers that masks store for them, and their colours."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Colour = tuple[int, int, int]

MOST_CLASSES = 1000
WHITE = 255


class LegendEntry(NamedTuple):
    """One class, or one value that is ignored."""

    value: int
    """The number that masks store for it."""
    name: str
    colour: Colour | None = None


@dataclass(frozen=True)
class Legend:
    """What each number or colour of a task's masks stands for. It is stored with the weights."""

    classes: tuple[LegendEntry, ...]
    """The classes, in the order of the network's outputs."""
    ignored: tuple[LegendEntry, ...] = ()
    """The entries that mark unlabelled pixels."""
    by_colour: bool = False
    """Whether the masks show the colours, and not the numbers."""
    has_soft_edges: bool = False
    """Whether the masks are black and white with grey edges, each pixel of which counts as the nearer of the two."""

    @classmethod
    def numbered(cls, first: int, count: int) -> "Legend":
        """Return a legend of `count` consecutive numbers from `first` on, each of which is its own name."""
        return cls(tuple(LegendEntry(value, str(value)) for value in range(first, first + count)))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Legend":
        """Rebuild a legend from its fields as JSON holds them, with lists in place of tuples."""
        entries = {part: _entries_from_json(stored[part]) for part in ("classes", "ignored")}
        return cls(**{**stored, **entries})

    @property
    def names(self) -> list[str]:
        """The name of each class."""
        return [entry.name for entry in self.classes]

    @property
    def values(self) -> np.ndarray:
        """The number that masks store for each class."""
        return np.array([entry.value for entry in self.classes])

    @cached_property
    def colours(self) -> np.ndarray:
        """The (classes, 3) uint8 colours. A class without one has Pascal VOC's colour for its number."""
        defaults = voc_colours(self.values).tolist()
        colours = [entry.colour or default for entry, default in zip(self.classes, defaults, strict=True)]
        return np.array(colours, np.uint8)

    def describe(self) -> list[dict[str, Any]]:
        """Return each class's name, stored number and colour, as JSON for other programs."""
        rows = zip(self.classes, self.colours.tolist(), strict=True)
        return [{"name": entry.name, "value": entry.value, "colour": colour} for entry, colour in rows]

    @cached_property
    def lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted numbers or packed colours that masks may hold, and the class index of each (NaN if ignored)."""
        # The classes come last, so that a class wins over an ignored entry of the same colour.
        meanings = [(entry, np.nan) for entry in self.ignored]
        meanings += [(entry, index) for index, entry in enumerate(self.classes)]
        if self.by_colour:
            class_of = {int(packed(np.array(entry.colour))): index for entry, index in meanings if entry.colour}
        elif self.has_soft_edges:
            class_of = {level: 1 if level > WHITE / 2 else 0 for level in range(WHITE + 1)}
        else:
            class_of = {entry.value: index for entry, index in meanings}
        keys = sorted(class_of)
        return np.array(keys), np.array([class_of[key] for key in keys], np.float32)


def packed(colours: np.ndarray) -> np.ndarray:
    """Pack (..., 3) colours into (...) integers of the form 0xRRGGBB."""
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def voc_colours(numbers: np.ndarray) -> np.ndarray:
    """Return the (..., 3) uint8 colours of class numbers in PASCAL VOC's palette.

    The palette deals a number's bits to red, green and blue in turn, and fills each from its highest bit down.
    """
    bits = (numbers[..., None] >> np.arange(24)).reshape(*numbers.shape, 8, 3) & 1
    shifts = np.arange(7, -1, -1)[:, None]
    return (bits << shifts).sum(-2).astype(np.uint8)


def _entries_from_json(rows: Iterable[Any]) -> tuple[LegendEntry, ...]:
    return tuple(LegendEntry(value, name, colour and tuple(colour)) for value, name, colour in rows)
