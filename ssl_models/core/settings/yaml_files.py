"""Read and write recipes and a run's `config.yaml`: flat YAML whose keys are the settings' names.

A file is read as PyYAML's nodes and not as Python values. A node keeps the text as it was written, which `conversion`
needs, and its line, which the messages name.
"""

from collections.abc import Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

from ssl_models.core.errors import UserError, check_format_version
from ssl_models.core.settings import conversion
from ssl_models.core.settings.fields import leaves
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.settings.unknown_names import explain_key

FORMAT_VERSION = 2
MAX_BYTES = 1 << 20


def dump_settings(settings: Mapping[str, Any]) -> str:
    """Return the text of a `config.yaml` that holds these flat settings."""
    document = {"format_version": FORMAT_VERSION, **settings}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)


def read_settings(path: Path, cls: type[TrainingConfig]) -> dict[str, Any]:
    """Return the settings in a file, each read as the type that `cls` declares for it."""
    entries = _read_entries(path)
    if "format_version" in entries:
        version_node = entries.pop("format_version")
        version = version_node.value if isinstance(version_node, yaml.ScalarNode) else "?"
        check_format_version(version, FORMAT_VERSION, path)
        entries = cls.upgrade_file(entries, int(version))

    declared = {field.name: (field, hint) for field, hint in leaves(cls)}
    settings = {}
    for name, node in cls.flatten_file(entries, path).items():
        where = f"{path}, line {node.start_mark.line + 1}"
        if isinstance(node, yaml.MappingNode):
            raise UserError(f"{where}: '{name}' holds a section. Settings are flat: write each as 'name: value'.")
        explanation = explain_key(name, node.value, declared)
        if explanation is not None:
            raise UserError(f"{where}: '{name}' {explanation}")
        field, hint = declared[name]
        settings[name] = _read_value(node, field, hint, where)
    return settings


def section_entries(section: yaml.MappingNode, path: Path) -> dict[str, yaml.Node]:
    """Return the nodes of a mapping by their keys. `Batch-Size` and `--batch-size` both become `batch_size`."""
    entries = {}
    for key, node in section.value:
        key_text = key.value if isinstance(key, yaml.ScalarNode) else "?"
        name = key_text.strip().lstrip("-").replace("-", "_").lower()
        if name in entries:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice. Keep one.")
        entries[name] = node
    return entries


def check_aliases(root: yaml.Node, path: Path, most: int = MAX_BYTES) -> None:
    """Refuse a document that would exceed `most` bytes with its aliases written out.

    A few aliases of aliases stand for more than any memory holds.
    """
    pending = [root]
    size = 0
    while pending:
        node = pending.pop()
        size += 1 + len(node.value)
        if size > 2 * most:  # An item is counted both by its list and by itself.
            raise UserError(f"The aliases in {path} stand for more than {most:,} bytes, the limit. Write them out.")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                pending += [key, value]


def _read_entries(path: Path) -> dict[str, yaml.Node]:
    """Return the nodes at the top of a file by their keys."""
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


def _read_value(node: yaml.Node, field: Field[Any], hint: Any, where: str) -> Any:
    """Return one setting's value as the type `hint`. A message begins with `where`, the file and the line."""
    if field.metadata.get("one_by_one") and isinstance(node, yaml.ScalarNode) and "-" in node.value:
        raise UserError(
            f"{where}: {field.name} is {node.value}, which could be a range or a list. Write as in [1, 2, 3]."
        )
    try:
        return conversion.convert(node, hint)
    except ValueError as error:
        raise UserError(f"{where}: {field.name} must be {error}.") from None
