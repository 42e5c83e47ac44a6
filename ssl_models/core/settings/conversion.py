"""Convert a value from a YAML file or a Python call to the type that its setting declares.

YAML's own guesses are not used: they take `1e-4` for text, `010` for eight and `2024-05-01` for a date. A value that
does not fit raises a ValueError whose text completes the sentence "NAME must be ...".
"""

import os
import re
from decimal import Decimal, InvalidOperation
from functools import reduce
from operator import or_
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import yaml

from ssl_models.core.errors import UserError
from ssl_models.core.settings.fields import is_union, leaves, types_when_set

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS_FOR_NONE = ("", "~", "null", "none")

_BETWEEN_NUMBERS = re.compile(r",|(?<=\d)-|[xX\u00d7]")
"""A list of any length may be written as papers write a network's widths, 2048-4096-8192, or a size, 448x576."""

_LARGEST_EXPONENT = 18
"""Keeps a text such as 1e999999999 from becoming an integer that fills the memory."""


def convert(node: yaml.Node, hint: Any) -> Any:
    """Return the value of a YAML node as the type `hint`."""
    if is_union(hint):
        is_unquoted_text = isinstance(node, yaml.ScalarNode) and not node.style
        if is_unquoted_text and node.value.lower() in _WORDS_FOR_NONE:
            return None
        hint = _member_of_union(hint, str(node.value))
    if get_origin(hint) is tuple:
        return _convert_tuple(node, get_args(hint))
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("one value, not a list")
    return _convert_text(node.value, hint)


def convert_value(value: Any, hint: Any) -> Any:
    """Return what a Python caller gave as the type `hint`.

    Where a list is wanted, one value stands for a list of one, and a text for the list of its words.
    """
    if value is None and is_union(hint) and NoneType in get_args(hint):
        return None
    if hasattr(value, "tolist"):  # From NumPy or torch.
        value = value.tolist()
    types = types_when_set(hint)
    if get_origin(types[0]) is tuple and not isinstance(value, list | tuple):
        node = _as_node(value.split() if isinstance(value, str) else [value], whole=value)
    else:
        node = _as_node(value, whole=value)
    # Without None among the types, the text "none" stays a text.
    return convert(node, reduce(or_, types))


def check_types(cls: type) -> None:
    """Refuse a config class with a setting of a type that a run's `config.yaml` could not hold."""
    for field, hint in leaves(cls):
        if not _can_be_stored(hint):
            raise UserError(
                f"The setting {field.name} is declared as {hint}, which a run cannot store. Declare it as str, int, "
                "float, bool, a Literal or a tuple of these. Any of them may also allow None."
            )


def is_number(text: str) -> bool:
    """Return whether `text` is a number, such as "-3", "1e-4" or "inf"."""
    try:
        float(text)
    except ValueError:
        return False
    return True


def _can_be_stored(hint: Any) -> bool:
    if is_union(hint) or get_origin(hint) is tuple:
        return all(map(_can_be_stored, get_args(hint)))
    return hint in (str, int, float, bool, NoneType, Ellipsis) or get_origin(hint) is Literal


def _as_node(value: Any, whole: Any) -> yaml.Node:
    """Return a Python value, or a flat list of them, as the node that a file would give. A message names `whole`."""
    is_list = isinstance(value, list | tuple)
    nodes = []
    for item in value if is_list else [value]:
        if not isinstance(item, str | os.PathLike | int | float):
            given = "None" if whole is None else type(whole).__name__
            raise ValueError(f"a number, a text or a path, not {given}")
        text = os.fsdecode(item) if isinstance(item, os.PathLike) else str(item)
        nodes.append(yaml.ScalarNode("", text))
    return yaml.SequenceNode("", nodes) if is_list else nodes[0]


def _member_of_union(hint: Any, text: str) -> Any:
    """Return the Literal that has `text` as a choice, as in `int | Literal["all"]`, or else the union's first type."""
    first_type, *other_types = types_when_set(hint)
    word = text.strip().lower()
    return next((other for other in other_types if word in get_args(other)), first_type)


def _convert_tuple(node: yaml.Node, item_types: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a tuple from a YAML list, or from one text such as `(0.3, 1)`."""
    has_any_length = Ellipsis in item_types
    if not isinstance(node, yaml.ScalarNode):
        texts = [item.value if isinstance(item, yaml.ScalarNode) else "?" for item in node.value]
    elif has_any_length and item_types[0] is not str:
        texts = _BETWEEN_NUMBERS.sub(" ", node.value.strip("()")).split()
    else:
        texts = node.value.strip("()").replace(",", " ").split()

    if has_any_length:
        return tuple(_convert_text(text, item_types[0]) for text in texts)
    if len(texts) != len(item_types):
        raise ValueError(f"a list of {len(item_types)} numbers with decimal points, not {len(texts)}")
    return tuple(map(_convert_text, texts, item_types))


def _convert_text(text: str, hint: Any) -> Any:
    """Return one text as a str, a bool, one of a Literal's choices, a float or an int."""
    if hint is str:
        return text
    word = text.strip().lower()
    if hint is bool:
        if word not in _BOOLEANS:
            raise ValueError(f"true or false, not {text!r}")
        return _BOOLEANS[word]
    if get_origin(hint) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(hint)}
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}, not {text!r}")
        return choices[word]

    try:
        number = Decimal(word)  # Unlike `int` it reads 1e4, and unlike `float` it keeps every digit.
    except InvalidOperation:
        raise ValueError(f"a number such as 1000, 0.5 or 1e-4, not {text!r}") from None
    if hint is float:
        return float(number)
    if not number.is_finite() or number.adjusted() > _LARGEST_EXPONENT or number != number.to_integral_value():
        raise ValueError(f"a whole number, not {text!r}")
    return int(number)
