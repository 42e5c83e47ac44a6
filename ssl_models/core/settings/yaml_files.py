"""Recipes and `config.yaml`: flat YAML whose keys are the flags' names."""

import os
import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from functools import reduce
from operator import or_
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from ssl_models.core.errors import UserError, check_format_version, did_you_mean
from ssl_models.core.settings.fields import leaves
from ssl_models.core.settings.training import TrainingConfig

FORMAT_VERSION = 2
MAX_BYTES = 1 << 20
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNSET = ("", "~", "null", "none")


def dump_settings(settings: Mapping[str, Any]) -> str:
    document = {"format_version": FORMAT_VERSION, **settings}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)


def read_settings(path: Path, cls: type[TrainingConfig]) -> dict[str, Any]:
    """The settings in a file, each read as the type that `cls` declares for it.

    YAML's own guesses are not used: they take `1e-4` for text, `010` for eight and `2024-05-01` for a date.
    """
    hints = {field.name: hint for field, hint in leaves(cls)}
    one_by_one = {field.name for field, _ in leaves(cls) if field.metadata.get("one_by_one")}
    entries = _entries(path)
    if "format_version" in entries:
        version = entries.pop("format_version")
        check_format_version(version.value if isinstance(version, yaml.ScalarNode) else "?", FORMAT_VERSION, path)
        entries = cls.upgrade_file(entries, int(version.value))
    settings = {}
    for name, node in cls.flatten_file(entries, path).items():
        where = f"{path}, line {node.start_mark.line + 1}"
        if isinstance(node, yaml.MappingNode):
            raise UserError(f"{where}: '{name}' holds a section. Settings are flat: write each as 'name: value'.")
        if name not in hints:
            raise UserError(f"{where}: '{name}' is not a setting.{did_you_mean(name, hints)} --help lists them.")
        if name in one_by_one and isinstance(node, yaml.ScalarNode) and "-" in node.value:
            raise UserError(
                f"{where}: {name} is {node.value}, which could be a range or a list. Write as in [1, 2, 3]."
            )
        try:
            settings[name] = convert(node, hints[name])
        except ValueError as error:
            raise UserError(f"{where}: {name} must be {error}.") from None
    return settings


def _entries(path: Path) -> dict[str, yaml.Node]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is not a settings file.")
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid YAML. Save it as UTF-8, with plain spaces and no tabs.\n{error}"
        ) from None
    if root is None:
        return {}
    check_aliases(root, path)
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold one 'name: value' on each line, with a space after the colon.")
    return section_entries(root, path)


def check_aliases(root: yaml.Node, path: Path, most: int = MAX_BYTES) -> None:
    """A few aliases of aliases stand for more than any memory holds."""
    pending, size = [root], 0
    while pending:
        node = pending.pop()
        if (size := size + 1 + len(node.value)) > 2 * most:
            raise UserError(f"The aliases in {path} stand for more than {most:,} bytes, the limit. Write them out.")
        if not isinstance(node, yaml.ScalarNode):
            pending += node.value if isinstance(node, yaml.SequenceNode) else [x for pair in node.value for x in pair]


def section_entries(section: yaml.MappingNode, path: Path) -> dict[str, yaml.Node]:
    entries = {}
    for key, node in section.value:
        name = key.value.strip().lstrip("-").replace("-", "_").lower() if isinstance(key, yaml.ScalarNode) else "?"
        if name in entries:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice. Keep one.")
        entries[name] = node
    return entries


def convert(node: yaml.Node, hint: Any) -> Any:
    """Raises a ValueError that says what was wanted."""
    if get_origin(hint) in (UnionType, Union):
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in _UNSET:
            return None
        hint, *words = (option for option in get_args(hint) if option is not NoneType)  # As in `int | Literal["all"]`.
        hint = next((x for x in words if str(node.value).strip().lower() in get_args(x)), hint)
    if get_origin(hint) is tuple:
        kinds = get_args(hint)
        if isinstance(node, yaml.ScalarNode):
            # A list of any length may be written as papers write a network's widths, 2048-4096-8192, or as 448x576.
            joints = r",|(?<=\d)-|[xX\u00d7]" if ... in kinds and kinds[0] is not str else ","
            texts = re.sub(joints, " ", node.value.strip("()")).split()
        else:
            texts = [item.value if isinstance(item, yaml.ScalarNode) else "?" for item in node.value]
        if ... in kinds:
            kinds = kinds[:1] * len(texts)
        if len(texts) != len(kinds):
            raise ValueError(f"a list of {len(kinds)} numbers with decimal points, not {len(texts)}")
        return tuple(_convert_text(text, kind) for text, kind in zip(texts, kinds, strict=True))
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("one value, not a list")
    return _convert_text(node.value, hint)


def convert_value(value: Any, hint: Any) -> Any:
    """As `convert`, from what a Python caller gave. One value may stand for a list of one, and a text for its words."""
    options = get_args(hint) if get_origin(hint) in (UnionType, Union) else (hint,)
    if value is None and NoneType in options:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value  # From NumPy or torch.
    is_list = get_origin(options[0]) is tuple
    items = (
        list(value)
        if isinstance(value, list | tuple)
        else value.split()
        if is_list and isinstance(value, str)
        else [value]
    )
    if not all(isinstance(item, str | os.PathLike | int | float) for item in items):
        raise ValueError(f"a number, a text or a path, not {'None' if value is None else type(value).__name__}")
    nodes = [yaml.ScalarNode("", os.fsdecode(x) if isinstance(x, os.PathLike) else str(x)) for x in items]
    node = yaml.SequenceNode("", nodes) if is_list or isinstance(value, list | tuple) else nodes[0]
    return convert(node, reduce(or_, (option for option in options if option is not NoneType)))


def _convert_text(text: str, hint: Any) -> Any:
    if hint is str:
        return text
    word = text.strip().lower()
    if hint is bool:
        if word not in _TRUTH:
            raise ValueError(f"true or false, not {text!r}")
        return _TRUTH[word]
    if get_origin(hint) is Literal:
        if word not in get_args(hint):
            raise ValueError(f"one of {', '.join(get_args(hint))}, not {text!r}")
        return word
    try:
        number = Decimal(word)
    except InvalidOperation:
        raise ValueError(f"a number such as 1000, 0.5 or 1e-4, not {text!r}") from None
    if hint is float:
        return float(number)
    if not number.is_finite() or number.adjusted() > 18 or number != number.to_integral_value():
        raise ValueError(f"a whole number, not {text!r}")
    return int(number)
