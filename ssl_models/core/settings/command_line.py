"""From a command line, or a call's keywords, to a config: defaults < recipe < flags. Also what --help shows."""

import argparse
import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, field, fields, is_dataclass, make_dataclass, replace
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import tyro

from ssl_models.core.errors import UserError, did_you_mean
from ssl_models.core.settings.fields import build, flag, flatten, leaves
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.yaml_files import convert_value, read_settings

C = TypeVar("C")
T = TypeVar("T", bound=TrainingConfig)
_COMMON = (
    *("data", "tasks", "teacher", "weights", "pretrained", "protocol", "output_dir", "backbone", "image_size"),
    *("epochs", "batch_size", "learning_rate", "base_learning_rate"),
)
_PLACEHOLDERS = {int: "INT", float: "FLOAT", str: "STR", Path: "PATH"}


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


def _continuations(cls: Any) -> dict[str, str]:
    """A list without a flag may say, as the metadata "continues", that it takes a setting's values after the first.

    Returns the names of such lists, by the name of that setting.
    """
    return {x.metadata["continues"]: x.name for x in fields(cls) if "continues" in x.metadata}


def _take_continuations(cls: type, arguments: Sequence[str]) -> tuple[list[str], dict[str, tuple[str, ...]]]:
    """Return the arguments with one value for each setting that a list continues, and those lists by name."""
    lists = {flag(setting): name for setting, name in _continuations(cls).items()}
    words: list[str] = []
    found: dict[str, tuple[str, ...]] = {}
    for word in arguments:
        if word in lists:
            found[lists[word]] = ()
        if len(words) > 1 and words[-2] in lists and not word.startswith("-"):
            found[lists[words[-2]]] += (word,)
        else:
            words.append(word)
    return words, found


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
    arguments, lists = _take_continuations(cls, arguments)
    picked, flags = picker.parse_known_args(arguments)
    shipped, recipe = _read_recipe(cls, picked.config, recipes)

    choice = f"NAME_OR_FILE starts from a YAML file or a recipe: {', '.join(shipped)}"
    description = f"{description.strip()}\n\n--config {choice if shipped else 'FILE starts from a YAML file'}."
    description += " None, as a value, unsets a setting that it gives."
    parsed = flatten(parse_flags(cls, flags, description, default=build(cls, recipe)))
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in flags if word.startswith("--")}
    given = {name: x for name, x in parsed.items() if {name, f"no_{name}"} & typed}
    return _settle(cls, shipped, recipe, given, lists)


def config_from_keywords(cls: Any, keywords: Mapping[str, Any], recipes: Path | None) -> Any:
    """As from flags of the same names and values."""
    hints, takes_recipe = flag_types(cls), issubclass(cls, TrainingConfig)
    given, alone = {}, {field.name: field.metadata["alone"] for field, _ in leaves(cls) if "alone" in field.metadata}
    continuations = _continuations(cls)
    lists: dict[str, tuple[str, ...]] = {}
    for name, value in keywords.items():
        hint = hints.get(name, str | None if name == "config" and takes_recipe else None)
        if hint is None:
            raise UserError(f"{name} is not a setting.{did_you_mean(name, hints)} The script's --help lists them.")
        try:
            if name in continuations and isinstance(value, list | tuple) and value:
                lists[continuations[name]] = convert_value(value[1:], tuple[str, ...])
                value = value[0]
            given[name] = convert_value(alone.get(name, value) if value is True else value, hint)
        except ValueError as error:
            raise UserError(f"{name} must be {error}.") from None
    if not takes_recipe:
        return build(cls, given)
    return _settle(cls, *_read_recipe(cls, given.pop("config", None), recipes), given, lists)


def _read_recipe(cls: type[T], name: str | None, recipes: Path | None) -> tuple[dict[str, Path], dict[str, Any]]:
    """The shipped recipes, and the settings of the one that `name` names."""
    shipped = {path.stem: path for path in sorted(recipes.glob("*.yaml"))} if recipes else {}
    return shipped, {} if name is None else read_settings(_find_recipe(name, shipped), cls)


