"""From a command line to a config: defaults < recipe < flags."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from ssl_models.config.fields import build, flag, flatten, leaves
from ssl_models.config.shared import LENGTHS
from ssl_models.config.yaml_files import read_settings
from ssl_models.errors import UserError

C = TypeVar("C")

_ALTERNATIVES = (LENGTHS, ("gradient_accumulation_steps", "max_batch_per_device"))


def parse_flags(cls: type[C], arguments: Sequence[str], description: str, default: C | None = None) -> C:
    try:
        return tyro.cli(
            cls,
            args=_spell_out_switches(cls, arguments),
            default=tyro.MISSING_NONPROP if default is None else default,
            description=description,
            config=(tyro.conf.OmitArgPrefixes,),
        )
    except BrokenPipeError:  # --help | head
        raise SystemExit(0) from None


def _spell_out_switches(cls: type, arguments: Sequence[str]) -> list[str]:
    """tyro wants a value for a boolean that may be unset. Here `--name` and `--no-name` work for it as for others."""
    switches = {flag(field.name) for field, hint in leaves(cls) if hint == bool | None}
    words = []
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        name = word.replace("_", "-")
        if name in switches and following.startswith("-"):
            words += [name, "True"]
        elif (negated := name.replace("--no-", "--", 1)) != name and negated in switches:
            words += [negated, "False"]
        else:
            words.append(word)
    return words


def parse_config(cls: type[C], arguments: Sequence[str], recipes: Path, description: str) -> C:
    """Read `--config` and the flags. Where neither names data, the recipe `demo` lies beneath them."""
    picker = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    picker.add_argument("--config")
    picked, flags = picker.parse_known_args(arguments)
    names = sorted(path.stem for path in recipes.glob("*.yaml"))
    recipe = {} if picked.config is None else read_settings(_find_recipe(picked.config, recipes, names), cls)

    description = (
        f"{description.strip()}\n\n--config NAME_OR_FILE starts from a YAML file or a recipe: {', '.join(names)}."
    )
    parsed = flatten(parse_flags(cls, flags, description, default=build(cls, recipe)))
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--")}
    settings = _layer(recipe, {name: value for name, value in parsed.items() if {name, f"no_{name}"} & typed})
    if settings.get("data") is None:
        settings.pop("data", None)
        settings = _layer(read_settings(recipes / "demo.yaml", cls), settings)
    return build(cls, settings)


def _layer(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` wins, also where it says the same thing by another setting."""
    for names in _ALTERNATIVES:
        if any(above.get(name) is not None for name in names):
            below = {name: value for name, value in below.items() if name not in names}
    return {**below, **above}


def _find_recipe(name: str, recipes: Path, names: Sequence[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if (stem := name.lower().removesuffix(".yaml").replace("-", "_")) in names:
        return recipes / f"{stem}.yaml"
    raise UserError(f"--config is {name!r}, which is neither a file nor a recipe. The recipes: {', '.join(names)}.")
