"""The two pages of a script's help: `--help` with what most users need, and `--help-all` with every setting.

tyro's own page cannot leave settings out. It also keeps a docstring's line breaks, and shows Python's None.
"""

import inspect
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import docstring_parser
import tyro

from ssl_models.core.settings.fields import flag, has_marker, is_union, types_when_set

COMMON_SETTINGS = (
    "data",
    "query",
    "tasks",
    "teacher",
    "weights",
    "protocol",
    "config",
    "output_dir",
    "backbone",
    "pretrained",
    "image_size",
    "epochs",
    "batch_size",
    "learning_rate",
    "base_learning_rate",
    "architecture",
    "labels_per_class",
    "pairs",
    "views",
    "eval_data",
    "json",
    "html",
    "top",
    "false_alarms",
    "like",
    "copies",
    "single_task",
    "show_neighbours",
    "exclude",
    "tile_size",
    "num_workers",
)
"""What `--help` shows of a script that has them, the most needed first. The last ones give way if the page is full."""

SHORT_PAGE_LINES = 48
SHORT_PAGE_COLUMNS = 100
"""The size that `--help` fits: two screens."""

_TEXT_COLUMN = 26
"""Where the explanation of a flag begins."""

_NARROWEST_PAGE = 60
_PLACEHOLDERS = {int: "INT", float: "FLOAT", str: "STR", Path: "PATH"}


class _Entry(NamedTuple):
    """One setting as the help shows it."""

    name: str
    usage: str
    """Such as "--batch-size INT"."""
    text: str
    heading: str = "options:"
    """The line under which `--help-all` lists it."""
    is_required: bool = False
    is_from_script: bool = False
    """Whether a script declares it, and not the ssl_models package."""


def exit_if_help_is_asked(
    arguments: Sequence[str], cls: type, description: str, default: Any, recipe_names: Sequence[str] | None = None
) -> None:
    """Print the page that `--help`, `-h` or `--help-all` asks for and exit. Do nothing without those flags.

    Args:
        arguments: The command line.
        cls: The script's config class.
        description: The top of the page.
        default: A config whose values are shown as the defaults, or None for those of `cls`.
        recipe_names: The recipes that `--config` can name, or None if the script has no such flag.
    """
    wants_all = "--help-all" in arguments or "--help_all" in arguments
    wants_short = "--help" in arguments or "-h" in arguments
    if not wants_all and not wants_short:
        return

    entries = list(_entries(cls, default, heading="options:"))
    if recipe_names is not None:
        entries.insert(0, _config_entry(recipe_names))
    make_page = _full_page if wants_all else _short_page
    width = max(shutil.get_terminal_size((SHORT_PAGE_COLUMNS, SHORT_PAGE_LINES)).columns, _NARROWEST_PAGE)
    with suppress(BrokenPipeError):  # As in `--help | head`.
        print("\n".join(make_page(entries, description, width)), flush=True)
    raise SystemExit(0)


def help_texts(cls: Any) -> dict[str, str]:
    """Return the docstring of every setting in a config class and its groups, each as one line."""
    texts = _field_docstrings(cls)
    for hint in get_type_hints(cls).values():
        if is_dataclass(hint):
            texts |= help_texts(hint)
    return texts


def _short_page(entries: list[_Entry], description: str, width: int) -> list[str]:
    """Return the lines of `--help`: the required settings, those that the script declares, and the common ones."""
    by_name = {entry.name: entry for entry in entries}
    required = [entry for entry in entries if entry.is_required]
    common = [by_name[name] for name in COMMON_SETTINGS if name in by_name]
    from_script = [entry for entry in entries if entry.is_from_script]
    shown = list(dict.fromkeys([*required, *common, *from_script]))

    def lines_at(columns: int) -> list[str]:
        lines = [*_header(entries, description, columns), "", "options:"]
        for entry in shown:
            lines += _entry_lines(entry, columns)
        return [*lines, "", f"These are {len(shown)} of {len(entries)} settings. To see them all, use --help-all"]

    # The choice is made at a fixed width, so that every terminal shows the same settings.
    dispensable = [entry for entry in common if not entry.is_required and not entry.is_from_script]
    while dispensable and len(lines_at(SHORT_PAGE_COLUMNS)) > SHORT_PAGE_LINES:
        shown.remove(dispensable.pop())
    return lines_at(width)


def _full_page(entries: list[_Entry], description: str, width: int) -> list[str]:
    """Return the lines of `--help-all`: every setting, under the heading of its group."""
    lines = _header(entries, description, width)
    for heading in dict.fromkeys(entry.heading for entry in entries):
        lines += ["", *_wrap(heading, width)]
        for entry in entries:
            if entry.heading == heading:
                lines += _entry_lines(entry, width)
    return lines


