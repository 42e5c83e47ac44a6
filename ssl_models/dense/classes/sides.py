"""Classes that name a side, such as left_arm. In a mirror image, each of them becomes its partner."""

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
    """The names that have a side, or may have one, and no certain partner. With any, a mirror makes labels wrong."""


def find_sides(tasks: Sequence[Task]) -> Sides:
    """Find the left and right classes of the tasks, by their names."""
    partners = {}
    unpaired = []
    for task in tasks:
        if task.kind in MASK_KINDS:
            unpaired += [name for name in dict.fromkeys((task.name, task.source)) if _has_side(_words(name))]
        if task.has_classes:
            mirrored, without_partner = _pair_up(task.full_legend.names)
            unpaired += without_partner
            swaps_classes = mirrored != sorted(mirrored)
            if swaps_classes:
                partners[task.name] = tuple(mirrored)
    return Sides(partners, unpaired)


def _pair_up(names: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the index that each name has in a mirror image, and the sided names that lack a partner."""
    spelled = [_words(name) for name in names]
    index_of = {words: index for index, words in enumerate(spelled) if spelled.count(words) == 1}
    mirrored = list(range(len(names)))
    without_partner = []
    for index, words in enumerate(spelled):
        opposite = tuple(_OPPOSITE.get(word, word) for word in words)
        is_a_letter = len("".join(words)) == 1  # In an alphabet, L and R are no sides.
        if _has_side(words) and opposite in index_of and words in index_of and not is_a_letter:
            mirrored[index] = index_of[opposite]
        elif _has_side(words) or _with_other_initial(words) in index_of:
            without_partner.append(names[index])
    return mirrored, without_partner


def _words(name: str) -> _Words:
    """Split a name into lower-case words: LeftArm, left-arm and leftarm all give left and arm."""
    words: list[str] = []
    for word in _WORD.findall(_CAMEL_CASE.sub(" ", name).casefold()):
        if word in _WITHOUT_A_SIDE:
            words.append(word)
        else:
            words += _JOINED_SIDE.sub(r" \g<0> ", word).split()
    return tuple(words)


def _has_side(words: _Words) -> bool:
    return any(word in _OPPOSITE for word in words)


def _with_other_initial(words: _Words) -> _Words | None:
    """Return the name with a first l changed to r or the reverse, or None if it begins otherwise.

    Names that differ only in that letter may be sides, as leye and reye are, or not, as lamp and ramp.
    """
    if not words or words[0][0] not in "lr":
        return None
    first_word = words[0]
    return (_OPPOSITE[first_word[0]] + first_word[1:], *words[1:])
