"""From a command line to a config: defaults < recipe < flags."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from ssl_models.config.fields import build, flag, flatten, leaves
from ssl_models.config.help import for_help
from ssl_models.config.shared import TrainingConfig
from ssl_models.config.yaml_files import read_settings
from ssl_models.errors import UserError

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
    shipped = {path.stem: path for path in sorted(recipes.glob("*.yaml"))} if recipes else {}
    recipe = {} if picked.config is None else read_settings(_find_recipe(picked.config, shipped), cls)

    choice = f"NAME_OR_FILE starts from a YAML file or a recipe: {', '.join(shipped)}"
    description = f"{description.strip()}\n\n--config {choice if shipped else 'FILE starts from a YAML file'}."
    description += " None, as a value, unsets a setting that it gives."
    parsed = flatten(parse_flags(cls, flags, description, default=build(cls, recipe)))
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--")}
    settings = _layer(cls, recipe, {name: value for name, value in parsed.items() if {name, f"no_{name}"} & typed})
    if settings.get("data") is None and "demo" in shipped:
        settings.pop("data", None)
        settings = _layer(cls, read_settings(shipped["demo"], cls), settings)
    config = build(cls, settings)
    config.check_together()
    return config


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
