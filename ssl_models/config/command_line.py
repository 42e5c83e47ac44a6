"""From a command line, or a call's keywords, to a config: defaults < recipe < flags."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import tyro

from ssl_models.config.fields import build, flag, flatten, leaves
from ssl_models.config.help import for_help
from ssl_models.config.shared import TrainingConfig
from ssl_models.config.yaml_files import convert_value, read_settings
from ssl_models.errors import UserError, did_you_mean

C = TypeVar("C")
T = TypeVar("T", bound=TrainingConfig)


def parse_flags(cls: type[C], arguments: Sequence[str], description: str, default: C | None = None) -> C:
    if {"-h", "--help"} & set(arguments):
        cls, arguments, default = for_help(cls, default), ["--help"], None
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
    """tyro wants a value for a boolean that may be unset. Here `--name` and `--no-name` work for it as for others.

    Any other setting may say, as the metadata "alone", what its flag means without a value.
    """
    switches = {flag(field.name) for field, hint in leaves(cls) if hint == bool | None}
    alone = dict.fromkeys(switches, "True")
    alone |= {flag(field.name): field.metadata["alone"] for field, _ in leaves(cls) if "alone" in field.metadata}
    words = []
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        name = word.replace("_", "-")
        if name in alone and following.startswith("-"):
            words += [name, alone[name]]
        elif (negated := name.replace("--no-", "--", 1)) != name and negated in switches:
            words += [negated, "False"]
        else:
            words.append(word)
    return words


def parse_config(cls: type[T], arguments: Sequence[str], recipes: Path | None, description: str) -> T:
    """Read `--config` and the flags. Where neither names data, the recipe `demo` lies beneath them."""
    picker = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    picker.add_argument("--config")
    picked, flags = picker.parse_known_args(arguments)
    shipped, recipe = _read_recipe(cls, picked.config, recipes)

    choice = f"NAME_OR_FILE starts from a YAML file or a recipe: {', '.join(shipped)}"
    description = f"{description.strip()}\n\n--config {choice if shipped else 'FILE starts from a YAML file'}."
    description += " None, as a value, unsets a setting that it gives."
    parsed = flatten(parse_flags(cls, flags, description, default=build(cls, recipe)))
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--")}
    return _settle(cls, shipped, recipe, {name: x for name, x in parsed.items() if {name, f"no_{name}"} & typed})


def config_from_keywords(cls: Any, keywords: Mapping[str, Any], recipes: Path | None) -> Any:
    """As from flags of the same names and values."""
    hints, takes_recipe = flag_types(cls), issubclass(cls, TrainingConfig)
    given = {}
    for name, value in keywords.items():
        hint = hints.get(name, str | None if name == "config" and takes_recipe else None)
        if hint is None:
            raise UserError(f"{name} is not a setting.{did_you_mean(name, hints)} The script's --help lists them.")
        try:
            given[name] = convert_value(value, hint)
        except ValueError as error:
            raise UserError(f"{name} must be {error}.") from None
    if not takes_recipe:
        return build(cls, given)
    return _settle(cls, *_read_recipe(cls, given.pop("config", None), recipes), given)


def _read_recipe(cls: type[T], name: str | None, recipes: Path | None) -> tuple[dict[str, Path], dict[str, Any]]:
    """The shipped recipes, and the settings of the one that `name` names."""
    shipped = {path.stem: path for path in sorted(recipes.glob("*.yaml"))} if recipes else {}
    return shipped, {} if name is None else read_settings(_find_recipe(name, shipped), cls)


def _settle(cls: type[T], shipped: Mapping[str, Path], recipe: Mapping[str, Any], given: Mapping[str, Any]) -> T:
    settings = _layer(cls, recipe, given)
    if settings.get("data") is None and "demo" in shipped:
        settings.pop("data", None)
        settings = _layer(cls, read_settings(shipped["demo"], cls), settings)
    config = build(cls, settings)
    config.check_together()
    return config


def flag_types(cls: Any) -> dict[str, Any]:
    """Of the settings that have a flag."""
    plain, marked, found = get_type_hints(cls), get_type_hints(cls, include_extras=True), {}
    for name in (setting.name for setting in fields(cls)):
        if is_dataclass(plain[name]):
            found |= flag_types(plain[name])
        elif tyro.conf.Suppress not in getattr(marked[name], "__metadata__", ()):
            found[name] = plain[name]
    return found


def _layer(cls: type[TrainingConfig], below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """`above` wins, also where it says the same thing by another setting."""
    displaced = cls.displaced_by(above, below)
    return {**{name: value for name, value in below.items() if name not in displaced}, **above}


def _find_recipe(name: str, shipped: Mapping[str, Path]) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if (stem := name.lower().removesuffix(".yaml").replace("-", "_")) in shipped:
        return shipped[stem]
    if not shipped:
        raise UserError(f"--config is {name!r}, which is not a file.")
    raise UserError(f"--config is {name!r}, which is neither a file nor a recipe. The recipes: {', '.join(shipped)}.")
