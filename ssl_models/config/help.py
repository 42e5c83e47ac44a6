"""What --help shows for each setting."""

import ast
import inspect
from dataclasses import MISSING, field, fields, is_dataclass, make_dataclass
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import tyro

_PLACEHOLDERS = {int: "INT", float: "FLOAT", str: "STR", Path: "PATH"}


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


def for_help(cls: Any, default: Any = None) -> type:
    """A twin of `cls` that tyro shows without a docstring's line breaks, and without Python's None.

    Its defaults are the values of `default`, if that is given.
    """
    texts, plain, marked = help_texts(cls), get_type_hints(cls), get_type_hints(cls, include_extras=True)
    twins = []
    for setting in fields(cls):
        name, hint = setting.name, marked[setting.name]
        value = setting.default if default is None else getattr(default, name)
        if is_dataclass(plain[name]):
            hint, value = for_help(plain[name], None if value is MISSING else value), MISSING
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
        twins.append((name, hint, field(default=value)))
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
