"""A task's classes with their names, stored numbers and colours."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Colour = tuple[int, int, int]

MOST_CLASSES = 1000
WHITE = 255


class LegendEntry(NamedTuple):
    value: int
    """The number that masks store for it."""
    name: str
    colour: Colour | None = None


@dataclass(frozen=True)
class Legend:
    classes: tuple[LegendEntry, ...]
    """In the order of the network's outputs."""
    ignored: tuple[LegendEntry, ...] = ()
    by_colour: bool = False
    """Whether the masks show the colours, and not the numbers."""
    has_soft_edges: bool = False
    """Whether the masks are black and white with grey edges, each pixel of which counts as the nearer of the two."""

    @classmethod
    def numbered(cls, first: int, count: int) -> "Legend":
        return cls(tuple(LegendEntry(value, str(value)) for value in range(first, first + count)))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Legend":
        entries = {
            part: tuple(LegendEntry(value, name, colour and tuple(colour)) for value, name, colour in stored[part])
            for part in ("classes", "ignored")
        }
        return cls(**{**stored, **entries})

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.classes]

    @property
    def values(self) -> np.ndarray:
        return np.array([entry.value for entry in self.classes])

    @cached_property
    def colours(self) -> np.ndarray:
        """(classes, 3) uint8. A class without one has Pascal VOC's for its number."""
        usual = voc_colours(self.values).tolist()
        return np.array([entry.colour or other for entry, other in zip(self.classes, usual, strict=True)], np.uint8)

    def describe(self) -> list[dict[str, Any]]:
        """For other programs."""
        rows = zip(self.classes, self.colours.tolist(), strict=True)
        return [{"name": entry.name, "value": entry.value, "colour": colour} for entry, colour in rows]

    @cached_property
    def lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted numbers or packed colours, and the class of each."""
        found = [*((entry, np.nan) for entry in self.ignored), *((x, at) for at, x in enumerate(self.classes))]
        if self.by_colour:
            places = {int(packed(np.array(entry.colour))): at for entry, at in found if entry.colour}
        elif self.has_soft_edges:
            places = {level: int(2 * level > WHITE) for level in range(WHITE + 1)}
        else:
            places = {entry.value: at for entry, at in found}
        return np.array(sorted(places)), np.array([places[key] for key in sorted(places)], np.float32)


def packed(colours: np.ndarray) -> np.ndarray:
    """(..., 3) -> 0xRRGGBB."""
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def voc_colours(numbers: np.ndarray) -> np.ndarray:
    """PASCAL VOC's palette deals a number's bits to red, green and blue in turn, from their highest bit down."""
    bits = (numbers[..., None] >> np.arange(24)).reshape(*numbers.shape, 8, 3) & 1
    return (bits << np.arange(7, -1, -1)[:, None]).sum(-2).astype(np.uint8)
