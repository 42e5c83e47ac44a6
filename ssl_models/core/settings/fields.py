"""Settings are declared in groups, as frozen dataclasses, and named flat: one name, one flag, one YAML key."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass, replace
from typing import Any, TypeVar, get_type_hints

from ssl_models.core.errors import UserError

C = TypeVar("C")

FREE = {"free": True}
"""Field metadata for a setting that cannot change the trained weights, and so may change on a resume."""

UNUSED = {"unused": True}
"""Field metadata for an inherited setting that means nothing to a script. It then has no key, and keeps its default."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def leaves(cls: Any) -> Iterator[tuple[Field[Any], Any]]:
    """Every setting of a config class, with its type."""
    hints = get_type_hints(cls)
    for field in fields(cls):
        if is_dataclass(hints[field.name]):
            yield from leaves(hints[field.name])
        elif not field.metadata.get("unused"):
            yield field, hints[field.name]


def flatten(config: Any) -> dict[str, Any]:
    """Every setting's value, as JSON and YAML hold it."""
    flat = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if is_dataclass(value):
            flat.update(flatten(value))
        elif not field.metadata.get("unused"):
            flat[field.name] = list(value) if isinstance(value, tuple) else value
    return flat


def build(cls: type[C], values: Mapping[str, Any]) -> C:
    """The inverse of `flatten`. Settings that `values` lacks keep their defaults."""
    arguments: dict[str, Any] = {}
    unused = {field.name for field in fields(cls) if field.metadata.get("unused")}  # type: ignore[arg-type]
    for name, hint in get_type_hints(cls).items():
        if isinstance(hint, type) and is_dataclass(hint):
            arguments[name] = build(hint, values)
        elif name in values and name not in unused:
            arguments[name] = tuple(values[name]) if isinstance(values[name], list) else values[name]
    return cls(**arguments)


def filled(config: C, **defaults: Any) -> C:
    """With these values for those of the settings that are unset."""
    return replace(config, **{name: x for name, x in defaults.items() if getattr(config, name) is None})  # type: ignore[type-var]


def require_range(config: object, *names: str, low: float, high: float = math.inf, above: bool = False) -> None:
    """Refuse settings outside low..high (`low` itself too, if `above`). Unset ones pass; a pair must rise."""
    for name in names:
        value = getattr(config, name)
        if value is None:
            continue
        numbers = list(value) if isinstance(value, tuple) else [value]
        shown = " ".join(map(str, numbers))
        if not all(math.isfinite(x) and low <= x <= high and not (above and x == low) for x in numbers):
            wanted = f"above {low}" if above else f"at least {low}"
            if high < math.inf:
                wanted += f" and at most {high}"
            raise UserError(f"{flag(name)} is {shown}; it must be {wanted}.")
        if numbers != sorted(numbers):
            raise UserError(f"{flag(name)} is {shown}; give the smaller value first.")


def refuse_unused(config: object, name: str, needs: str) -> None:
    """Refuse a setting that would have no effect."""
    value = getattr(config, name)
    if value is not None:
        raise UserError(f"{flag(name)} is {value}, but it only applies with {needs}. Add that, or set it to None.")
