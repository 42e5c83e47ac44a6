"""Classes that name a side, such as left_arm. In a mirror image each of them is its partner."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ssl_models.dense.tasks import MASK_KINDS, Task

_PAIRS = (("left", "right"), ("l", "r"), ("lt", "rt"), ("lh", "rh"), ("links", "rechts"), ("gauche", "droite"))
_OPPOSITE = dict(_PAIRS) | {right: left for left, right in _PAIRS}
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_JOINED_SIDE = re.compile(r"^(left|right)(?=.)|(?<=...)(left|right)$")
_WITHOUT_A_SIDE = ("upright", "copyright", "outright", "leftover", "leftovers")

_Words = tuple[str, ...]


class Sides(NamedTuple):
    """What a mirror does to the labels of some tasks."""

    partners: dict[str, tuple[int, ...]]
    """For each task with a left and a right class, the class that each of its classes becomes."""
    unpaired: list[str]
    """The names that have a side, or may have one, and no certain partner. No mirror image has right labels."""


def find_sides(tasks: Sequence[Task]) -> Sides:
    partners = {}
    unpaired = []
    for task in tasks:
        if task.kind in MASK_KINDS:
            unpaired += [name for name in dict.fromkeys((task.name, task.source)) if _has_side(_words(name))]
        if task.has_classes:
            mirrored, lone = _pair_up(task.full_legend.names)
            unpaired += lone
            if mirrored != sorted(mirrored):
                partners[task.name] = tuple(mirrored)
    return Sides(partners, unpaired)


def _pair_up(names: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the index of each name's partner, or its own, and the names that lack a partner."""
    spelled = [_words(name) for name in names]
    places = {words: at for at, words in enumerate(spelled) if spelled.count(words) == 1}
    mirrored = list(range(len(names)))
    lone = []
    for at, words in enumerate(spelled):
        opposite = tuple(_OPPOSITE.get(word, word) for word in words)
        is_a_letter = len("".join(words)) == 1  # As in an alphabet.
        if _has_side(words) and opposite in places and words in places and not is_a_letter:
            mirrored[at] = places[opposite]
        elif _has_side(words) or _with_other_initial(words) in places:
            lone.append(names[at])
    return mirrored, lone


def _words(name: str) -> _Words:
    """LeftArm, left-arm and leftarm all give left and arm."""
    words: list[str] = []
    for word in _WORD.findall(_CAMEL_CASE.sub(" ", name).casefold()):
        words += [word] if word in _WITHOUT_A_SIDE else _JOINED_SIDE.sub(r" \g<0> ", word).split()
    return tuple(words)


def _has_side(words: _Words) -> bool:
    return not _OPPOSITE.keys().isdisjoint(words)


def _with_other_initial(words: _Words) -> _Words | None:
    """Names that differ only in a first l or r may be sides, as leye and reye are, or not, as lamp and ramp."""
    if not words or words[0][0] not in "lr":
        return None
    return (_OPPOSITE[words[0][0]] + words[0][1:], *words[1:])
