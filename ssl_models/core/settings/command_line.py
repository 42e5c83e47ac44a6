"""Read a script's command line into its config. tyro parses the values."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from ssl_models.core.settings.conversion import check_types, is_number
from ssl_models.core.settings.fields import build, continuation_lists, flag, flag_types, flatten, values_when_alone
from ssl_models.core.settings.help_page import exit_if_help_is_asked
from ssl_models.core.settings.recipes import read_recipe, shipped_recipes
from ssl_models.core.settings.resolution import resolve
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.unknown_names import explain_flag

C = TypeVar("C")
T = TypeVar("T", bound=TrainingConfig)

_STATUS_OF_A_WRONG_FLAG = 2
"""The exit status that tyro and argparse also give to a command line that they cannot parse."""


def parse_config(cls: type[T], arguments: Sequence[str], recipes: Path | None, description: str) -> T:
    """Return the config that a training script's `--config` and other flags give.

    Args:
        cls: The script's config class.
        arguments: The command line, without the script's name.
        recipes: The folder of the YAML files that `--config` can name.
        description: The top of `--help`.
    """
    check_types(cls)
    arguments, further_values = _take_further_values(cls, arguments)
    recipe_name, arguments = _take_recipe_name(arguments)
    recipe = read_recipe(cls, recipe_name, recipes)
    recipe_config = build(cls, recipe)

    exit_if_help_is_asked(arguments, cls, description, recipe_config, list(shipped_recipes(recipes)))
    parsed = flatten(_parse(cls, arguments, recipe_config))

    # tyro returns every setting, but only those that were typed may displace others of the recipe.
    typed_names = {_setting_name(word) for word in arguments if word.startswith("--")}
    flags = {name: value for name, value in parsed.items() if name in typed_names or f"no_{name}" in typed_names}
    return resolve(cls, recipes, recipe, flags, further_values)


def parse_flags(cls: type[C], arguments: Sequence[str], description: str, default: C | None = None) -> C:
    """Return the config that the flags of a script without recipes give. `default` replaces the class's defaults."""
    exit_if_help_is_asked(arguments, cls, description, default)
    return _parse(cls, arguments, default)


def _take_further_values(cls: type, arguments: Sequence[str]) -> tuple[list[str], dict[str, tuple[str, ...]]]:
    """Split `--weights a b c` into `--weights a` and the list `(b, c)`, for each setting that a list continues.

    Returns:
        The remaining arguments, and those lists by their names.
    """
    list_of_flag = {flag(setting): list_name for setting, list_name in continuation_lists(cls).items()}
    remaining: list[str] = []
    further_values: dict[str, tuple[str, ...]] = {}
    for word in arguments:
        if word in list_of_flag:
            further_values[list_of_flag[word]] = ()
        follows_first_value = len(remaining) > 1 and remaining[-2] in list_of_flag
        if follows_first_value and not word.startswith("-"):
            further_values[list_of_flag[remaining[-2]]] += (word,)
        else:
            remaining.append(word)
    return remaining, further_values


def _take_recipe_name(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the value of `--config`, and the remaining arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    parsed, remaining = parser.parse_known_args(arguments)
    return parsed.config, remaining


def _parse(cls: type[C], arguments: Sequence[str], default: C | None) -> C:
    """Return `default` with the flags' values, or exit with a message if a flag or a value is wrong."""
    _exit_if_a_flag_is_unknown(cls, arguments)
    return tyro.cli(
        cls,
        args=_spell_out_switches(cls, arguments),
        default=tyro.MISSING_NONPROP if default is None else default,
        config=(tyro.conf.OmitArgPrefixes,),
    )


def _exit_if_a_flag_is_unknown(cls: type, arguments: Sequence[str]) -> None:
    """Explain each flag that the script does not have, and exit. tyro would print the help of all similar ones."""
    explanations = [explain_flag(cls, typed_flag, value) for typed_flag, value in _flags_with_values(arguments)]
    errors = [f"Error: {explanation}" for explanation in explanations if explanation is not None]
    if errors:
        print("\n".join(errors), file=sys.stderr)
        raise SystemExit(_STATUS_OF_A_WRONG_FLAG)


def _flags_with_values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag as it was typed, with what follows its `=`, or else with the next word."""
    for word, next_word in zip(arguments, [*arguments[1:], ""], strict=False):
        if word == "--":  # Only values follow.
            return
        typed_flag, equals_sign, value = word.partition("=")
        looks_like_a_flag = typed_flag.startswith("-") and typed_flag.lstrip("-")[:1].isalpha()
        if looks_like_a_flag and not is_number(typed_flag):  # -inf is a value.
            yield typed_flag, value if equals_sign else next_word


def _spell_out_switches(cls: type, arguments: Sequence[str]) -> list[str]:
    """Return the arguments with a value after each flag that needs one for tyro, but not for our users.

    Those are the booleans that may be unset, for which `--name` and `--no-name` thus work as for other booleans, and
    the settings with the metadata "alone".
    """
    switches = {flag(name) for name, hint in flag_types(cls).items() if hint == bool | None}
    implied_values: dict[str, Any] = dict.fromkeys(switches, "True")
    implied_values |= {flag(name): value for name, value in values_when_alone(cls).items()}

    spelled_out = []
    for word, next_word in zip(arguments, [*arguments[1:], "--"], strict=False):
        as_flag = word.replace("_", "-")
        without_no = "--" + as_flag.removeprefix("--no-")
        if as_flag in implied_values and next_word.startswith("-"):
            spelled_out += [as_flag, implied_values[as_flag]]
        elif as_flag.startswith("--no-") and without_no in switches:
            spelled_out += [without_no, "False"]
        else:
            spelled_out.append(word)
    return spelled_out


def _setting_name(word: str) -> str:
    """Return `batch_size` for `--batch-size` and for `--batch_size=8`."""
    return word.removeprefix("--").partition("=")[0].replace("-", "_")
