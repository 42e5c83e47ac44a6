"""Tools to declare, list and check settings.

Settings are declared in groups, as frozen dataclasses, and named flat: one name, one flag, one YAML key. A field's
docstring is its help text, and the type `tyro.conf.Suppress[...]` leaves it without a flag. Its metadata may hold:

- `FREE` or `UNUSED`, which are described below.
- "alone": the value that its flag has when it is given without one.
- "continues": the name of another setting. This one is then a list of that flag's values after the first.
- "one_by_one": True for a list of numbers in which `1-3` must be refused, since it could be meant as a range.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import tyro

from ssl_models.core.errors import UserError

C = TypeVar("C")

FREE = {"free": True}
"""Field metadata for a setting that cannot change the trained weights, and so may change on a resume."""

UNUSED = {"unused": True}
"""Field metadata for an inherited setting that means nothing to a script. It then has no key, and keeps its default."""


def flag(name: str) -> str:
    """Return a setting's flag: `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")


def leaves(cls: Any) -> Iterator[tuple[Field[Any], Any]]:
    """Yield the field and the type of every setting in a config class and its groups, except the `UNUSED` ones."""
    hints = get_type_hints(cls)
    for field in fields(cls):
        hint = hints[field.name]
        if is_dataclass(hint):
            yield from leaves(hint)
        elif not field.metadata.get("unused"):
            yield field, hint


def flag_types(cls: Any) -> dict[str, Any]:
    """Return the type of each setting that can be given on the command line, by the setting's name."""
    hints = get_type_hints(cls)
    types: dict[str, Any] = {}
    for field in fields(cls):
        hint = hints[field.name]
        if is_dataclass(hint):
            types |= flag_types(hint)
        elif not has_marker(cls, field.name, tyro.conf.Suppress):
            types[field.name] = hint
    return types


def has_marker(cls: Any, name: str, marker: object) -> bool:
    """Return whether the type of a field of `cls` is wrapped in a marker from `tyro.conf`."""
    annotated_hint = get_type_hints(cls, include_extras=True)[name]
    return marker in getattr(annotated_hint, "__metadata__", ())


def values_when_alone(cls: Any) -> dict[str, Any]:
    """Return the "alone" metadata of the settings that have it, by the setting's name."""
    return {field.name: field.metadata["alone"] for field, _ in leaves(cls) if "alone" in field.metadata}


def continuation_lists(cls: Any) -> dict[str, str]:
    """Return, for each setting that takes several values, the name of the list that holds those after the first."""
    return {field.metadata["continues"]: field.name for field in fields(cls) if "continues" in field.metadata}


def is_union(hint: Any) -> bool:
    """Return whether a type is a union, in either of Python's spellings."""
    return get_origin(hint) in (Union, UnionType)


def types_when_set(hint: Any) -> list[Any]:
    """Return the types that a setting can have, apart from None: `[int]` both for `int` and for `int | None`."""
    if not is_union(hint):
        return [hint]
    return [member for member in get_args(hint) if member is not NoneType]


def flatten(config: Any) -> dict[str, Any]:
    """Return every setting's value by its name, as JSON and YAML hold it: without groups, and with lists for tuples."""
    values = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if is_dataclass(value):
            values.update(flatten(value))
        elif not field.metadata.get("unused"):
            values[field.name] = list(value) if isinstance(value, tuple) else value
    return values


def build(cls: type[C], values: Mapping[str, Any]) -> C:
    """Return the config that `flatten` turns into `values`. Settings that `values` lacks keep their defaults."""
    hints = get_type_hints(cls)
    arguments: dict[str, Any] = {}
    for field in fields(cls):  # type: ignore[arg-type]
        hint = hints[field.name]
        if isinstance(hint, type) and is_dataclass(hint):
            arguments[field.name] = build(hint, values)
        elif field.name in values and not field.metadata.get("unused"):
            value = values[field.name]
            arguments[field.name] = tuple(value) if isinstance(value, list) else value
    return cls(**arguments)


def filled(config: C, **defaults: Any) -> C:
    """Return a copy of a group of settings in which those that are None have the given `defaults`."""
    for_unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return replace(config, **for_unset)  # type: ignore[type-var]


def require_range(config: object, *names: str, low: float, high: float = math.inf, above: bool = False) -> None:
    """Refuse the named settings if they lie outside `low` to `high`, or with `above` if they equal `low`.

    A setting that is None passes. Each number of a tuple must be in the range, and they must rise.
    """
    wanted = f"above {low}" if above else f"at least {low}"
    if high < math.inf:
        wanted += f" and at most {high}"

    def is_in_range(number: float) -> bool:
        is_high_enough = number > low if above else number >= low
        return math.isfinite(number) and is_high_enough and number <= high

    for name in names:
        value = getattr(config, name)
        if value is None:
            continue
        numbers = list(value) if isinstance(value, tuple) else [value]
        as_typed = " ".join(map(str, numbers))
        if not all(map(is_in_range, numbers)):
            raise UserError(f"{flag(name)} is {as_typed}; it must be {wanted}.")
        if numbers != sorted(numbers):
            raise UserError(f"{flag(name)} is {as_typed}; give the smaller value first.")


def refuse_unused(config: object, name: str, needs: str) -> None:
    """Refuse a setting that is not None, because it has no effect without `needs`, such as "--optimizer lars"."""
    value = getattr(config, name)
    if value is not None:
        raise UserError(f"{flag(name)} is {value}, but it only applies with {needs}. Add that, or set it to None.")