def _header(entries: list[_Entry], description: str, width: int) -> list[str]:
    """Return the line of usage, and the script's description."""
    required = [entry.usage for entry in entries if entry.is_required]
    lines = _wrap(" ".join(["usage:", Path(sys.argv[0]).name, *required, "[OPTIONS]"]), width, indent=len("usage: "))
    for paragraph in description.strip().split("\n\n"):
        lines.append("")
        is_command = paragraph.lstrip().startswith(("python ", "accelerate "))
        # A command that we broke in two could not be pasted.
        lines += paragraph.splitlines() if is_command else _wrap(paragraph, width)
    return lines


def _entry_lines(entry: _Entry, width: int) -> list[str]:
    """Return a flag with its explanation beside it, or below it if the flag is long."""
    usage = f"  {entry.usage}  "
    if len(usage) <= _TEXT_COLUMN:
        return _wrap(usage.ljust(_TEXT_COLUMN) + entry.text, width, indent=_TEXT_COLUMN)
    return [usage.rstrip(), *_wrap(" " * _TEXT_COLUMN + entry.text, width, indent=_TEXT_COLUMN)]


def _wrap(text: str, width: int, indent: int = 0) -> list[str]:
    """Break `text` into lines, but never within a flag. All lines after the first are indented."""
    return textwrap.wrap(text, width, subsequent_indent=" " * indent, break_on_hyphens=False, break_long_words=False)


def _config_entry(recipe_names: Sequence[str]) -> _Entry:
    """Return the entry of `--config`, which is no field of a config class."""
    unsetting = "None, as a flag's value, unsets a setting that it gives."
    if not recipe_names:
        return _Entry("config", "--config FILE", f"Start from a YAML file. {unsetting}")
    text = f"Start from a YAML file or a recipe: {', '.join(recipe_names)}. {unsetting}"
    return _Entry("config", "--config NAME_OR_FILE", text)


def _entries(cls: Any, default: Any, heading: str) -> Iterator[_Entry]:
    """Yield an entry for each setting in `cls` and its groups that has a flag."""
    hints = get_type_hints(cls)
    docstrings = _field_docstrings(cls)
    for field in fields(cls):
        hint = hints[field.name]
        value = _default_of(field) if default is None else getattr(default, field.name)
        if is_dataclass(hint):
            group_default = None if value is MISSING else value
            yield from _entries(hint, group_default, _heading(field.name, hint))
        elif not has_marker(cls, field.name, tyro.conf.Suppress):
            is_positional = has_marker(cls, field.name, tyro.conf.Positional)
            yield _Entry(
                name=field.name,
                usage=field.name.upper() if is_positional else _usage(field.name, hint),
                text=f"{docstrings.get(field.name, '')} {_default_note(value)}".strip(),
                heading=heading,
                is_required=value is MISSING,
                is_from_script=_is_declared_by_a_script(cls, field.name),
            )


def _field_docstrings(cls: type) -> dict[str, str]:
    """Return the docstring of each field that `cls` declares or inherits, as one line."""
    docstrings = {}
    for base in reversed(cls.__mro__):
        if is_dataclass(base):
            for attribute in docstring_parser.parse_from_object(base).params:
                docstrings[attribute.arg_name] = " ".join((attribute.description or "").split())
    return docstrings


def _heading(name: str, group: Any) -> str:
    """Return the name of a group of settings, with the first paragraph of its docstring."""
    docstring = group.__doc__ or ""
    if docstring.startswith(f"{group.__name__}("):  # `dataclass` puts the signature in place of a missing docstring.
        docstring = ""
    summary = docstring.partition("\n\n")[0]
    return " ".join([f"{name.replace('_', ' ')} options:", *summary.split()])


def _default_of(field: Field[Any]) -> Any:
    """Return a field's default, or MISSING if it has none."""
    return field.default if field.default_factory is MISSING else field.default_factory()


def _default_note(value: Any) -> str:
    """Return the note on a default. An unset setting gets none, as its docstring says what then happens."""
    if value is MISSING:
        return "(required)"
    if value is None or value == ():
        return ""
    as_typed = " ".join(map(str, value)) if isinstance(value, tuple) else value
    return f"(default: {as_typed})"


def _usage(name: str, hint: Any) -> str:
    """Return a flag as it is typed, with placeholders for its values."""
    if types_when_set(hint) == [bool]:
        return f"{flag(name)}, {flag('no_' + name)}"
    return f"{flag(name)} {_placeholder(hint)}"


def _placeholder(hint: Any) -> str:
    """Return what stands for a value of this type, such as "INT", "FLOAT FLOAT" or "{whole,centre}"."""
    if hint is Ellipsis:
        return "..."
    if is_union(hint):
        return "|".join(map(_placeholder, types_when_set(hint)))
    if get_origin(hint) is Literal:
        return "{" + ",".join(map(str, get_args(hint))) + "}"
    if get_origin(hint) is tuple:
        return " ".join(map(_placeholder, get_args(hint)))
    return _PLACEHOLDERS.get(hint, "VALUE")


def _is_declared_by_a_script(cls: type, name: str) -> bool:
    """Return whether the class that last declared a field lies outside the package, or in one of its scripts."""
    declaring_class = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    module = declaring_class.__module__
    return not module.startswith("ssl_models.") or module.startswith("ssl_models.scripts.")
