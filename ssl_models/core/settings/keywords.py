"""Read the keywords of a Python call, such as `ssl_models.train`, into a script's config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ssl_models.core.errors import UserError
from ssl_models.core.settings.conversion import convert_value
from ssl_models.core.settings.fields import build, continuation_lists, flag_types, values_when_alone
from ssl_models.core.settings.recipes import read_recipe
from ssl_models.core.settings.resolution import resolve
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.unknown_names import explain_key


def config_from_keywords(cls: Any, keywords: Mapping[str, Any], recipes: Path | None) -> Any:
    """Return the config that flags of the same names and values would give. The keyword `config` names a recipe."""
    takes_recipe = issubclass(cls, TrainingConfig)
    hints = flag_types(cls)
    if takes_recipe:
        hints["config"] = str | None
    lists = continuation_lists(cls)
    implied_values = values_when_alone(cls)

    settings: dict[str, Any] = {}
    further_values: dict[str, tuple[str, ...]] = {}
    for name, value in keywords.items():
        explanation = explain_key(name, value, hints)
        if explanation is not None:
            raise UserError(f"{name} {explanation}")
        if name in lists and isinstance(value, list | tuple) and value:
            further_values[lists[name]] = _converted(name, value[1:], tuple[str, ...])
            value = value[0]
        if value is True and name in implied_values:
            value = implied_values[name]
        settings[name] = _converted(name, value, hints[name])

    if not takes_recipe:
        return build(cls, settings)
    recipe = read_recipe(cls, settings.pop("config", None), recipes)
    return resolve(cls, recipes, recipe, settings, further_values)


def _converted(name: str, value: Any, hint: Any) -> Any:
    """Return a keyword's value as the type `hint`, or refuse it."""
    try:
        return convert_value(value, hint)
    except ValueError as error:
        raise UserError(f"{name} must be {error}.") from None
