"""Decide which value each setting of a training script takes.

From the weakest source to the strongest:

1. the default in the config class;
2. the run that is being resumed, for the settings that the user never chose;
3. the recipe `demo`, if nothing names any data;
4. the recipe or file that `--config` names;
5. the flags, or the keywords of a Python call.

`resolve` combines all but the second. The run's folder follows from its result, and `inherit_from_stored_run` then
adds what is stored there. A setting that is still None after that depends on the data or the weights, and is filled
in once those are open.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ssl_models.core.settings.fields import build, flatten, leaves
from ssl_models.core.settings.recipes import shipped_recipes
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.yaml_files import read_settings

T = TypeVar("T", bound=TrainingConfig)


def resolve(
    cls: type[T],
    recipes: Path | None,
    recipe: Mapping[str, Any],
    flags: Mapping[str, Any],
    further_values: Mapping[str, Any],
) -> T:
    """Return the checked config in which the flags lie over the recipe, and that over the demo and the defaults.

    Args:
        cls: The script's config class.
        recipes: The folder of the method's recipes, which may hold `demo.yaml`.
        recipe: The settings in the file that `--config` names.
        flags: The settings that the user typed.
        further_values: The lists that continue a setting, such as all --weights after the first, by their names.
    """
    settings = _lay_over(cls, weaker=recipe, stronger=flags)
    demo_file = shipped_recipes(recipes).get("demo")
    if settings.get("data") is None and demo_file is not None:
        settings.pop("data", None)
        settings = _lay_over(cls, weaker=read_settings(demo_file, cls), stronger=settings)
    config = replace(build(cls, settings), **further_values)
    config.check_together()
    return config


def inherit_from_stored_run(config: T, identity: Mapping[str, Any] | None) -> T:
    """Give the settings that the user has never chosen the values that the run began with.

    A default may thus change without stopping earlier runs. A flag that began the run and is now left out is not
    inherited, since the user may mean a new run without it; opening the run then names the difference.

    Args:
        config: What `resolve` returned.
        identity: The stored identity of the run that `config` continues, or None if it begins one.
    """
    chosen = chosen_settings(config)
    shaping = shaping_settings(config)
    if identity is None:
        return replace(config, chosen=tuple(name for name in chosen if name in shaping))

    stored = {name: value for name, value in identity["settings"].items() if name in shaping}
    displaced = type(config).displaced_by(chosen, stored)
    # The plan keeps the accumulation by itself, where the number of processes allows it.
    not_inherited = {"gradient_accumulation_steps", *identity["chosen"], *displaced}
    inherited = {name: value for name, value in stored.items() if name not in not_inherited}
    return build(type(config), flatten(config) | inherited | chosen)


def chosen_settings(config: TrainingConfig) -> dict[str, Any]:
    """Return the settings to which a flag or recipe has given another value than their default."""
    defaults = flatten(type(config)())
    return {name: value for name, value in flatten(config).items() if value != defaults[name]}


def shaping_settings(config: TrainingConfig) -> dict[str, Any]:
    """Return the settings that can change a run's result, which are all but the `FREE` ones."""
    free = {field.name for field, _ in leaves(type(config)) if field.metadata.get("free")}
    return {name: value for name, value in flatten(config).items() if name not in free}


def _lay_over(cls: type[TrainingConfig], weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sources. `stronger` also wins where it uses another setting, as --max-steps does against `epochs`."""
    displaced = cls.displaced_by(stronger, weaker)
    surviving = {name: value for name, value in weaker.items() if name not in displaced}
    return {**surviving, **stronger}