def _settle(
    cls: type[T],
    shipped: Mapping[str, Path],
    recipe: Mapping[str, Any],
    given: Mapping[str, Any],
    lists: Mapping[str, Any],
) -> T:
    settings = _layer(cls, recipe, given)
    if settings.get("data") is None and "demo" in shipped:
        settings.pop("data", None)
        settings = _layer(cls, read_settings(shipped["demo"], cls), settings)
    config = replace(build(cls, settings), **lists)
    config.check_together()
    return config


def flag_types(cls: Any) -> dict[str, Any]:
    """Of the settings that have a flag."""
    plain, marked = get_type_hints(cls), get_type_hints(cls, include_extras=True)
    found: dict[str, Any] = {}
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


def help_texts(cls: Any) -> dict[str, str]:
    """Every setting's docstring, as one line."""
    texts = {}
    for base in reversed(cls.__mro__[:-1]):
        (definition,) = (x for x in ast.parse(inspect.getsource(base)).body if isinstance(x, ast.ClassDef))
        for setting, following in pairwise(definition.body):
            if isinstance(setting, ast.AnnAssign) and isinstance(following, ast.Expr):
                texts[ast.unparse(setting.target)] = " ".join(ast.literal_eval(following.value).split())
    for hint in filter(is_dataclass, get_type_hints(cls).values()):
        texts |= help_texts(hint)
    return texts


def for_help(cls: Any, default: Any = None, lifted: list[Any] | None = None) -> type:
    """A twin of `cls` that tyro shows without a docstring's line breaks, and without Python's None.

    Its defaults are the values of `default`, if that is given. The settings that most users need leave their groups
    for `lifted`, and come first.
    """
    is_top, lifted = lifted is None, [] if lifted is None else lifted
    texts, plain, marked = help_texts(cls), get_type_hints(cls), get_type_hints(cls, include_extras=True)
    twins: list[Any] = []
    for setting in fields(cls):
        name, hint = setting.name, marked[setting.name]
        value = setting.default if default is None else getattr(default, name)
        if is_dataclass(plain[name]):
            hint, value = for_help(plain[name], None if value is MISSING else value, lifted), MISSING
        elif plain[name] == bool | None:  # As `_spell_out_switches` makes it.
            switch = tyro.conf.arg(help=texts.get(name), help_behavior_hint="" if value is None else None)
            hint, value = Annotated[bool, switch], bool(value)
        elif tyro.conf.Suppress not in getattr(hint, "__metadata__", ()):
            shown = tyro.conf.arg(
                metavar=None if plain[name] in (str, bool) else _placeholder(plain[name]),
                help=texts.get(name),
                help_behavior_hint="" if value in (None, ()) else None,
            )
            hint = Annotated[hint, shown]
        is_common = name in _COMMON and not is_top and not is_dataclass(plain[name])
        (lifted if is_common else twins).append((name, hint, field(default=value)))
    if is_top:  # A group may have the name of a setting, and then keeps it only as its title.
        taken = {name for name, *_ in lifted}
        twins = [
            (f"{x}_", Annotated[hint, tyro.conf.arg(name=x)], y) if x in taken else (x, hint, y) for x, hint, y in twins
        ]
        twins = sorted(lifted, key=lambda twin: _COMMON.index(twin[0])) + twins
    return make_dataclass(cls.__name__, twins, kw_only=True, namespace={"__doc__": cls.__doc__})


def _placeholder(hint: Any) -> str:
    parts = [part for part in get_args(hint) if part is not NoneType]
    if get_origin(hint) in (Union, UnionType):
        return "|".join(map(_placeholder, parts))
    if get_origin(hint) is Literal:
        return f"{{{','.join(map(str, parts))}}}"
    if get_origin(hint) is tuple:
        return " ".join("..." if part is ... else _placeholder(part) for part in parts)
    return _PLACEHOLDERS[hint]
